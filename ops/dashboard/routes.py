"""The dashboard's HTTP routes. Each request renders from the log, and `/live` signals when to request again."""

import re
import time
from collections.abc import AsyncIterator
from pathlib import Path

import anyio
import msgspec
from cachetools import LRUCache
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import FileResponse, HTMLResponse, PlainTextResponse, Response, StreamingResponse
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from shipfold.bus.connection import Bus
from shipfold.bus.history import create_list_history
from shipfold.events import subjects
from shipfold.events.errors import InvalidInputError, ShipfoldError
from shipfold.events.journal import JournalEvent
from shipfold.ops.dashboard.actions import Action, execute_action
from shipfold.ops.dashboard.formatting import parse_query_integer
from shipfold.ops.dashboard.pages import TABS, PageRenderer, RunPage
from shipfold.ops.queries import run_lookup
from shipfold.ops.queries.diffs import get_branch_diffs
from shipfold.ops.queries.live_run import LiveRun
from shipfold.ops.queries.run_list import RunList
from shipfold.ops.queries.run_status import build_live_status
from shipfold.ops.views import html_report
from shipfold.ops.views.templates import SHARED_TEMPLATE_DIRECTORY
from shipfold.projections.markup import strip_control_characters
from shipfold.projections.state.fold import fold_run_events

MAX_CACHED_RUNS = 8
MIN_UPDATE_INTERVAL_SECONDS = 0.25


