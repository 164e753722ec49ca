"""The cumulative publication state of a delivered branch."""

from msgspec.structs import asdict, replace

from shipfold.events.results import PublicationResult
from shipfold.projections.state.run import RunState


def combine_publications(run: RunState) -> PublicationResult | None:
    """Combine all publication results of `run`, or return None if there are none.

    Each field has its latest non-empty value, so a merge does not erase an earlier pull request. Issues
    accumulate, and only the error of the latest publication is retained.
    """
    if not run.publications:
        return None
    combined = PublicationResult()
    for publication in run.publications:
        changes = {name: value for name, value in asdict(publication).items() if value}
        changes["issues"] = combined.issues | publication.issues
        combined = replace(combined, **changes)
    combined = replace(combined, error=run.publications[-1].error)
    if combined.merge_commit:
        combined = replace(combined, auto_merge_blockers=())
    return replace(combined, summary="; ".join(describe_publication(combined)))


def describe_publication(publication: PublicationResult) -> list[str]:
    """Return one line for each outcome in `publication`."""
    lines = []
    if publication.merge_commit:
        lines.append(f"merged into {publication.target_branch} as {publication.merge_commit[:10]}")
    lines += [f"not merged: {blocker}" for blocker in publication.auto_merge_blockers]
    if publication.pushed_ref:
        lines.append(f"pushed to {publication.pushed_ref}")
    if publication.modified_tip:
        lines.append(f"your changes to the branch, up to {publication.modified_tip[:10]}, are included")
    if publication.pull_request:
        lines.append(f"pull request {publication.pull_request}")
    lines += [f"filed {finding_id} as {url}" for finding_id, url in publication.issues.items()]
    if publication.error:
        lines.append(publication.error)
    return lines or ["there was nothing to do"]
