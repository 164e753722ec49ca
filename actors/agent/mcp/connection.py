"""A client of one MCP server. The SDK runs in a background task, so that its errors cannot cancel the caller."""

import logging
import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import anyio
from anyio.abc import TaskGroup, TaskStatus
from mcp import Client, MCPError, types
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError

from shipfold.actors.agent.mcp.process import ServerEnvironment
from shipfold.actors.agent.mcp.transports import ServerTransport
from shipfold.actors.concurrency import unwrap_exception_group
from shipfold.actors.mcp_config import McpServerSettings
from shipfold.actors.secrets.redactor import Redactor
from shipfold.events.errors import InvalidInputError

_MAX_LISTED_TOOLS = 10_000
_UNKNOWN_OUTCOME = "The call may have taken effect: check before you repeat it."


class McpServerError(InvalidInputError):
    """A server did not start, or did not complete a call. The message is redacted."""


class McpConnection:
    """One server, which is restarted by the next call after it exits or disconnects."""

    def __init__(self, transport: ServerTransport, task_group: TaskGroup) -> None:
        self.name = transport.name
        self.server = transport.server
        self.tools: list[types.Tool] = []  # Those that `server.tools` selects, as of the latest start.
        self._transport = transport
        self._task_group = task_group
        self._start_lock = anyio.Lock()
        self._client: Client | None = None
        self._session_scope = anyio.CancelScope()
        self._session_ended = anyio.Event()

    async def start_session(self) -> Client:
        """Return the client, starting the server if necessary. Raises McpServerError if it does not start."""
        async with self._start_lock:
            if self._client is None:
                self._client = await self._task_group.start(self._run_session)
            assert self._client
            return self._client

    async def close_session(self) -> None:
        """Disconnect, and wait until a stdio server has exited."""
        async with self._start_lock:
            if self._client:
                self._session_scope.cancel()
                await self._session_ended.wait()

    async def call_tool(self, name: str, arguments: dict[str, Any]) -> types.CallToolResult:
        """Call the tool `name` once. Raises McpServerError for a timeout, a disconnection or a protocol error."""
        client = await self.start_session()
        try:
            with anyio.move_on_after(self.server.call_seconds):
                return await client.call_tool(name, arguments)
        except (ConnectionClosedError, SessionNotFoundError) as error:
            if client is self._client:
                await self.close_session()
            message = f"disconnected, and is restarted by the next call. {_UNKNOWN_OUTCOME}"
            raise self._build_error(message, self._transport.diagnostics) from error
        except (MCPError, RuntimeError, ValueError) as error:
            raise self._build_error(f"returned an error: {error}") from error
        raise self._build_error(f"did not respond within {self.server.call_seconds:g} s. {_UNKNOWN_OUTCOME}")

    async def _run_session(self, task_status: TaskStatus[Client]) -> None:
        """Hold one session open until it fails or is cancelled. Only a failure to start is raised."""
        scope = self._session_scope = anyio.CancelScope(deadline=anyio.current_time() + self.server.start_seconds)
        self._session_ended = anyio.Event()
        self._transport.diagnostics = ""
        has_started = False
        reason = f"no response within start_seconds = {self.server.start_seconds:g}"
        try:
            with scope, unwrap_exception_group():
                async with Client(
                    self._transport.open_streams(), cache=None, validate_tool_results=False
                ) as client:
                    self.tools = await self._list_tools(client)
                    scope.deadline = math.inf
                    has_started = True
                    task_status.started(client)
                    await anyio.sleep_forever()
        except Exception as error:  # The SDK also raises the errors of its HTTP and validation libraries.
            reason = str(error) or type(error).__name__
        finally:
            self._client = None
            self._session_ended.set()
        if not has_started:
            raise self._build_error(f"did not start: {reason}", self._transport.diagnostics)

    async def _list_tools(self, client: Client) -> list[types.Tool]:
        """Return the selected tools in name order. Raises InvalidInputError if the server lacks one of them."""
        tools: dict[str, types.Tool] = {}
        cursor = None
        while client.server_capabilities.tools is not None:
            page = await client.list_tools(cursor=cursor)
            tools |= {tool.name: tool for tool in page.tools}
            if len(tools) > _MAX_LISTED_TOOLS:
                raise InvalidInputError(f"it lists over {_MAX_LISTED_TOOLS:,} tools")
            if not (cursor := page.next_cursor):
                break
        selected_names = set(tools if self.server.tools is None else self.server.tools)
        if unknown_names := sorted(selected_names - tools.keys()):
            raise InvalidInputError(
                f"`tools` names {', '.join(unknown_names)}, but the server's tools are {', '.join(sorted(tools))}"
            )
        return [tools[name] for name in sorted(selected_names)]

    def _build_error(self, problem: str, diagnostics: str = "") -> McpServerError:
        message = f"the MCP server {self.name} {problem}\n{diagnostics}".strip()
        return McpServerError(self._transport.redactor.redact_text(message))


@asynccontextmanager
async def open_connections(
    servers: dict[str, McpServerSettings], environment: ServerEnvironment, redactor: Redactor
) -> AsyncIterator[dict[str, McpConnection]]:
    """Start `servers` concurrently, and yield them by name. Raises McpServerError if one does not start."""
    for logger_name in ("mcp", "client"):  # The SDK's loggers would print unredacted URLs and messages.
        logging.getLogger(logger_name).setLevel(logging.CRITICAL)
    with unwrap_exception_group():
        async with anyio.create_task_group() as session_group:
            connections = {
                name: McpConnection(ServerTransport(name, server, environment, redactor), session_group)
                for name, server in sorted(servers.items())
            }
            async with anyio.create_task_group() as start_group:
                for connection in connections.values():
                    start_group.start_soon(connection.start_session)
            yield connections
            session_group.cancel_scope.cancel()
