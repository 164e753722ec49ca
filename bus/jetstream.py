"""JetStream requests, retried across server restarts, leader elections and a full disk.

This is the only module that uses private attributes of nats-py.
"""

import logging
from collections.abc import Awaitable, Callable
from typing import Any

import anyio
import msgspec
import nats.errors
from nats.aio.client import Client

from shipfold.events.errors import BusUnavailableError

logger = logging.getLogger(__name__)

LOG_STREAM_NAME = "SHIPFOLD"
REQUEST_TIMEOUT_SECONDS = 4
UNRESPONSIVE_SECONDS = 10  # After requests have failed for this long, warn the user and try to recover the server.
WRONG_LAST_SEQUENCE_CODE = 10071

# The stream has no leader, the server is not ready, or another write to the same subjects is in flight.
_TRANSIENT_ERROR_CODES = {10004, 10008, 10009, 10118, 10158, 10164}
_STORAGE_FULL_CODES = {10023, 10047, 10077}
_INITIAL_BACKOFF_SECONDS = 0.005
_MAX_BACKOFF_SECONDS = 1.0


class JetStreamApiError(Exception):
    """JetStream responded with an error. `code` is its `err_code`."""

    def __init__(self, error: dict[str, Any]) -> None:
        super().__init__(error.get("description", ""))
        self.code: int = error.get("err_code", 0)


class RetryableError(Exception):
    """A request failed or returned an incomplete response, and a retry may succeed."""


class StorageFullError(RetryableError):
    """The server has run out of disk space or reached a storage limit."""


def parse_headers(raw: bytes) -> dict[str, str]:
    """Parse the NATS header block `raw`, ignoring lines without a colon."""
    lines = (line.partition(":") for line in raw.decode(errors="replace").split("\r\n"))
    return {name: value.strip() for name, colon, value in lines if colon}


class _NatsClient(Client):
    """The nats-py client with a faster header parser."""

    # The library's parser validates each name character by character, which doubles the time to read a history.
    _parse_header_lines = staticmethod(parse_headers)


class JetStreamClient:
    """A NATS client that retries JetStream requests for up to `timeout_seconds`."""

    def __init__(self, timeout_seconds: float) -> None:
        self.client: Client = _NatsClient()
        self.timeout_seconds = timeout_seconds
        # Called while the server is unresponsive. Returns the cause of the failure, or "" if it is unknown.
        self.recover_server: Callable[[], Awaitable[str]] = self._switch_server
        self._request_scopes: set[anyio.CancelScope] = set()
        self._reconnected = anyio.Event()
        self._last_recovery_time = 0.0
        self._diagnosis = ""
        self._last_warning = ""

    @property
    def is_clustered(self) -> bool:
        """Whether the connected server belongs to a cluster."""
        return bool(self.client._server_info.get("cluster"))

    @property
    def is_jetstream_enabled(self) -> bool:
        """Whether the connected server itself runs JetStream."""
        return bool(self.client._server_info.get("jetstream"))

    async def handle_disconnect(self) -> None:
        """Cancel the requests in flight, because no response arrives on a closed connection."""
        for scope in self._request_scopes:
            scope.cancel()

    async def handle_reconnect(self) -> None:
        """End the backoff of every request that is waiting to retry."""
        self._reconnected.set()
        self._reconnected = anyio.Event()

    async def send_request(
        self, subject: str, data: bytes = b"", headers: dict[str, str] | None = None
    ) -> dict[str, Any]:
        """Send one request to `subject` and return the decoded response.

        For an error response, raise StorageFullError, RetryableError or JetStreamApiError according to its code.
        """
        reply = await self.client.request(subject, data, timeout=REQUEST_TIMEOUT_SECONDS, headers=headers)
        response: dict[str, Any] = msgspec.json.decode(reply.data)
        if "error" not in response:
            return response
        error = JetStreamApiError(response["error"])
        if error.code in _STORAGE_FULL_CODES:
            raise StorageFullError(
                f"the NATS server's storage is full ({error}): free disk space or raise its storage limits"
            )
        if error.code in _TRANSIENT_ERROR_CODES:
            raise RetryableError(str(error))
        raise error

    async def call_api(self, endpoint: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
        """Send `body` to `$JS.API.<endpoint>` with retries, and return the decoded response."""
        data = msgspec.json.encode(body) if body else b""
        return await self.call_with_retry(lambda: self.send_request(f"$JS.API.{endpoint}", data))

    async def call_once[T](self, operation: Callable[[], Awaitable[T]]) -> T:
        """Return the result of `operation`. Raise RetryableError as soon as the client is disconnected."""
        if self.client.is_connected:
            with anyio.CancelScope() as scope:
                self._request_scopes.add(scope)
                try:
                    return await operation()
                finally:
                    self._request_scopes.remove(scope)
        raise RetryableError("not connected")

    async def call_with_retry[T](self, operation: Callable[[], Awaitable[T]]) -> T:
        """Return the result of `operation`, retrying transient failures with exponential backoff.

        Raise BusUnavailableError if the client is closed or `self.timeout_seconds` elapses.
        """
        start_time = anyio.current_time()
        backoff_seconds = _INITIAL_BACKOFF_SECONDS
        while True:
            try:
                return await self.call_once(operation)
            except (nats.errors.Error, TimeoutError, RetryableError) as error:
                await self._check_deadline(error, anyio.current_time() - start_time)
            with anyio.move_on_after(backoff_seconds):
                await self._reconnected.wait()
            backoff_seconds = min(backoff_seconds * 2, _MAX_BACKOFF_SECONDS)

    async def _check_deadline(self, error: Exception, elapsed_seconds: float) -> None:
        """Raise BusUnavailableError if the client is closed or `elapsed_seconds` exceeds the timeout.

        From UNRESPONSIVE_SECONDS on, also call `recover_server` periodically and log the cause once.
        """
        if self.client.is_closed:
            raise BusUnavailableError(
                f"the NATS server closed the connection ({self.client.last_error})"
            ) from error
        if elapsed_seconds < min(UNRESPONSIVE_SECONDS, self.timeout_seconds):
            return
        if anyio.current_time() > self._last_recovery_time + UNRESPONSIVE_SECONDS:
            self._last_recovery_time = anyio.current_time()
            self._diagnosis = await self.recover_server()
        reason = self._diagnosis or _describe_failure(error)
        if elapsed_seconds > self.timeout_seconds:
            self._last_warning = ""
            raise BusUnavailableError(
                f"{reason}. All recorded events are intact: run `shipfold resume` to continue"
            )
        if reason != self._last_warning:
            self._last_warning = reason
            logger.warning("%s; retrying for up to %g s", reason, self.timeout_seconds)

    async def _switch_server(self) -> str:
        """Reconnect to another server of the cluster, in case a network partition has isolated this server."""
        if len(self.client.servers) > 1:
            await self.client.force_reconnect()
        return ""


def _describe_failure(error: Exception) -> str:
    if isinstance(error, StorageFullError):
        return str(error)
    return f"the NATS server is not responding ({str(error) or 'timed out'})"
