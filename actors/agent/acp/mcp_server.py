"""Serves shipfold's tools, including `finish`, to an external agent over MCP, which all agents support."""

import secrets
import shutil
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

import anyio
from anyio.abc import SocketAttribute, SocketStream

from shipfold.actors.agent.acp.transport import JsonLinesTransport
from shipfold.actors.concurrency import unwrap_exception_group
from shipfold.actors.llm.protocol import ToolSchema

MCP_SERVER_NAME = "shipfold"
_PROTOCOL_VERSIONS = ("2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25")
# Relays stdio to the server's port. It runs in the sandbox, where only bash is guaranteed to exist.
_RELAY_SCRIPT = 'exec 3<>"/dev/tcp/127.0.0.1/$RELAY_PORT"; echo "$RELAY_HANDSHAKE" >&3; cat <&3 & cat >&3; kill $!'
_HANDSHAKE_TIMEOUT_SECONDS = 10


@dataclass
class McpToolCall:
    """A `tools/call` request. The server responds once `set_result` is called."""

    name: str
    arguments: Any
    completion: anyio.Event = field(default_factory=anyio.Event)
    result: dict[str, Any] = field(default_factory=dict)

    def set_result(self, text: str, *, is_error: bool = False, images: tuple[str, ...] = ()) -> None:
        """Complete the call with `text` and `images`, which are base64-encoded PNG files."""
        image_blocks = [{"type": "image", "mimeType": "image/png", "data": image} for image in images]
        self.result = {"content": [{"type": "text", "text": text}, *image_blocks], "isError": is_error}
        self.completion.set()


@dataclass(frozen=True)
class _McpServer:
    """Handles the connections of one task's agent."""

    schemas: list[ToolSchema]
    submit_call: Callable[[McpToolCall], Awaitable[None]]
    secret: str

    async def handle_connection(self, stream: SocketStream) -> None:
        """Serve the requests on `stream` concurrently, if its first message contains `secret`."""
        async with stream, anyio.create_task_group() as task_group:
            transport = JsonLinesTransport(stream, stream)
            handshake = None
            with anyio.move_on_after(_HANDSHAKE_TIMEOUT_SECONDS):
                handshake = await transport.receive()
            if handshake and secrets.compare_digest(ascii(handshake.get("secret")), ascii(self.secret)):
                while (request := await transport.receive()) is not None:
                    if "id" in request and "method" in request:
                        task_group.start_soon(self._handle_request, transport, request)
            task_group.cancel_scope.cancel()

    async def _handle_request(self, transport: JsonLinesTransport, request: dict[str, Any]) -> None:
        params = request["params"] if isinstance(request.get("params"), dict) else {}
        response: dict[str, Any] = {"jsonrpc": "2.0", "id": request["id"]}
        match request["method"]:
            case "initialize":
                version = params.get("protocolVersion")
                response["result"] = {
                    "protocolVersion": version if version in _PROTOCOL_VERSIONS else _PROTOCOL_VERSIONS[-1],
                    "capabilities": {"tools": {}},
                    "serverInfo": {"name": MCP_SERVER_NAME, "version": "1"},
                }
            case "tools/list":
                response["result"] = {"tools": [_convert_schema(schema) for schema in self.schemas]}
            case "tools/call":
                call = McpToolCall(str(params.get("name")), params.get("arguments") or {})
                await self.submit_call(call)
                await call.completion.wait()
                response["result"] = call.result
            case "ping":
                response["result"] = {}
            case _:
                response["error"] = {"code": -32601, "message": "Method not found"}
        await transport.send(response)


def _convert_schema(schema: ToolSchema) -> dict[str, Any]:
    """Return `schema` as an MCP tool definition."""
    function = schema["function"]
    return {
        "name": function["name"],
        "description": function["description"],
        "inputSchema": function["parameters"],
    }


@asynccontextmanager
async def serve_mcp_tools(
    schemas: list[ToolSchema], submit_call: Callable[[McpToolCall], Awaitable[None]]
) -> AsyncIterator[tuple[dict[str, Any], int]]:
    """Serve the tools in `schemas` on a loopback port, and pass each call to `submit_call`.

    Yields the server's ACP configuration and its port. The configuration has a secret that clients must send.
    """
    server = _McpServer(schemas, submit_call, secrets.token_hex(16))
    with unwrap_exception_group():
        async with await anyio.create_tcp_listener(local_host="127.0.0.1") as listener:
            port = listener.extra(SocketAttribute.local_port)
            server_config = {
                "name": MCP_SERVER_NAME,
                "command": shutil.which("bash"),
                "args": ["-c", _RELAY_SCRIPT],
                "env": [
                    {"name": "RELAY_PORT", "value": str(port)},
                    {"name": "RELAY_HANDSHAKE", "value": f'{{"secret": "{server.secret}"}}'},
                ],
            }
            async with anyio.create_task_group() as task_group:
                task_group.start_soon(listener.serve, server.handle_connection)
                yield server_config, port
                task_group.cancel_scope.cancel()
