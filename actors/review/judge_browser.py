"""Connects a judge's task to the browser: the app is served from a workspace that the judge cannot edit."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from shipfold.actors.browser.app_server import ServedApp, build_app, serve_app
from shipfold.actors.browser.evidence import BrowserEvidence
from shipfold.actors.browser.tools import open_browser_session
from shipfold.actors.runtime.task_context import TaskContext
from shipfold.actors.workspace.setup import run_agent_setup
from shipfold.actors.workspace.workspace import open_workspace
from shipfold.events.errors import InvalidInputError


@asynccontextmanager
async def open_browser_evidence(
    context: TaskContext, commit: str, criterion_ids: list[str]
) -> AsyncIterator[BrowserEvidence]:
    """Yield the browser tools and screenshot rules for a judge that rules on `criterion_ids` at `commit`."""
    async with open_browser_session(context.host_settings, context.bus.blobs) as session:
        yield BrowserEvidence(
            context.run,
            context.task,
            commit,
            criterion_ids,
            event_log=context.bus.log,
            session=session,
            serve_commit=partial(serve_commit, context, commit),
        )


@asynccontextmanager
async def serve_commit(context: TaskContext, commit: str, command: str) -> AsyncIterator[ServedApp]:
    """Check out, set up and build `commit`, and serve it with `command` on the task's last port.

    Raise InvalidInputError, which the judge receives as a tool error, if any of those steps fails.
    """
    async with open_workspace(context, commit) as workspace:
        if setup_error := await run_agent_setup(context.run, workspace):
            raise InvalidInputError(f"the app's setup failed:\n{setup_error}")
        if service_error := await workspace.start_services():
            raise InvalidInputError(service_error)
        await build_app(workspace, context.run.gates.build, context.run.settings.gate_seconds)
        async with serve_app(workspace, command, context.ports[-1]) as app:
            yield app
