"""The SDK transports of a server: the pipes of a sandboxed process, or streamable HTTP."""

import re
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import anyio
import httpx2
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.message import SessionMessage
from mcp.types import jsonrpc_message_adapter

from shipfold.actors.agent.acp.transport import JsonLinesTransport
from shipfold.actors.agent.mcp.process import ServerEnvironment, launch_server
from shipfold.actors.mcp_config import McpServerSettings, expand_server_settings
from shipfold.actors.network_addresses import LOCALHOST, normalize_host
from shipfold.actors.sandbox.command import RunningCommand, truncate_middle
from shipfold.actors.secrets.redactor import Redactor
from shipfold.events.errors import InvalidInputError
from shipfold.events.limits import MAX_OUTPUT_BYTES

type _Streams = tuple[Any, Any]  # The SDK does not export the protocols of its read and write streams.

_EXIT_TIMEOUT_SECONDS = 2
_MAX_ERROR_OUTPUT_CHARACTERS = 2000


@dataclass
class ServerTransport:
    """Opens one connection to a server, and retains what explains its failure."""

    name: str
    server: McpServerSettings
    environment: ServerEnvironment
    redactor: Redactor
    diagnostics: str = ""  # The exit status and stderr of a process, or the status of an HTTP error.

    def open_streams(self) -> AbstractAsyncContextManager[_Streams]:
        """Return the transport for the SDK's client. Raises InvalidInputError if the settings are invalid."""
        server = expand_server_settings(self.server)
        if bool(server.command) == bool(server.url):
            raise InvalidInputError("exactly one of `command` and `url` must be set")
        return self._open_stdio(server) if server.command else self._open_http(server)

    @asynccontextmanager
    async def _open_stdio(self, server: McpServerSettings) -> AsyncIterator[_Streams]:
        # The SDK's own stdio transport would spawn the process outside the sandbox.
        async with launch_server(self.name, server, self.environment) as command:
            try:
                async with _relay_messages(command) as streams:
                    yield streams
            finally:
                await self._stop_process(command)

    async def _stop_process(self, command: RunningCommand) -> None:
        """Close the server's stdin, which requests its exit, and record its status and error output."""
        assert command.process.stdin
        with anyio.move_on_after(_EXIT_TIMEOUT_SECONDS, shield=True):
            await command.process.stdin.aclose()
            await command.process.wait()
        output = self.redactor.redact_text(command.read_output(), is_incomplete=True).strip()
        exit_description = command.describe_exit() if command.process.returncode else ""
        lines = (exit_description, truncate_middle(output, _MAX_ERROR_OUTPUT_CHARACTERS))
        self.diagnostics = "\n".join(filter(None, lines))

    @asynccontextmanager
    async def _open_http(self, server: McpServerSettings) -> AsyncIterator[_Streams]:
        url = urlsplit(server.url)
        if url.scheme not in ("http", "https") or not url.hostname:
            raise InvalidInputError("`url` must start with http:// or https:// and a host")
        is_local = normalize_host(url.hostname) == LOCALHOST
        if self.environment.sandbox_settings.is_offline and not is_local:
            raise InvalidInputError(f"sandbox.network is false, and {url.hostname} is not this machine")
        for name, value in server.headers.items():
            if not re.fullmatch(r"[!-~]([ -~]*[!-~])?|", value):  # The HTTP library's error would quote it.
                raise InvalidInputError(f"the header {name} must be printable ASCII without surrounding spaces")

        async def record_status(response: httpx2.Response) -> None:
            if response.request.method == "POST":
                self.diagnostics = f"HTTP status {response.status_code}" if response.is_error else ""

        async with (
            httpx2.AsyncClient(
                headers=server.headers,
                timeout=httpx2.Timeout(server.start_seconds, read=None),
                event_hooks={"response": [record_status]},
                trust_env=not is_local,  # A proxy cannot reach this machine's loopback interface.
            ) as client,
            streamable_http_client(server.url, http_client=client, max_sse_event_size=MAX_OUTPUT_BYTES) as streams,
        ):
            yield streams


@asynccontextmanager
async def _relay_messages(command: RunningCommand) -> AsyncIterator[_Streams]:
    """Yield message streams for the pipes of `command`. Output that is not JSON-RPC is skipped."""
    assert command.process.stdout and command.process.stdin
    pipes = JsonLinesTransport(command.process.stdout, command.process.stdin)
    incoming_sender, incoming_receiver = anyio.create_memory_object_stream[SessionMessage | Exception]()
    outgoing_sender, outgoing_receiver = anyio.create_memory_object_stream[SessionMessage]()

    async def read_messages() -> None:
        with incoming_sender, suppress(anyio.BrokenResourceError):
            while (fields := await pipes.receive()) is not None:
                with suppress(ValueError):
                    message = jsonrpc_message_adapter.validate_python(fields, by_name=False)
                    await incoming_sender.send(SessionMessage(message))

    async def write_messages() -> None:
        async for outgoing in outgoing_receiver:
            await pipes.send(outgoing.message.model_dump(mode="json", by_alias=True, exclude_unset=True))

    with incoming_sender, incoming_receiver, outgoing_sender, outgoing_receiver:
        async with anyio.create_task_group() as task_group:
            task_group.start_soon(read_messages)
            task_group.start_soon(write_messages)
            yield incoming_receiver, outgoing_sender
            task_group.cancel_scope.cancel()
