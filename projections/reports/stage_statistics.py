"""Per-stage summaries of one run, and per-stage statistics over many runs."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import msgspec

from shipfold.events.results import BlockedResult, JudgeResult
from shipfold.events.value_objects import Spend
from shipfold.events.workflow import Stage
from shipfold.projections.reports.timeline import DisplayStatus, get_task_status
from shipfold.projections.state.outcomes import is_reported_as_failed
from shipfold.projections.state.run import RunState, TaskState

_STATUS_PRECEDENCE: tuple[DisplayStatus, ...] = ("asking", "running", "stopped", "failed", "passed")


@dataclass
class StageSummary:
    """The tasks, status and round count of one stage in one run."""

    stage: Stage
    is_standby: bool  # The stage runs only after a failure or a halt.
    tasks: list[TaskState] = field(default_factory=list)
    status: DisplayStatus | None = None  # None if the stage has not run.
    round: int = 0  # The highest round among the stage's loops.
    cap: int = 0

    @property
    def failure_count(self) -> int:
        return sum(is_reported_as_failed(task) for task in self.tasks)


def summarize_stages(run: RunState) -> list[StageSummary]:
    """Return a summary of each stage that is not a group, in workflow order."""
    summaries = {
        name: StageSummary(stage, _is_standby_stage(run, stage))
        for name, stage in run.workflow_index.stages.items()
        if not stage.stages
    }
    for task in run.tasks.values():
        if task.stage.name in summaries:
            summaries[task.stage.name].tasks.append(task)
    for summary in summaries.values():
        latest_task_by_step = {task.step: task for task in summary.tasks}
        statuses = {get_task_status(run, task) for task in latest_task_by_step.values()}
        summary.status = next((status for status in _STATUS_PRECEDENCE if status in statuses), None)
        if isinstance(summary.stage.rounds, int):
            summary.round = 1 if summary.tasks else 0
            summary.cap = summary.stage.rounds + run.extra_rounds
    for loop_id, loop in run.loops.items():
        if loop_id.stage_name not in summaries:
            continue
        summary = summaries[loop_id.stage_name]
        current_round = loop.retry_count if summary.stage.kind == "diagnose" else loop.retry_count + 1
        if current_round >= summary.round:
            summary.round = current_round
            summary.cap = max(loop.cap, summary.cap + loop.granted_rounds)
    return list(summaries.values())


def _is_standby_stage(run: RunState, stage: Stage) -> bool:
    path_from_root = (*run.workflow_index.parents[stage.name], stage)
    is_implicit = path_from_root[0] not in run.start_event.workflow.stages
    return is_implicit or stage.kind == "diagnose" or any(node.standby for node in path_from_root)


class StageStatistics(msgspec.Struct):
    """The totals of one stage of one workflow, over many runs."""

    workflow: str
    stage: str
    kind: str
    run_count: int = msgspec.field(default=0, name="runs")
    task_count: int = msgspec.field(default=0, name="tasks")
    # The number of tasks that rejected the work. None for a stage that does not check the work.
    hit_count: int | None = msgspec.field(default=None, name="hits")
    hit_rate: float | None = None
    finding_count: int = msgspec.field(default=0, name="findings")
    seconds: float = 0.0
    spend: Spend = Spend()


def accumulate_stage_statistics(totals: dict[tuple[str, str], StageStatistics], run: RunState) -> None:
    """Add `run` to `totals`, whose keys are pairs of workflow name and stage name."""
    workflow_name = run.start_event.workflow.name
    for summary in summarize_stages(run):
        stage = summary.stage
        key = (workflow_name, stage.name)
        statistics = totals.setdefault(key, StageStatistics(workflow_name, stage.name, stage.kind))
        finished_tasks = [task for task in summary.tasks if task.result]
        if finished_tasks:
            statistics.run_count += 1
        statistics.task_count += len(finished_tasks)
        statistics.seconds += sum(task.end_time - task.start_time for task in finished_tasks if task.end_time)
        statistics.spend = sum((task.spend for task in summary.tasks), statistics.spend)
        statistics.finding_count += _count_distinct_findings(finished_tasks)
        if statistics.task_count and stage.kind in ("check", "judge", "deliver", "ask"):
            # A blocked task has no verdict, so it is not a hit.
            decided_tasks = [task for task in finished_tasks if not isinstance(task.result, BlockedResult)]
            statistics.hit_count = (statistics.hit_count or 0) + sum(map(is_reported_as_failed, decided_tasks))
            statistics.hit_rate = statistics.hit_count / statistics.task_count


def _count_distinct_findings(tasks: Iterable[TaskState]) -> int:
    results = [task.result for task in tasks if isinstance(task.result, JudgeResult)]
    return len({finding.id for result in results for finding in result.findings})
