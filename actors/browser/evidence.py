"""Decides whether a judge gets a browser and which app it loads, and validates the screenshots that it cites."""

from collections.abc import Iterable
from contextlib import AbstractAsyncContextManager, nullcontext

from msgspec.structs import replace

from shipfold.actors.agent.tools.base import Tool
from shipfold.actors.browser import screenshots
from shipfold.actors.browser.app_server import ServedApp
from shipfold.actors.browser.tools import AppLauncher, BrowserSession
from shipfold.bus.log import EventLog
from shipfold.events.errors import InvalidInputError
from shipfold.events.value_objects import Evidence
from shipfold.projections.scheduler.expressions import evaluate_expression
from shipfold.projections.state.run import RunState, TaskState


class BrowserEvidence:
    """The browser tools and screenshot rules for a `task` that judges `criterion_ids` at `commit`.

    `serve_commit` takes a shell command, and serves `commit` with it.
    """

    def __init__(
        self,
        run: RunState,
        task: TaskState,
        commit: str,
        criterion_ids: Iterable[str],
        *,
        event_log: EventLog,
        session: BrowserSession,
        serve_commit: AppLauncher,
    ) -> None:
        self._run = run
        self._task_id = task.id
        self._event_log = event_log
        self._session = session
        self._serve_commit = serve_commit
        screen_criteria = screenshots.find_screen_criteria(run)
        has_pages = bool(run.gates.serve or run.deployment_url or screen_criteria)
        self._judged_screen_criteria = screen_criteria.intersection(criterion_ids)
        self._requires_screenshot = _is_browser_requested(run, task) and has_pages
        self.is_browser_offered = self._requires_screenshot or bool(self._judged_screen_criteria)
        # A preview deployment shows the trunk, so it is not evidence for an unmerged commit.
        self._preview_url = run.deployment_url if self._requires_screenshot and commit == run.trunk_head else ""

    def build_tools(self) -> list[Tool]:
        """Return the judge's browser tools, or an empty list unless `is_browser_offered`."""
        if not self.is_browser_offered:
            return []
        is_app_configured = bool(self._run.gates.serve or self._preview_url)
        return self._session.build_tools(self._launch_app, accepts_serve_command=not is_app_configured)

    async def validate_screenshots(
        self, evidence: tuple[Evidence, ...], *, is_passing: bool
    ) -> tuple[tuple[Evidence, ...], list[str]]:
        """Check the screenshots that `evidence` cites, and return the evidence and the validation errors.

        If there are no errors, the returned evidence has blob names instead of screenshot ids. `is_passing` is
        whether the judge's verdict accepts the commit.
        """
        cited_ids = {screenshot_id for entry in evidence for screenshot_id in entry.screenshots}
        if not (self.is_browser_offered or cited_ids):
            return evidence, []
        blob_names = await screenshots.list_task_screenshots(self._event_log, self._run.id, self._task_id)
        errors = [
            f"{screenshot_id} is not the id of a screenshot that you took."
            for screenshot_id in cited_ids - blob_names.keys()
        ]
        for entry in evidence:
            if entry.met and entry.criterion in self._judged_screen_criteria and not entry.screenshots:
                errors.append(
                    f"{entry.criterion} is about a screen: test it in the browser, and cite a screenshot's id."
                )
        if self._requires_screenshot and is_passing and not blob_names:
            errors.append(
                f"Passing requires a screenshot: use the app, and call {screenshots.SCREENSHOT_TOOL_NAME}."
            )
        if errors:
            return evidence, errors
        resolved_evidence = []
        for entry in evidence:
            cited_blob_names = tuple(blob_names[screenshot_id] for screenshot_id in entry.screenshots)
            resolved_evidence.append(replace(entry, screenshots=cited_blob_names))
        return tuple(resolved_evidence), []

    def _launch_app(self, agent_command: str) -> AbstractAsyncContextManager[ServedApp]:
        """Return the preview deployment, or else serve the commit with `gates.serve` or `agent_command`."""
        if self._preview_url:
            return nullcontext(ServedApp(self._preview_url))
        command = self._run.gates.serve or agent_command
        if not command:
            raise InvalidInputError("`serve` is required: a command that serves the app on $PORT")
        return self._serve_commit(command)


def _is_browser_requested(run: RunState, task: TaskState) -> bool:
    """Return the value of the `browser` key of the task's stage, which is a boolean or an expression."""
    option = task.stage.browser
    if isinstance(option, str):
        return bool(evaluate_expression(run, task.stage.name, task.item_ids, option))
    return option
