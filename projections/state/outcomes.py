"""The only predicate that decides whether a task passed. It reads folded state and evaluates no expression."""

from shipfold.events.results import AnswerResult, BlockedResult, CheckResult, JudgeResult, PublicationResult
from shipfold.projections.state.run import TaskState


def has_passed(task: TaskState) -> bool:
    """Return whether `task` has a passing result. A recorded value of its stage's `passes` takes precedence."""
    if task.evaluation:
        return task.evaluation.passed
    match task.result:
        case None | BlockedResult():
            return False
        case CheckResult():
            return task.result.passed
        case JudgeResult():
            return task.result.verdict == "ship"
        case AnswerResult():
            return task.result.approved
        case PublicationResult():
            return not task.result.error
        case _:
            return True


def is_reported_as_failed(task: TaskState) -> bool:
    """Return whether views show `task` as failed.

    That is every finished task that has not passed, except an answered question: workflows use
    `passes = "false"` on those to route the answers back to an earlier stage.
    """
    is_answered = isinstance(task.result, AnswerResult) and task.result.approved
    return task.result is not None and not has_passed(task) and not is_answered


def is_rejected_by_expression(task: TaskState) -> bool:
    """Return whether `task` is reported as failed and the value of its stage's `passes` is the cause."""
    is_negative_verdict = isinstance(task.result, JudgeResult) and task.result.verdict != "ship"
    has_other_cause = is_negative_verdict or isinstance(task.result, AnswerResult)
    return task.evaluation is not None and not task.evaluation.passed and not has_other_cause


def needs_evaluation(task: TaskState) -> bool:
    """Return whether the outcome of `task` depends on a `passes` expression that has no recorded value."""
    if not task.stage.passes or task.stage.kind in ("deliver", "diagnose"):
        return False
    if task.evaluation or task.is_cap_request:
        return False
    return task.result is not None and not isinstance(task.result, BlockedResult | CheckResult)
