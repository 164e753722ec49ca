"""Evaluates a stage's `passes`, and computes where a failure is routed and how it is reported."""

from dataclasses import dataclass

from shipfold.events.errors import HaltError
from shipfold.events.results import (
    AnswerResult,
    BlockedResult,
    CheckResult,
    DiagnosisResult,
    JudgeResult,
    TaskResult,
)
from shipfold.events.run import TaskEvaluated
from shipfold.events.value_objects import Finding
from shipfold.events.workflow import Stage
from shipfold.projections.formatting import format_count
from shipfold.projections.scheduler.expressions import evaluate_expression
from shipfold.projections.state.identifiers import StepId, build_step_id
from shipfold.projections.state.outcomes import is_rejected_by_expression
from shipfold.projections.state.rounds import LoopState, RoundScore
from shipfold.projections.state.run import RunState, TaskState


@dataclass(frozen=True)
class StageFailure:
    """One or more failed steps, and the target to which their failure is routed."""

    steps: tuple[StepId, ...]
    stage: Stage  # The stage that defines the loop.
    loop: StepId
    report: str
    target: str = "halt"  # "halt", "ask" or a stage name.
    cap: int = 0
    score: RoundScore = (0, 0)
    escalation_reason: str = ""  # Set if the failure is routed to `at_cap` instead of `on_fail`.

    @property
    def full_report(self) -> str:
        """`report`, preceded by the escalation reason if there is one."""
        return "\n".join(filter(None, (self.escalation_reason, self.report)))


def evaluate_next_task(run: RunState) -> TaskEvaluated | None:
    """Return the value of `passes` for the first current task that has none recorded, or None."""
    for step, task in run.unevaluated_tasks.items():
        if run.steps.get(step) is not task:
            continue
        try:
            value = evaluate_expression(run, task.stage.name, task.item_ids, task.stage.passes, result=task.result)
        except HaltError as error:
            return TaskEvaluated(task.id, passed=False, error=str(error))
        return TaskEvaluated(task.id, passed=bool(value))
    return None


def format_finding(finding: Finding) -> str:
    attributes = ", ".join(filter(None, (finding.severity, finding.location, finding.criterion)))
    return f"[{finding.id}] ({attributes}) {finding.title}: {finding.detail}"


def format_result(result: TaskResult) -> str:
    """Format `result` as feedback for the next agent or for the user."""
    match result:
        case JudgeResult():
            lines = [result.summary]
            lines += [f"- {format_finding(finding)}" for finding in result.findings if finding.is_blocking]
            for evidence in result.evidence:
                if not evidence.met:
                    lines.append(f"- criterion {evidence.criterion} is not met: {evidence.reason}")
            return "\n".join(lines)
        case DiagnosisResult():
            lines = [result.summary]
            sections = {"Causes": result.causes, "Keep": result.retained_work, "Change": result.changes}
            for title, entries in sections.items():
                if entries:
                    lines += [f"{title}:", *(f"- {entry}" for entry in entries)]
            return "\n".join(lines)
        case BlockedResult():
            return f"blocked: {result.summary}"
        case AnswerResult():
            return "\n".join(filter(None, (result.summary, *result.answers))) or "the user did not approve"
        case _:
            return result.summary


def describe_reached_cap(loop_id: StepId, cap: int) -> str:
    return f"{loop_id} reached its cap of {format_count(cap, 'round')}"


def get_round_cap(run: RunState, stage: Stage, loop_id: StepId) -> int:
    """Return the stage's `rounds` plus the user's extra rounds. Raises HaltError if it is not an integer."""
    rounds = stage.rounds
    if isinstance(rounds, str):
        rounds = evaluate_expression(run, stage.name, loop_id.item_ids, rounds)
    if not isinstance(rounds, int):
        raise HaltError(f"invalid `rounds` in workflow stage {stage.name}: expected an integer, got {rounds!r}")
    return rounds + run.extra_rounds + run.loops.get(loop_id, LoopState()).granted_rounds


def get_loop_id(run: RunState, stage: Stage, item_ids: tuple[str, ...], targets: tuple[str, ...]) -> StepId:
    """Return the id under which the rounds of `stage` are counted.

    The id has the item depth of the outermost of `targets`, so new item ids in a new plan cannot reset the count.
    """
    depth = min(run.workflow_index.get_item_depth(target) for target in targets)
    return build_step_id(stage.name, item_ids[:depth])


def build_stage_failure(
    run: RunState, stage: Stage, item_ids: tuple[str, ...], failed_tasks: list[TaskState]
) -> StageFailure:
    """Combine the `failed_tasks` of `stage` into one failure, and select its target."""
    results_by_step = {task.step: task.result for task in failed_tasks if task.result}
    steps = tuple(results_by_step)
    results = list(results_by_step.values())
    report = "\n\n".join(f"{step}: {format_result(result)}" for step, result in results_by_step.items())
    if stage.kind == "judge" and any(map(is_rejected_by_expression, failed_tasks)):
        report += f"\nThe verdict is ship, but the stage's `passes` is false: {stage.passes}"

    # A missing verdict is not an approval, but it is not a defect in the work either, so it starts no round.
    lacks_verdict = stage.kind == "judge" and any(isinstance(result, BlockedResult) for result in results)
    if lacks_verdict or not stage.on_fail:
        return StageFailure(steps, stage, build_step_id(stage.name, item_ids), report)
    if run.workflow_index.stages[stage.on_fail].kind == "diagnose":
        return StageFailure(steps, stage, build_step_id(stage.name, item_ids), report, stage.on_fail)

    loop_id = get_loop_id(run, stage, item_ids, (stage.on_fail,))
    loop = run.loops.get(loop_id, LoopState())
    cap = get_round_cap(run, stage, loop_id)
    passed_gate_counts, failure_counts = zip(*map(_score_result, results), strict=True)
    score = (min(passed_gate_counts), sum(failure_counts))
    needs_rework = any(isinstance(result, JudgeResult) and result.verdict == "rework" for result in results)
    escalation_reason = ""
    if loop.retry_count + 1 >= cap:
        escalation_reason = describe_reached_cap(loop_id, cap)
    elif stage.kind != "ask" and loop.is_stalled(score):
        escalation_reason = f"{loop_id} stalled: its last rounds made no progress"
    elif needs_rework and stage.at_cap in run.workflow_index.stages:
        escalation_reason = f"{loop_id} returned the verdict rework"
    target = stage.at_cap if escalation_reason else stage.on_fail
    return StageFailure(steps, stage, loop_id, report, target, cap, score, escalation_reason)


def _score_result(result: TaskResult) -> RoundScore:
    match result:
        case CheckResult():
            return result.passed_gate_count, result.failure_count
        case JudgeResult():
            blocking_count = sum(finding.is_blocking for finding in result.findings)
            unmet_count = sum(not evidence.met for evidence in result.evidence)
            return 0, blocking_count + unmet_count
        case _:
            return 0, 1
