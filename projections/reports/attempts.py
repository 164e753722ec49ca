"""The failures in each round of each step, and their changes between rounds. This is a postmortem's input."""

from dataclasses import dataclass

from shipfold.events.results import CheckResult, JudgeResult, TaskResult
from shipfold.projections.state.identifiers import StepId, TaskId
from shipfold.projections.state.run import RunState


@dataclass(frozen=True)
class Attempt:
    """The failures of one task, compared with the previous attempt of the same step."""

    task_id: TaskId
    failing: tuple[str, ...]
    fixed: tuple[str, ...]
    new: tuple[str, ...]
    is_first: bool


def list_attempts(run: RunState, item_ids: tuple[str, ...]) -> list[Attempt]:
    """Return the tasks of the item `item_ids` that have failures, or whose previous attempt had failures."""
    attempts = []
    failures_by_step: dict[StepId, tuple[str, ...]] = {}
    for task in run.tasks.values():
        if task.result is None or not task.step.has_item_prefix(item_ids):
            continue
        failures = _list_failures(task.result)
        previous_failures = failures_by_step.get(task.step, ())
        if failures or previous_failures:
            fixed = tuple(failure for failure in previous_failures if failure not in failures)
            new = tuple(failure for failure in failures if failure not in previous_failures)
            attempts.append(Attempt(task.id, failures, fixed, new, is_first=task.step not in failures_by_step))
            failures_by_step[task.step] = failures
    return attempts


def _list_failures(result: TaskResult) -> tuple[str, ...]:
    """Return the failing tests, unmet criteria and blocking findings in `result`."""
    match result:
        case CheckResult(passed=False):
            return result.failing or (result.summary.partition("\n")[0],)
        case JudgeResult():
            criteria = [f"criterion {evidence.criterion}" for evidence in result.evidence if not evidence.met]
            findings = [f"{finding.id} {finding.title}" for finding in result.findings if finding.is_blocking]
            return (*criteria, *findings)
        case _:
            return ()
