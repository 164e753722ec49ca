"""The postmortem role: diagnoses repeated failures and chooses the stage at which the run continues."""

from typing import Any

from shipfold.actors.agent.loop import FinishTool, run_agent
from shipfold.actors.agent.tool_schema import ArgumentField, build_enum_type, define_arguments
from shipfold.actors.runtime.task_context import TaskContext
from shipfold.events.results import DiagnosisResult, JudgeResult, TaskResult
from shipfold.events.run import TRUNK
from shipfold.events.workflow import Stage
from shipfold.projections.reports.attempts import Attempt, list_attempts
from shipfold.projections.state.run import RunState


async def execute_task(context: TaskContext) -> TaskResult:
    """Run the agent of a `diagnose` stage, in a workspace that has the work that failed."""
    run = context.run
    failure_trend = _describe_failure_trend(run)
    attempts = list_attempts(run, context.task.item_ids)
    commit = context.request.head
    if context.request.work_branch == TRUNK:
        commit = _find_unmerged_head(run, attempts) or commit

    async def build_result(arguments: Any) -> DiagnosisResult | list[str]:
        if not arguments.causes or not arguments.changes:
            return [
                "`causes` and `changes` must not be empty. If no change can help, call `blocked` with a reason."
            ]
        return DiagnosisResult(
            arguments.route,
            arguments.causes,
            arguments.keep,
            arguments.changes,
            arguments.read,
            summary=f"{arguments.summary} {failure_trend}".strip(),
        )

    target_stages = [run.workflow_index.stages[name] for name in context.stage.routes]
    return await run_agent(
        context,
        FinishTool(_define_finish_arguments(target_stages), build_result),
        commit=commit,
        prompt_variables={"failure_trend": failure_trend, "rounds": attempts},
    )


def _define_finish_arguments(target_stages: list[Stage]) -> type[Any]:
    route_type = build_enum_type(tuple(stage.name for stage in target_stages))
    route_descriptions = " ".join(f"{stage.name}: {stage.description or stage.kind}." for stage in target_stages)
    fields = [
        ArgumentField("summary", str, "What failed, in two or three sentences."),
        ArgumentField("causes", tuple[str, ...], "Root causes, not symptoms."),
        ArgumentField("keep", tuple[str, ...], "What works and must be retained."),
        ArgumentField("changes", tuple[str, ...], "What to do differently. Name the files of each change."),
        ArgumentField("read", tuple[str, ...], "The evidence that you read: files, outputs, findings."),
        ArgumentField("route", route_type, f"The stage at which the run continues. {route_descriptions}"),
    ]
    return define_arguments("Submit the postmortem.", fields)


def _find_unmerged_head(run: RunState, attempts: list[Attempt]) -> str | None:
    """Return the head of the latest work branch with unmerged commits, preferring the branches of `attempts`."""
    branch_ids = [*run.work_branches, *(run.tasks[attempt.task_id].work_branch for attempt in attempts)]
    for branch_id in reversed(branch_ids):
        branch = run.work_branches.get(branch_id)
        if branch and branch_id != TRUNK and not branch.merged_by and branch.head != branch.base:
            return branch.head
    return None


def _describe_failure_trend(run: RunState) -> str:
    """Return the failing criteria, and whether that set has changed since the last postmortem."""
    # For each interval between postmortems, the last result of each judge step.
    results_by_interval: list[dict[str, JudgeResult]] = [{}]
    for task in run.tasks.values():
        if isinstance(task.result, DiagnosisResult):
            results_by_interval.append({})
        elif isinstance(task.result, JudgeResult):
            results_by_interval[-1][task.step] = task.result

    current_ids = _format_failing_criteria(run, results_by_interval[-1])
    if not current_ids:
        return ""
    description = f"Failing criteria: {current_ids}."
    if len(results_by_interval) == 1:
        return description
    previous_ids = _format_failing_criteria(run, results_by_interval[-2])
    if previous_ids == current_ids:
        return f"{description} That set is unchanged since the last postmortem."
    return f"{description} At the last postmortem, that set was: {previous_ids or 'none'}."


def _format_failing_criteria(run: RunState, results_by_step: dict[str, JudgeResult]) -> str:
    failing_ids: set[str] = set()
    for result in results_by_step.values():
        failing_ids.update(evidence.criterion for evidence in result.evidence if not evidence.met)
        failing_ids.update(finding.criterion for finding in result.findings if finding.is_blocking)
    return ", ".join(criterion_id for criterion_id in run.criteria if criterion_id in failing_ids)
