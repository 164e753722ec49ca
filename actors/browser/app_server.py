"""Builds and serves the project's app in a workspace's sandbox."""

from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass

import anyio

from shipfold.actors.sandbox.command import truncate_middle
from shipfold.actors.sandbox.network.proxy import LocalConnector
from shipfold.actors.workspace.workspace import Workspace
from shipfold.events.errors import InvalidInputError

START_TIMEOUT_SECONDS = 120
POLL_INTERVAL_SECONDS = 0.05
_MAX_OUTPUT_CHARACTERS = 4000


@dataclass(frozen=True)
class ServedApp:
    """The location of a running app."""

    url: str
    connect_local: LocalConnector | None = None  # Connects to the app's sandbox. None for a deployed app.


async def build_app(workspace: Workspace, build_commands: Iterable[str], timeout_seconds: float) -> None:
    """Run `build_commands` in order, each with `timeout_seconds`. Raise InvalidInputError if one fails."""
    for command in build_commands:
        result = await workspace.run_command(command, timeout_seconds)
        if result.exit_status != 0:
            transcript = _format_transcript(command, result.output, result.exit_description)
            raise InvalidInputError(f"the app's build failed:\n{transcript}")


@asynccontextmanager
async def serve_app(workspace: Workspace, command: str, port: int) -> AsyncIterator[ServedApp]:
    """Run `command` with $PORT set to `port`, and yield the app once that port accepts connections.

    Raise InvalidInputError, which an agent receives as a tool error, if `command` exits or times out first.
    """
    async with workspace.start_command(command, env={"PORT": str(port)}) as server:
        deadline = anyio.current_time() + START_TIMEOUT_SECONDS
        while not await _is_listening(workspace, port):
            if server.process.returncode is not None or anyio.current_time() > deadline:
                transcript = _format_transcript(command, server.read_output(), server.describe_exit())
                raise InvalidInputError(
                    f"the app did not start on $PORT within {START_TIMEOUT_SECONDS} s:\n{transcript}"
                )
            await anyio.sleep(POLL_INTERVAL_SECONDS)
        yield locate_app(workspace, port)


def locate_app(workspace: Workspace, port: int) -> ServedApp:
    """Return the location of an app that listens on `port` in the sandbox of `workspace`."""
    return ServedApp(f"http://localhost:{port}/", workspace.connect_port)


async def _is_listening(workspace: Workspace, port: int) -> bool:
    try:
        stream = await workspace.connect_port(port)
        await stream.aclose()
    except OSError:
        return False
    return True


def _format_transcript(command: str, output: str, exit_description: str) -> str:
    return f"$ {command}\n{truncate_middle(output, _MAX_OUTPUT_CHARACTERS)}\n[{exit_description}]"
