"""Renders the dashboard's pages, and defines the variables and functions that their templates can use."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from shipfold.events.journal import JournalEvent
from shipfold.events.results import MUTATION_GATE_KINDS
from shipfold.events.run import RunEvent
from shipfold.events.value_objects import Spend
from shipfold.ops.dashboard import formatting
from shipfold.ops.queries import activity
from shipfold.ops.queries.run_list import RunListEntry
from shipfold.ops.runs.user_input import list_choices
from shipfold.ops.terminal import get_first_line
from shipfold.ops.views import templates
from shipfold.projections.formatting import format_count, format_duration, format_reserved_spend
from shipfold.projections.reports import evidence
from shipfold.projections.reports.evidence_manifest import build_evidence_manifest
from shipfold.projections.reports.publication import combine_publications
from shipfold.projections.reports.stage_statistics import summarize_stages
from shipfold.projections.reports.status import get_status, get_suggested_limits
from shipfold.projections.reports.timeline import build_timeline, get_task_status
from shipfold.projections.scheduler.cap_requests import list_pending_input_requests
from shipfold.projections.state.reservations import Reservation
from shipfold.projections.state.run import RunState, TaskState

TABS = ("overview", "evidence", "changes", "tasks", "events")

_TEMPLATE_GLOBALS = {
    "MUTATION_GATE_KINDS": MUTATION_GATE_KINDS,
    "TABS": TABS,
    "build_evidence_manifest": build_evidence_manifest,
    "build_timeline": build_timeline,
    "build_url": formatting.build_url,
    "combine_publications": combine_publications,
    "format_gate_verdict": evidence.format_gate_verdict,
    "format_tool_arguments": activity.format_tool_arguments,
    "get_final_gate_runs": evidence.get_final_gate_runs,
    "get_status": get_status,
    "get_suggested_limits": get_suggested_limits,
    "get_task_status": get_task_status,
    "list_axis_ticks": formatting.list_axis_ticks,
    "list_choices": list_choices,
    "list_criterion_results": evidence.list_criterion_results,
    "list_pending_input_requests": list_pending_input_requests,
    "list_verification_gaps": evidence.list_verification_gaps,
    "select_page": formatting.select_page,
    "sum_spend": evidence.sum_spend,
    "sum_spend_by_model": evidence.sum_spend_by_model,
    "sum_spend_by_role": evidence.sum_spend_by_role,
    "summarize_event": formatting.summarize_event,
    "summarize_failed_attempts": evidence.summarize_failed_attempts,
    "summarize_stages": summarize_stages,
    "summarize_tool_call": activity.summarize_tool_call,
}
_TEMPLATE_FILTERS: dict[str, Callable[..., str]] = {
    "format_compact_cost": formatting.format_compact_cost,
    "format_compact_number": formatting.format_compact_number,
    "format_count": format_count,
    "format_duration": format_duration,
    "format_indented_json": activity.format_indented_json,
    "format_percentage": formatting.format_percentage,
    "format_reserved_spend": format_reserved_spend,
    "format_tick_label": formatting.format_tick_label,
    "format_timestamp": activity.format_timestamp,
    "format_usage": formatting.format_usage,
    "get_first_line": get_first_line,
    "get_repository_name": formatting.get_repository_name,
    "render_code_spans": formatting.render_code_spans,
}


@dataclass
class RunPage:
    """The template variables for one tab of a run. The defaults are those of a run with no live data."""

    tab: str
    run: RunState
    events: Sequence[RunEvent]  # The events that `run` was folded from.
    total_event_count: int  # Greater than the length of `events` if the page shows a past state.
    current_time: float
    reserved_spend: Spend = field(default_factory=Spend)
    unserved_roles: tuple[str, ...] = ()
    live_reservations: Mapping[str, Reservation] = field(default_factory=dict)
    wait_reasons: Mapping[str, str] = field(default_factory=dict)  # By task id.
    activities: Mapping[str, str] = field(default_factory=dict)  # By task id.
    diffs: Mapping[str, str] = field(default_factory=dict)  # By work branch.
    diff_error: str = ""
    selected_task: TaskState | None = None
    journal: Sequence[JournalEvent] = ()  # Of `selected_task`.


class PageRenderer:
    """Renders pages whose links are relative to `root_path`."""

    def __init__(self, root_path: str) -> None:
        self._environment = templates.create_environment(Path(__file__).with_name("templates"))
        self._environment.globals |= _TEMPLATE_GLOBALS | {"root_path": root_path}
        self._environment.filters |= _TEMPLATE_FILTERS
        # Templates are compiled now, so that the first request does not wait for that.
        for name in self._environment.list_templates(["html"]):
            self._environment.get_template(name)

    def render_run_list(
        self, entries: Sequence[RunListEntry], current_time: float, query: Mapping[str, str]
    ) -> str:
        """Render `entries`, filtered and paginated by the URL parameters in `query`."""
        template = self._environment.get_template("runs.html")
        return template.render(entries=entries, current_time=current_time, query=query)

    def render_run_page(self, page: RunPage, query: Mapping[str, str]) -> str:
        """Render the tab `page.tab`, filtered and paginated by the URL parameters in `query`."""
        template = self._environment.get_template(f"{page.tab}.html")
        return template.render(vars(page), is_historical=len(page.events) < page.total_event_count, query=query)
