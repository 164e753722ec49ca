"""The live terminal display of a run: one row per slice, with its tasks on a shared time axis."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from shipfold.events.value_objects import Spend
from shipfold.ops.queries.live_run import LiveRun
from shipfold.ops.terminal import get_first_line
from shipfold.projections.formatting import format_count, format_duration, format_reserved_spend
from shipfold.projections.markup import strip_control_characters
from shipfold.projections.reports.evidence import list_criterion_results
from shipfold.projections.reports.stage_statistics import summarize_stages
from shipfold.projections.reports.timeline import DisplayStatus, Timeline, TimelineRow, build_timeline
from shipfold.projections.state.run import RunState

type _StyledText = tuple[str, str]  # A text and its rich style.

_STATUS_ICONS: dict[DisplayStatus | None, _StyledText] = {
    "passed": ("✓", "green"),
    "failed": ("✗", "red"),
    "running": ("●", "cyan"),
    "asking": ("?", "yellow"),
    "stopped": ("■", "dim"),
    "waiting": ("○", "dim"),
    None: ("·", "dim"),
}
_STAGE_COLORS = {"build": "blue", "check": "cyan", "judge": "magenta", "deliver": "green", "ask": "yellow"}
_STATUS_PRIORITY = ("asking", "running", "failed", "waiting", "stopped", "passed")
_MIN_ROW_COUNT = 3
_MAX_LABEL_WIDTH = 24
_MIN_BAR_WIDTH = 8
_MAX_BAR_WIDTH = 48


@contextmanager
def open_live_display(live_run: LiveRun) -> Iterator[Callable[[list[str]], None]]:
    """Display `live_run` on stderr. Yield a function that prints progress lines above it and redraws it."""
    console = Console(stderr=True)

    def update_display(lines: list[str]) -> None:
        live.update(
            render_live_display(
                live_run.run, live_run.reserved_spend, time.time(), live_run.describe_activity, *console.size
            )
        )
        if lines:
            console.print(_highlight_lines(lines), no_wrap=True, overflow="ellipsis")
        live.refresh()

    with Live(console=console, auto_refresh=False, redirect_stdout=False) as live:
        yield update_display


def render_live_display(
    run: RunState,
    reserved_spend: Spend,
    current_time: float,
    describe_activity: Callable[[str], str],
    width: int,
    height: int,
) -> RenderableType:
    """Render `run` for a terminal of `width` by `height`. `describe_activity` describes a task, given its id."""
    timeline = build_timeline(run, current_time)
    rows = _select_visible_rows(timeline, max(_MIN_ROW_COUNT, height // 2))
    label_width = min(_MAX_LABEL_WIDTH, max(len(_format_row_label(row)) for row in rows))
    bar_width = max(_MIN_BAR_WIDTH, min(_MAX_BAR_WIDTH, (width - label_width) * 2 // 5))
    grid = Table.grid(padding=(0, 1), expand=True)
    for column_width in (1, label_width, bar_width):
        grid.add_column(width=column_width, no_wrap=True)
    grid.add_column(ratio=1, no_wrap=True)
    for row in rows:
        running_task_id = next((bar.task.id for bar in row.bars if bar.status == "running"), "")
        activity = get_first_line(strip_control_characters(describe_activity(running_task_id)))
        grid.add_row(
            Text(*_STATUS_ICONS[row.status]),
            Text(_format_row_label(row)),
            _render_bars(timeline, row, bar_width),
            Text(strip_control_characters(row.description)).append(f"  {activity}", "dim"),
        )
    sections: list[RenderableType] = [
        Text(),
        _render_summary(run, timeline, reserved_spend),
        _render_stages(run),
        grid,
    ]
    if hidden_count := len(timeline.rows) - len(rows):
        sections.append(Text(f"  and {hidden_count} more", "dim"))
    return Group(*sections)


def _highlight_lines(lines: list[str]) -> Text:
    text = Text(strip_control_characters("\n".join(lines)))
    text.highlight_regex(r"(?m)^ *\d+:\d\d", "dim")
    text.highlight_regex(r"(?<=: )(BLOCKED|FAILED|fix|rework)(?=:)", "red")
    text.highlight_regex(r"(?<=: )(passed|ship|merged)\b", "green")
    return text


def _render_summary(run: RunState, timeline: Timeline, reserved_spend: Spend) -> Text:
    """Render the state, elapsed time, spend and criterion counts of `run` as one line."""
    criteria = list_criterion_results(run)
    spend = run.spend
    fields = [
        format_duration(timeline.seconds),
        f"{spend.formatted_cost} of ${run.settings.budget:g}",
        format_count(spend.call_count, "call"),
        f"{sum(criterion.status == 'met' for criterion in criteria)} of {len(criteria)} criteria met",
    ]
    if run.state == "running":
        fields.append(f"{format_count(len(run.task_requests), 'task')} running")
    if reserved_spend.call_count:
        fields.append(f"reserved: {format_reserved_spend(reserved_spend)}")
    return Text.assemble((run.state, "bold"), "  ", " · ".join(fields))


def _format_row_label(row: TimelineRow) -> str:
    if not row.item_ids:
        return "run"
    return "  " * (len(row.item_ids) - 1) + row.item_ids[-1]


def _select_visible_rows(timeline: Timeline, max_row_count: int) -> list[TimelineRow]:
    """Return up to `max_row_count` rows in their original order, preferring the run's row and active rows."""
    ranked_rows = sorted(timeline.rows, key=lambda row: (bool(row.item_ids), _STATUS_PRIORITY.index(row.status)))
    visible_ids = {row.item_ids for row in ranked_rows[:max_row_count]}
    return [row for row in timeline.rows if row.item_ids in visible_ids]


def _render_stages(run: RunState) -> Text:
    """Render the status and round of each stage that has started, as one line."""
    labels = []
    for summary in summarize_stages(run):
        if summary.tasks:
            name = f"\N{NO-BREAK SPACE}{summary.stage.name}"
            round_label = f" {summary.round}/{summary.cap}" if summary.round > 1 else ""
            labels.append(Text.assemble(_STATUS_ICONS[summary.status], name, (round_label, "yellow")))
    return Text("  ").join(labels)


def _render_bars(timeline: Timeline, row: TimelineRow, width: int) -> Text:
    """Render the waits and tasks of `row` in `width` cells. Failed tasks are drawn last, so that they show."""
    cells = [(" ", "")] * width

    def fill_interval(start_time: float, end_time: float, cell: _StyledText) -> None:
        start_index = min(width - 1, round(timeline.get_relative_position(start_time) * width))
        end_index = max(start_index + 1, round(timeline.get_relative_position(end_time) * width))
        cells[start_index:end_index] = [cell] * (end_index - start_index)

    for wait in row.waits:
        fill_interval(wait.start, wait.end, ("·", "dim"))
    for bar in sorted(row.bars, key=lambda bar: bar.status == "failed"):
        color = "red" if bar.status == "failed" else _STAGE_COLORS.get(bar.task.stage.kind, "")
        fill_interval(bar.start, bar.end, ("━", color))
    return Text.assemble(*cells)