class Dashboard:
    """The request handlers, mounted at `root_path`. Setting `is_closing` ends the open event streams."""

    def __init__(self, bus: Bus, root_path: str) -> None:
        self.is_closing = False
        self._bus = bus
        self._root_path = root_path
        self._renderer = PageRenderer(root_path)
        self._run_list = RunList(bus)
        self._live_runs: LRUCache[str, LiveRun] = LRUCache(MAX_CACHED_RUNS)

    def create_app(self) -> Starlette:
        """Return the ASGI application. It does not authenticate requests; `auth` wraps it to do that."""
        routes = [
            Route("/", self._serve_run_list),
            Route("/live", self._stream_updates),
            Route("/blobs/{name}", self._serve_blob),
            Route("/runs/{run}", self._serve_run_page),
            Route("/runs/{run}", self._handle_action, methods=["POST"]),
            Route("/runs/{run}/report", self._serve_report),
            Route("/runs/{run}/{tab}", self._serve_run_page),
            Route("/static/base.css", _serve_shared_stylesheet),
            Mount("/static", StaticFiles(directory=Path(__file__).with_name("static"))),
        ]
        return Starlette(
            routes=[Mount(self._root_path, routes=routes)],
            exception_handlers={ShipfoldError: _build_error_response},
        )

    async def _serve_run_list(self, request: Request) -> Response:
        entries = await self._run_list.list_entries()
        return HTMLResponse(self._renderer.render_run_list(entries, time.time(), dict(request.query_params)))

    async def _serve_run_page(self, request: Request) -> Response:
        """Render one tab of a run: its latest state, or its state after the event in the parameter `at`."""
        live_run = await self._load_live_run(request.path_params["run"])
        tab = request.path_params.get("tab", "overview")
        if tab not in TABS:
            raise InvalidInputError(f"unknown tab {tab}: expected one of {', '.join(TABS)}")
        position = parse_query_integer(request.query_params.get("at"))
        is_historical = 0 < position < len(live_run.events)
        past_run = fold_run_events(live_run.events[:position]) if is_historical else None
        run = past_run or live_run.run

        diffs: dict[str, str] = {}
        diff_error = ""
        if tab == "changes":
            try:
                diffs = await get_branch_diffs(self._bus, run, include_snapshots=not is_historical)
            except ShipfoldError as error:
                diff_error = str(error)
        task_id = request.query_params.get("task", "") if tab == "tasks" else ""
        journal = await self._read_journal(run.id, task_id) if task_id in run.tasks else []

        if past_run:
            page = RunPage(tab, past_run, live_run.events[:position], len(live_run.events), past_run.update_time)
            page.journal = [event for event in journal if event.time <= past_run.update_time]
        else:
            page = await self._build_live_page(tab, live_run)
            page.journal = journal
        page.diffs = diffs
        page.diff_error = diff_error
        page.selected_task = page.run.tasks.get(task_id)
        return HTMLResponse(self._renderer.render_run_page(page, dict(request.query_params)))

    async def _build_live_page(self, tab: str, live_run: LiveRun) -> RunPage:
        """Return the page for the latest state of `live_run`. It is valid until the caller's next `await`."""
        status = await build_live_status(self._bus, live_run) if live_run.run.state == "running" else None
        # The state is read after the last `await`, during which a concurrent request may apply new events.
        run = live_run.run
        current_time = time.time() if run.state == "running" else run.update_time
        page = RunPage(tab, run, live_run.events, len(live_run.events), current_time, live_run.reserved_spend)
        page.activities = {task_id: live_run.describe_activity(task_id) for task_id in run.open_tasks}
        if status:
            page.unserved_roles = status.unserved_roles
            page.live_reservations = status.reservations
            page.wait_reasons = status.wait_reasons
        return page

    async def _load_live_run(self, id_prefix: str) -> LiveRun:
        """Return the cached run that matches `id_prefix`, with its new events applied."""
        run_id = id_prefix
        if run_id not in self._live_runs:
            run_id = await run_lookup.resolve_run_id(self._bus, id_prefix)
        if run_id not in self._live_runs:
            self._live_runs[run_id] = LiveRun(self._bus.log, run_id)
        live_run = self._live_runs[run_id]
        await live_run.apply_new_events()
        if not live_run.run.id:
            raise InvalidInputError(f"there is no run {run_id}: its start event is invalid")
        return live_run

    async def _read_journal(self, run_id: str, task_id: str) -> list[JournalEvent]:
        history = create_list_history(self._bus.log, subjects.get_journal_address(run_id, task_id))
        return await history.apply_new_events()

    async def _serve_report(self, request: Request) -> Response:
        # The cached run is not used, because a concurrent request could modify it while blobs are read.
        live_run = await run_lookup.load_live_run(self._bus, request.path_params["run"])
        headers = {"Content-Security-Policy": f"{html_report.CONTENT_SECURITY_POLICY}; frame-ancestors 'none'"}
        return HTMLResponse(await html_report.render_html_report(self._bus, live_run.run), headers=headers)

    async def _serve_blob(self, request: Request) -> Response:
        """Serve a blob as a PNG image or as plain text, so that a browser never executes its content."""
        blob_name = request.path_params["name"]
        if not re.fullmatch("[0-9a-f]{64}", blob_name):
            raise InvalidInputError(f"invalid blob name {blob_name!r}: expected 64 hexadecimal digits")
        data = await self._bus.blobs.read_blob(blob_name)
        if data.startswith(html_report.PNG_SIGNATURE):
            return Response(data, media_type="image/png", headers={"Cache-Control": "private, max-age=86400"})
        return PlainTextResponse(strip_control_characters(data.decode(errors="replace")))

    async def _handle_action(self, request: Request) -> Response:
        try:
            action = msgspec.json.decode(await request.body(), type=Action, strict=False)
        except ValueError as error:
            raise InvalidInputError(str(error)) from error
        run_log = await run_lookup.load_run(self._bus, request.path_params["run"])
        return PlainTextResponse(await execute_action(self._bus, run_log, action))

    async def _stream_updates(self, request: Request) -> Response:
        """Send an empty server-sent event when the run in the parameter `run`, or any run, may have changed."""
        if run_id := request.query_params.get("run"):
            subject_filter = f"shipfold.*.{subjects.validate_token(run_id)}.>"
        else:
            subject_filter = subjects.get_event_type_filter(">")

        async def generate_events() -> AsyncIterator[str]:
            async with self._bus.log.subscribe_to_changes(subject_filter) as notifier:
                while not self.is_closing:
                    yield "retry: 500\ndata: \n\n"
                    await anyio.sleep(MIN_UPDATE_INTERVAL_SECONDS)
                    await notifier.wait_for_change()

        return StreamingResponse(generate_events(), media_type="text/event-stream")


async def _serve_shared_stylesheet(request: Request) -> Response:
    return FileResponse(SHARED_TEMPLATE_DIRECTORY / "base.css")


def _build_error_response(request: Request, error: Exception) -> Response:
    status_code = 400 if isinstance(error, InvalidInputError) else 503
    return PlainTextResponse(strip_control_characters(str(error)), status_code)
