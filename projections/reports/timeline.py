"""The timeline of a run: one row for each item, with its tasks and waits, and the critical path."""

from bisect import bisect_right
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Literal

from shipfold.events.run import UserInputRequested
from shipfold.events.value_objects import Item
from shipfold.projections.reports.wait_reasons import JOB_LIMIT_REASON, describe_reservation_wait, get_wait_reasons
from shipfold.projections.state.identifiers import StepId, build_step_id
from shipfold.projections.state.outcomes import is_reported_as_failed
from shipfold.projections.state.reservations import get_required_reservation
from shipfold.projections.state.run import RunState, TaskState

DisplayStatus = Literal["passed", "failed", "running", "asking", "stopped", "waiting"]
MAX_DISPATCH_SECONDS = 0.25  # A shorter gap between two tasks is dispatch latency, not a wait.


@dataclass
class TaskBar:
    """The time interval of one task."""

    task: TaskState
    start: float
    end: float
    status: DisplayStatus
    track: int = 0  # Concurrent tasks of one row are on different tracks.
    is_critical: bool = False  # The task is on the critical path.


@dataclass
class WaitInterval:
    """A time interval in which an item had no running task."""

    start: float
    end: float
    reason: str


@dataclass
class TimelineRow:
    """The tasks and waits of one item. The root row has the run's top-level stages, and no item."""

    item_ids: tuple[str, ...]
    step: StepId = field(default_factory=StepId)
    item: Item | None = None
    bars: list[TaskBar] = field(default_factory=list)
    waits: list[WaitInterval] = field(default_factory=list)
    track_count: int = 1
    status: DisplayStatus = "passed"
    description: str = ""  # The current activity or wait reason.


@dataclass
class Timeline:
    """The rows of a run. The first is the root row."""

    run: RunState
    end: float
    seconds: float  # Excludes pauses, which could otherwise fill most of the time axis.
    rows: list[TimelineRow]

    def get_relative_position(self, time: float) -> float:
        """Return the position of `time` on the time axis, from 0 to 1."""
        return min(1.0, self.run.get_elapsed_seconds(time) / max(self.seconds, 1e-3))

    @property
    def item_rows(self) -> list[TimelineRow]:
        return self.rows[1:]


def get_task_status(run: RunState, task: TaskState) -> DisplayStatus:
    if task.result is not None:
        return "failed" if is_reported_as_failed(task) else "passed"
    if not run.is_active:
        return "stopped"
    return "asking" if isinstance(task.request, UserInputRequested) else "running"


def build_timeline(run: RunState, now: float = 0.0) -> Timeline:
    """Return the timeline of `run`. If it is running, the bars of its open tasks end at `now`."""
    end = max(now, run.update_time) if run.state == "running" else run.update_time
    rows = _build_rows(run, end)
    for row in rows:
        _assign_tracks(row)
        _set_row_status(run, row)
    rows_by_parent: dict[tuple[str, ...], list[TimelineRow]] = {}
    for row in rows[1:]:
        rows_by_parent.setdefault(row.item_ids[:-1], []).append(row)
    wait_reasons = get_wait_reasons(run)
    for sibling_rows in rows_by_parent.values():
        _add_waits(run, sibling_rows, wait_reasons, end)
    _mark_critical_path(rows)
    return Timeline(run, end, run.get_elapsed_seconds(end), rows)


def _build_rows(run: RunState, end: float) -> list[TimelineRow]:
    """Return the root row and a row for each item of each group, in depth-first order."""
    index = run.workflow_index
    rows: dict[tuple[str, ...], TimelineRow] = {(): TimelineRow(())}
    groups_by_stage = {
        name: [stage for stage in index.list_iterating_stages(name) if stage.stages] for name in index.stages
    }
    for task in run.tasks.values():
        groups = groups_by_stage[task.stage.name][: len(task.items)]
        for depth, group in enumerate(groups, 1):
            item_ids = task.item_ids[:depth]
            if item_ids not in rows:
                rows[item_ids] = TimelineRow(item_ids, build_step_id(group.name, item_ids), task.items[depth - 1])
        bar = TaskBar(task, task.start_time, task.end_time or end, get_task_status(run, task))
        rows[task.item_ids[: len(groups)]].bars.append(bar)
    for step, items in run.items_by_step.items():
        if index.stages[step.stage_name].stages:
            for item in items.values():
                item_step = step.append_item(item.id)
                rows.setdefault(item_step.item_ids, TimelineRow(item_step.item_ids, item_step, item))

    row_indexes = {item_ids: row_index for row_index, item_ids in enumerate(rows)}

    def get_sort_key(row: TimelineRow) -> list[int]:
        return [row_indexes.get(row.item_ids[:depth], 0) for depth in range(1, len(row.item_ids) + 1)]

    return sorted(rows.values(), key=get_sort_key)


