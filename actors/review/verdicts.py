"""Merges a judge's findings, and derives the verdict from the findings and the evidence."""

from typing import Literal

from msgspec.structs import replace

from shipfold.events.value_objects import Evidence, Finding

MIN_BLOCKERS_FOR_REWORK = 3


def derive_verdict(
    findings: tuple[Finding, ...], evidence: tuple[Evidence, ...], *, is_lenient: bool
) -> Literal["ship", "fix", "rework"]:
    """Return the verdict for `findings` and `evidence`. If `is_lenient`, a major finding does not block."""
    blocker_count = sum(finding.severity == "blocker" for finding in findings)
    if blocker_count >= MIN_BLOCKERS_FOR_REWORK:
        return "rework"
    is_blocked = blocker_count > 0 if is_lenient else any(finding.is_blocking for finding in findings)
    return "fix" if is_blocked or not all(entry.met for entry in evidence) else "ship"


def deduplicate_findings(open_findings: list[Finding], new_findings: list[Finding]) -> tuple[Finding, ...]:
    """Return `open_findings` and `new_findings` without duplicates.

    A blocking new finding with the file, line and criterion of an open finding is appended to its detail.
    """
    findings_by_id = {finding.id: finding for finding in (*new_findings, *open_findings)}
    open_ids = {finding.id for finding in open_findings}
    open_ids_by_location = {
        (finding.file, finding.line, finding.criterion): finding.id for finding in open_findings if finding.line
    }
    for duplicate in new_findings:
        original_id = open_ids_by_location.get((duplicate.file, duplicate.line, duplicate.criterion))
        if (
            original_id
            and duplicate.is_blocking
            and duplicate.id in findings_by_id
            and duplicate.id not in open_ids
        ):
            del findings_by_id[duplicate.id]
            original = findings_by_id[original_id]
            findings_by_id[original_id] = replace(
                original,
                severity="blocker" if duplicate.severity == "blocker" else original.severity,
                detail=f"{original.detail} Also, {duplicate.title}: {duplicate.detail}",
            )
    return tuple(findings_by_id.values())
