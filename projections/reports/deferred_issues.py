"""Converts deferred and accepted findings to self-contained issues for a forge."""

from msgspec import Struct

from shipfold.projections.state.findings import FindingRecord
from shipfold.projections.state.run import RunState


class DeferredIssue(Struct):
    """An issue for one unfixed finding."""

    id: str
    title: str
    body: str  # Contains model output, so it must be escaped for display.


def list_deferred_issues(run: RunState) -> list[DeferredIssue]:
    """Return an issue for each deferred or accepted finding that is not cosmetic."""
    return [
        DeferredIssue(finding_id, record.finding.title, _format_issue_body(run, record))
        for finding_id, record in run.review.findings.items()
        if record.status in ("filed", "accepted") and record.finding.severity != "cosmetic"
    ]


def _format_issue_body(run: RunState, record: FindingRecord) -> str:
    finding = record.finding
    location = f", at {finding.location}" if finding.location else ""
    paragraphs = [
        finding.detail,
        f"Raised by {record.step} while building {run.start_event.spec.title!r}{location}.",
    ]
    if criterion := run.criteria.get(finding.criterion):
        paragraphs.append(f"It affects {criterion.id}: {criterion.text}")
    paragraphs.append(
        "Closed when the defect no longer reproduces, with a regression test if it affects behaviour."
    )
    return "\n\n".join(filter(None, paragraphs))
