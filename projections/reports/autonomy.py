"""The decision log of an autonomous run, and the conditions that prevent its automatic merge."""

from shipfold.events.value_objects import Decision
from shipfold.projections.markup import escape_markdown
from shipfold.projections.reports.evidence import list_criterion_results
from shipfold.projections.state.run import RunState

DECISION_LOG_PATH = "decisions.md"


def list_auto_merge_blockers(
    run: RunState, *, has_base_moved: bool, untested_scenarios: tuple[str, ...]
) -> tuple[str, ...]:
    """Return the reasons why `run` must not merge automatically. An empty tuple permits the merge."""
    blockers = []
    gate_runs = run.delivery.gates if run.delivery else ()
    if not gate_runs or not all(gate_run.passed for gate_run in gate_runs):
        blockers.append("the full gate has not passed on the final tree")
    if run.accepted_issues:
        blockers.append("it has known issues")
    if run.review.list_open_findings():
        blockers.append("a finding is still open")
    if any(result.status != "met" for result in list_criterion_results(run)):
        blockers.append("a criterion or scenario is not verified")
    if untested_scenarios:
        blockers.append(f"these QA scenarios were not tested: {', '.join(untested_scenarios)}")
    if has_base_moved:
        blockers.append(
            f"the branch has moved since the run started; `shipfold merge {run.id}` runs the gates on the merge"
        )
    return tuple(blockers)


def extend_decision_log(run: RunState, existing_text: str) -> str:
    """Return `existing_text` followed by the decisions of `run` that it does not contain."""
    new_entries = [entry for entry in map(_format_decision, run.decisions) if entry not in existing_text]
    if not new_entries:
        return existing_text
    prefix = existing_text.rstrip("\n") if existing_text else "# Decisions"
    return "\n".join([f"{prefix}\n", *new_entries])


def _format_decision(decision: Decision) -> str:
    # Entries are deduplicated by their text, so changing a label would duplicate entries in existing files.
    text_by_label = {
        "Why": decision.reason,
        "Rejected": decision.rejected_alternative,
        "Cost to change": decision.cost_to_change,
        "Cost to users": decision.cost_to_users,
    }
    body = "".join(f"- {label}: {escape_markdown(text)}\n" for label, text in text_by_label.items())
    return f"## {escape_markdown(decision.choice)}\n\n{body}"
