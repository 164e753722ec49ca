"""The event log: read messages, append under a version check, and subscribe to changes."""

import hashlib
import math
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

import anyio
import msgspec
import nats.errors
from nats.aio.msg import Msg

from shipfold.bus.blobs import BlobStore
from shipfold.bus.jetstream import LOG_STREAM_NAME, WRONG_LAST_SEQUENCE_CODE, JetStreamApiError, JetStreamClient
from shipfold.bus.stream_reader import StreamReader
from shipfold.events.errors import AppendConflictError, BusUnavailableError
from shipfold.events.limits import MAX_INLINE_EVENT_BYTES

NOTIFICATION_SUBJECT_PREFIX = "shipfold-stored"  # The stream republishes the headers of each stored message here.
BLOB_HEADER = "Shipfold-Blob"
EVENT_BLOB_PREFIX = "event-"  # Blobs with this prefix are part of the log, so `gc` never deletes them.
VERSION_HEADER = "Shipfold-After"  # A cluster strips JetStream's expected-sequence headers before storing.
_MIN_POLL_INTERVAL_SECONDS = 1  # Subscribers also poll, because notifications are lost during a reconnection.
_MAX_POLLS_PER_SECOND = 25  # Per process. Otherwise polling would grow with the number of runs times their length.
_MAX_BLOB_NAME_LENGTH = 100


@dataclass(frozen=True)
class LogEntry:
    """A message in the log."""

    sequence: int
    subject: str
    data: bytes
    is_version_checked: bool = True  # True for every event of a history; false for a plain publish.
    headers: Mapping[str, str] = field(default_factory=dict)


class ChangeNotifier:
    """Signals that a history may have new events. Notifications that arrive between waits are coalesced."""

    def __init__(self, get_poll_interval: Callable[[], float] = lambda: _MIN_POLL_INTERVAL_SECONDS) -> None:
        self._get_poll_interval = get_poll_interval
        self._notified = anyio.Event()
        self._highest_sequence = 0

    def notify_change(self, sequence: int) -> None:
        """Wake the waiter, reporting that the message at `sequence` has been stored."""
        self._highest_sequence = max(self._highest_sequence, sequence)
        self._notified.set()

    async def wait_for_change(self) -> float:
        """Return the highest notified sequence number, or infinity if the poll interval elapses first."""
        with anyio.move_on_after(self._get_poll_interval()) as timeout_scope:
            await self._notified.wait()
        self._notified = anyio.Event()
        return math.inf if timeout_scope.cancelled_caught else self._highest_sequence


class EventLog:
    """The append-only stream of all events. `record_sequence` receives the sequence number of each write."""

    def __init__(
        self,
        jetstream: JetStreamClient,
        blobs: BlobStore,
        *,
        is_replicated: bool,
        record_sequence: Callable[[int], None],
    ) -> None:
        self._jetstream = jetstream
        self._blobs = blobs
        self._record_sequence = record_sequence
        self._reader = StreamReader(jetstream, LOG_STREAM_NAME, is_replicated)
        self._subscription_count = 0

    async def append_message(self, subject: str, data: bytes, subject_filter: str, expected_version: int) -> int:
        """Store `data` on `subject` and return its sequence number.

        Raise AppendConflictError unless `expected_version` is the last sequence number on `subject_filter`. That
        also happens when this write is retried because its acknowledgement was lost.
        """
        headers = {
            "Nats-Expected-Last-Subject-Sequence": str(expected_version),
            "Nats-Expected-Last-Subject-Sequence-Subject": subject_filter,
            VERSION_HEADER: str(expected_version),
        }
        return await self.publish_message(subject, data, headers)

    async def publish_message(self, subject: str, data: bytes, headers: dict[str, str]) -> int:
        """Store `data` on `subject`, as a reference to a blob if it is large, and return its sequence number.

        Raise AppendConflictError if a version check in `headers` fails, and BusUnavailableError on any other
        rejection.
        """
        jetstream = self._jetstream
        if len(data) > min(MAX_INLINE_EVENT_BYTES, jetstream.client.max_payload // 2):
            blob_name = await self._blobs.store_blob(data, EVENT_BLOB_PREFIX + hashlib.sha256(data).hexdigest())
            headers = headers | {BLOB_HEADER: blob_name}
            data = msgspec.json.encode({"blob": blob_name})
        try:
            response = await jetstream.call_with_retry(
                lambda: jetstream.send_request(subject, data, headers or None)
            )
        except JetStreamApiError as error:
            if error.code == WRONG_LAST_SEQUENCE_CODE:
                raise AppendConflictError(subject) from error
            raise BusUnavailableError(
                f"the NATS server rejected a write to {subject} ({error}): check its disk space and limits"
            ) from error
        sequence: int = response["seq"]
        self._record_sequence(sequence)
        return sequence

    async def broadcast_message(self, subject: str, data: bytes) -> None:
        """Publish `data` to the current subscribers of `subject`, without storing it."""
        await self._jetstream.client.publish(subject, data)

    async def read_messages(self, subject_filter: str, after_sequence: int = 0) -> list[LogEntry]:
        """Return the entries after `after_sequence` that match `subject_filter`, in order.

        Blob references are resolved only in version-checked messages; `resolve_payload` resolves the others.
        """
        entries = []
        for message in await self._reader.read_messages(subject_filter, after_sequence):
            is_version_checked = VERSION_HEADER in message.headers
            blob_name = message.headers.get(BLOB_HEADER, "")
            data = await self._blobs.read_blob(blob_name) if blob_name and is_version_checked else message.data
            entries.append(LogEntry(message.sequence, message.subject, data, is_version_checked, message.headers))
        return entries

    async def find_last_message(self, subject_filter: str) -> LogEntry | None:
        """Return the last entry that matches `subject_filter`, with empty `data`, or None."""
        message = await self._reader.find_last_message(subject_filter)
        return LogEntry(message.sequence, message.subject, b"") if message else None

    async def resolve_payload(self, data: bytes, headers: Mapping[str, str]) -> bytes:
        """Return the content of the blob that `headers` refers to, or `data` if there is no such blob."""
        blob_name = headers.get(BLOB_HEADER, "")[:_MAX_BLOB_NAME_LENGTH]
        if blob_name and await self._blobs.has_blob(blob_name):
            return await self._blobs.read_blob(blob_name)
        return data

    async def list_subjects(self, subject_filter: str) -> list[str]:
        """Return the subjects that match `subject_filter` and have at least one message."""
        return await self._reader.list_subjects(subject_filter)

    @asynccontextmanager
    async def subscribe_to_changes(
        self, subject_filter: str, get_known_sequence: Callable[[], int] = lambda: 0
    ) -> AsyncIterator[ChangeNotifier]:
        """Yield a notifier for messages on `subject_filter` with a sequence above `get_known_sequence()`."""
        notifier = ChangeNotifier(self._compute_poll_interval)

        async def handle_notification(message: Msg) -> None:
            sequence = int((message.headers or {}).get("Nats-Sequence", 0))
            if sequence > get_known_sequence():
                notifier.notify_change(sequence)

        subject = f"{NOTIFICATION_SUBJECT_PREFIX}.{subject_filter}"
        subscription = await self._jetstream.client.subscribe(subject, cb=handle_notification)
        self._subscription_count += 1
        try:
            yield notifier
        finally:
            self._subscription_count -= 1
            with anyio.CancelScope(shield=True), suppress(nats.errors.Error):
                await subscription.unsubscribe()

    def _compute_poll_interval(self) -> float:
        return max(_MIN_POLL_INTERVAL_SECONDS, self._subscription_count / _MAX_POLLS_PER_SECOND)