def _assign_tracks(row: TimelineRow) -> None:
    """Assign each bar to the first track that is free at its start time."""
    track_ends: list[float] = []
    for bar in row.bars:
        bar.track = next((track for track, end in enumerate(track_ends) if end <= bar.start), len(track_ends))
        if bar.track == len(track_ends):
            track_ends.append(bar.end)
        else:
            track_ends[bar.track] = bar.end
    row.track_count = max(len(track_ends), 1)


def _set_row_status(run: RunState, row: TimelineRow) -> None:
    """Set `row.status` and `row.description` from the row's tasks and the state of its step."""
    open_bars = [bar for bar in row.bars if bar.task.result is None]
    branch = run.work_branches.get(row.step)
    if open_bars:
        row.status = open_bars[0].status
        row.description = ", ".join(dict.fromkeys(_describe_task(bar.task) for bar in open_bars))
    elif row.step in run.completed_steps or (branch and branch.merged_by):
        row.description = "merged" if branch else "done"
    elif row.bars and row.bars[-1].status == "failed":
        row.status = "failed"
        row.description = f"failed at {row.bars[-1].task.stage.name}"
    elif not row.item_ids and run.state in ("halted", "cancelled"):
        row.status = "stopped"
        row.description = run.state
    elif row.item and (row.step in run.reservations.active or branch or not row.bars):
        row.status = "waiting" if run.is_active else "stopped"


def _describe_task(task: TaskState) -> str:
    return f"{task.stage.name}, round {task.round}" if task.round > 1 else task.stage.name


def _add_waits(run: RunState, sibling_rows: list[TimelineRow], wait_reasons: dict[str, str], end: float) -> None:
    """Add the wait intervals of `sibling_rows`, and describe the rows that have no open task."""
    started_rows = sorted((row for row in sibling_rows if row.bars), key=_get_row_end)
    first_start = min((row.bars[0].start for row in started_rows), default=end)
    for row in sibling_rows:
        idle_since = first_start
        if row.bars:
            row_start = row.bars[0].start
            if row_start - first_start > MAX_DISPATCH_SECONDS:
                finished_count = bisect_right(started_rows, row_start, key=_get_row_end)
                predecessor = started_rows[finished_count - 1] if finished_count else None
                row.waits.append(WaitInterval(first_start, row_start, _infer_initial_wait(row, predecessor)))
            idle_since = row.bars[0].end
        for bar in row.bars[1:]:
            if bar.start - idle_since > MAX_DISPATCH_SECONDS:
                reason = "the merge queue" if bar.task.stage.is_merge else "the scheduler"
                row.waits.append(WaitInterval(idle_since, bar.start, reason))
            idle_since = max(idle_since, bar.end)

        if row.status == "waiting":
            if any(task.step.has_item_prefix(row.item_ids) for task in run.open_tasks.values()):
                row.status = "running"  # A nested item has an open task.
                row.description = "in progress"
            else:
                reason = wait_reasons.get(row.step, JOB_LIMIT_REASON)
                row.description = f"waits for {reason}"
                row.waits.append(WaitInterval(idle_since, end, reason))
        elif row.status == "stopped" and not row.description:
            row.description = "not finished" if row.step in run.work_branches else "not started"


def _get_row_end(row: TimelineRow) -> float:
    return row.bars[-1].end


def _infer_initial_wait(row: TimelineRow, predecessor: TimelineRow | None) -> str:
    """Return what `row` waited for. `predecessor` is the last sibling that finished before `row` started."""
    if row.item and predecessor and predecessor.item:
        if predecessor.item.id in row.item.dependencies:
            return predecessor.item.id
        reservation = get_required_reservation(row.item)
        if predecessor.step != row.step and reservation.conflicts_with(get_required_reservation(predecessor.item)):
            return describe_reservation_wait(predecessor.item.id)
    return JOB_LIMIT_REASON


def _mark_critical_path(rows: list[TimelineRow]) -> None:
    """Set `is_critical`, tracing backwards from the bar that ends last.

    A task is requested as soon as it can start, so its predecessor is the task that ended last before it. The
    previous task in the same row takes precedence if it ended immediately before.
    """
    previous_in_row = {bar.task.id: previous for row in rows for previous, bar in pairwise(row.bars)}
    bars = sorted((bar for row in rows for bar in row.bars), key=lambda bar: bar.end)
    current = bars[-1] if bars else None
    while current and not current.is_critical:
        current.is_critical = True
        previous = previous_in_row.get(current.task.id)
        if previous and 0 <= current.start - previous.end <= MAX_DISPATCH_SECONDS:
            current = previous
        else:
            finished_count = bisect_right(bars, current.start, key=lambda bar: bar.end)
            current = bars[finished_count - 1] if finished_count else None
