"""The formatting and pagination functions that the dashboard's templates call."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple
from urllib.parse import urlencode

from markupsafe import Markup

from shipfold.events import run as run_events
from shipfold.events.base import InvalidMessageSkipped
from shipfold.events.value_objects import Spend
from shipfold.ops.terminal import get_first_line
from shipfold.ops.views.progress import describe_event
from shipfold.projections.formatting import format_duration
from shipfold.projections.markup import split_code_spans, strip_control_characters
from shipfold.projections.reports.evidence import format_gate_verdict
from shipfold.projections.state.run import RunState

ROWS_PER_PAGE = 40
_TICK_INTERVALS_SECONDS = (
    *(0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30),
    *(60 * minutes for minutes in (1, 2, 5, 10, 15, 30)),
    *(3600 * hours for hours in (1, 2, 6, 12, 24)),
)
_MAX_TICK_INTERVAL_COUNT = 6
_MAX_TICK_POSITION = 0.94  # The label of a later tick would overflow the axis.


class Page[T](NamedTuple):
    """One page of a list. `number` starts at 1."""

    rows: Sequence[T]
    number: int
    page_count: int


def parse_query_integer(text: str | None) -> int:
    """Return the non-negative integer in the query parameter `text`, or 0 if it is missing or invalid."""
    return int(text) if text and re.fullmatch("[0-9]{1,9}", text) else 0


def select_page[T](rows: Sequence[T], page_parameter: str | None, default_row_index: int = 0) -> Page[T]:
    """Return the page of `rows` that `page_parameter` selects, or else the page that has `default_row_index`."""
    page_count = max(1, math.ceil(len(rows) / ROWS_PER_PAGE))
    requested_number = parse_query_integer(page_parameter) or default_row_index // ROWS_PER_PAGE + 1
    number = min(requested_number, page_count)
    return Page(rows[(number - 1) * ROWS_PER_PAGE : number * ROWS_PER_PAGE], number, page_count)


def build_url(path: str, **parameters: object) -> str:
    """Return `path` with a query string of the non-empty `parameters`."""
    query = urlencode({name: value for name, value in parameters.items() if value})
    return f"{path}?{query}" if query else path


def list_axis_ticks(duration_seconds: float) -> list[float]:
    """Return evenly spaced tick offsets, in seconds, for a time axis of `duration_seconds`."""
    min_interval = duration_seconds / _MAX_TICK_INTERVAL_COUNT
    interval = next((seconds for seconds in _TICK_INTERVALS_SECONDS if seconds >= min_interval), min_interval)
    tick_count = int(duration_seconds * _MAX_TICK_POSITION / interval) + 1
    return [interval * index for index in range(tick_count)]


def format_tick_label(seconds: float) -> str:
    """Format `seconds` as a duration without trailing zero units."""
    return format_duration(seconds).replace(".0s", "s").replace(" 00s", "").replace(" 00m", "")


def summarize_event(run: RunState, event: run_events.RunEvent) -> str:
    """Return the progress line of `event`, or else its identifying field."""
    if isinstance(event, run_events.GateRan):
        return f"{event.task_id}: {event.gate.kind} {format_gate_verdict(event.gate)}"
    return describe_event(run, event) or get_first_line(_get_identifying_field(event))


def _get_identifying_field(event: run_events.RunEvent) -> str:
    """Return the task, step, branch or loop that `event` refers to, or else its reason, or else ""."""
    match event:
        case (
            run_events.TaskRequested()
            | run_events.TaskFinished()
            | run_events.TaskEvaluated()
            | run_events.BudgetAllocated()
            | run_events.ChecksChanged()
            | run_events.UserInputRequested()
            | run_events.UserInputReceived()
        ):
            return event.task_id
        case (
            run_events.StepSkipped()
            | run_events.StepAnnounced()
            | run_events.ItemsListed()
            | run_events.FindingsDeferred()
        ):
            return event.step
        case run_events.ReservationGranted() | run_events.ReservationReleased():
            return event.holder
        case run_events.WorkBranchCreated():
            return event.work_branch
        case run_events.RoundStarted() | run_events.RoundsGranted() | run_events.IssuesAccepted():
            return event.loop
        case run_events.HaltRequested() | InvalidMessageSkipped():
            return event.reason
        case run_events.RunStopped():
            return event.reason or event.branch
        case _:
            return ""


def format_compact_cost(spend: Spend) -> str:
    """Format the cost of `spend` for a narrow column. A `+` suffix means that some calls have no price."""
    if not spend.unpriced_call_count:
        return spend.formatted_cost
    return f"${spend.usd:.2f}+" if spend.usd else "unknown"


def format_usage(spend: Spend) -> str:
    """Format the tokens and cost of `spend`. An external agent may report either, both or neither."""
    fields = []
    if spend.tokens:
        fields.append(f"{format_compact_number(spend.tokens)} tokens")
    if spend.call_count or spend.usd:
        fields.append(spend.formatted_cost)
    return " · ".join(fields) or "nothing"


def format_compact_number(number: int) -> str:
    """Format `number` with a `k` or `M` suffix."""
    if number >= 1e6:
        return f"{number / 1e6:.1f}M"
    if number >= 1e3:
        return f"{number / 1e3:.1f}k"
    return str(number)


def format_percentage(fraction: float) -> str:
    """Format `fraction` as a CSS percentage."""
    return f"{fraction * 100:.2f}%"


def get_repository_name(repo: str) -> str:
    """Return the last component of the path or URL `repo`."""
    return repo.rstrip("/").rpartition("/")[2]


def render_code_spans(text: str) -> Markup:
    """Escape `text` as HTML, with each backtick span in a `code` element."""
    segments = split_code_spans(strip_control_characters(text))
    return Markup().join(
        Markup("<code>%s</code>") % segment if index % 2 else segment for index, segment in enumerate(segments)
    )
