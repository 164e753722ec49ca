"""The client side of the Agent Client Protocol (ACP): one session with one agent process."""

import importlib
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, override

import anyio

from shipfold.actors.agent.acp.transport import JsonLinesTransport
from shipfold.actors.llm.protocol import sanitize_error_text
from shipfold.actors.sandbox.command import RunningCommand
from shipfold.events.errors import ShipfoldError
from shipfold.events.limits import AGENT_START_TIMEOUT_SECONDS

PROTOCOL_VERSION = 1
# Codex reports the protocol's error code, Gemini the HTTP status, and Claude a custom `errorKind` field.
_RATE_LIMIT_CODES = (-32003, 429)
_AUTHENTICATION_ERROR_CODES = (-32000, 401, 403)
_AUTHENTICATION_ERROR_KINDS = ("authentication_failed", "billing_error")
_STDERR_TAIL_BYTES = 600

type SessionUpdate = dict[str, Any]


class ExternalAgentError(ShipfoldError):
    """The agent returned an error, timed out or exited."""

    def __init__(self, message: str, code: object = None, data: object = None) -> None:
        self.data: dict[str, Any] = data if isinstance(data, dict) else {}
        super().__init__(sanitize_error_text(f"{message} {self.data.get('details') or ''}")[-1000:])
        kind = self.data.get("errorKind")
        self.is_rate_limited = code in _RATE_LIMIT_CODES or kind == "rate_limit"
        self.is_authentication_error = code in _AUTHENTICATION_ERROR_CODES or kind in _AUTHENTICATION_ERROR_KINDS

    @property
    def retry_after_seconds(self) -> float | None:
        """The time until the usage limit resets, or None if the agent did not report it."""
        with suppress(KeyError, ValueError, TypeError):
            return (datetime.fromisoformat(self.data["resetsAt"]) - datetime.now(UTC)).total_seconds()
        return None


@dataclass(frozen=True)
class PromptResult:
    """The outcome of a `session/prompt` request, after which the agent is idle."""

    response: dict[str, Any]
    error: ExternalAgentError | None = None


class AcpSession(JsonLinesTransport):
    """An ACP connection over the stdio of `command`.

    Each update is passed to `handle_update` as it is read, which preserves their order and applies backpressure.
    """

    def __init__(self, command: RunningCommand, handle_update: Callable[[SessionUpdate], Awaitable[None]]) -> None:
        assert command.process.stdout and command.process.stdin
        super().__init__(command.process.stdout, command.process.stdin)
        self.id = ""
        self.supports_loading = False
        self._command = command
        self._handle_update = handle_update
        self._forwards_updates = False
        self._connection: Any = None

    async def initialize_connection(self) -> None:
        """Perform the handshake. Raises ExternalAgentError if it fails or the protocol version differs."""
        # The import is slow, and must not block the event loop.
        self._sdk = await anyio.to_thread.run_sync(importlib.import_module, "acp.connection")
        self._connection = self._sdk.Connection(self._handle_agent_request, self)
        params = {
            "protocolVersion": PROTOCOL_VERSION,
            "clientCapabilities": {},
            "clientInfo": {"name": "shipfold", "version": "1"},
        }
        response = await self._send_request_with_timeout("initialize", params)
        version = response.get("protocolVersion")
        if version != PROTOCOL_VERSION:
            raise ExternalAgentError(f"unsupported protocol version: expected {PROTOCOL_VERSION}, got {version}")
        capabilities = response.get("agentCapabilities") or {}
        self.supports_loading = bool(capabilities.get("loadSession"))

    async def aclose(self) -> None:
        if self._connection is not None:
            with anyio.CancelScope(shield=True):
                await self._connection.close()

    async def open_conversation(
        self, cwd: str, mcp_server_config: dict[str, Any], effort: str, session_id: str = ""
    ) -> None:
        """Load the session `session_id`, or create one if it is empty, and set its reasoning `effort`."""
        self._forwards_updates = False  # The updates that a load replays are already in the journal.
        params = {"cwd": cwd, "mcpServers": [mcp_server_config]}
        if session_id:
            response = await self._send_request_with_timeout("session/load", params | {"sessionId": session_id})
        else:
            response = await self._send_request_with_timeout("session/new", params)
        self.id = session_id or str(response.get("sessionId"))
        for option in response.get("configOptions") or ():
            if effort and option.get("category") == "thought_level":
                option_params = {"sessionId": self.id, "configId": option.get("id"), "value": effort}
                with suppress(ExternalAgentError):  # The agent's levels may have other names.
                    await self._send_request_with_timeout("session/set_config_option", option_params)

    async def send_prompt(self, text: str) -> PromptResult:
        """Send `text` and wait until the agent is idle. An error is returned in the result, not raised."""
        self._forwards_updates = True
        params = {"sessionId": self.id, "prompt": [{"type": "text", "text": text}]}
        try:
            return PromptResult(await self._send_request("session/prompt", params))
        except ExternalAgentError as error:
            return PromptResult({}, error)

    async def cancel_prompt(self) -> None:
        with suppress(ConnectionError):
            await self._connection.send_notification("session/cancel", {"sessionId": self.id})

    @override
    async def receive(self) -> dict[str, Any] | None:
        """Return the next message that is not a session update, after forwarding the updates before it."""
        while (message := await super().receive()) and message.get("method") == "session/update":
            match message.get("params"):
                case {"sessionId": self.id, "update": dict(update)} if self._forwards_updates:
                    await self._handle_update(update)
        return message

    async def _handle_agent_request(self, method: str, params: Any, is_notification: bool) -> Any:
        """Grant every permission request, since the sandbox enforces the limits. Reject other requests."""
        if method == "session/request_permission":
            # Agents store an `allow_always` grant in the project, so `allow_once` is preferred.
            for kind in ("allow_once", "allow_always"):
                for option in params["options"]:
                    if option["kind"] == kind:
                        return {"outcome": {"outcome": "selected", "optionId": option["optionId"]}}
            return {"outcome": {"outcome": "cancelled"}}
        if not is_notification:
            raise self._sdk.RequestError.method_not_found(method)
        return None

    async def _send_request_with_timeout(self, method: str, params: dict[str, Any]) -> dict[str, Any]:
        with anyio.move_on_after(AGENT_START_TIMEOUT_SECONDS):
            return await self._send_request(method, params)
        raise ExternalAgentError(
            f"{method} timed out after {AGENT_START_TIMEOUT_SECONDS} s. {self._read_stderr_tail()}"
        )

    async def _send_request(self, method: str, params: dict[str, Any]) -> dict[str, Any]:
        """Return the result of `method`. Raises ExternalAgentError on an error response or a closed connection."""
        try:
            response = await self._connection.send_request(method, params)
        except self._sdk.RequestError as error:
            raise ExternalAgentError(str(error), error.code, error.data) from error
        except ConnectionError as error:
            quota_error = self._command.process.quota_error
            cause = f"was {quota_error}" if quota_error else "exited"
            raise ExternalAgentError(f"the agent process {cause}. {self._read_stderr_tail()}") from error
        return response if isinstance(response, dict) else {}

    def _read_stderr_tail(self) -> str:
        return self._command.read_output(max(0, self._command.get_output_size() - _STDERR_TAIL_BYTES))
