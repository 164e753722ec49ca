"""Reads a stream without a consumer: in batches from any replica, or one message at a time from the leader."""

import base64
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import anyio
import msgspec
import nats.errors
from nats.aio.msg import Msg

from shipfold.bus.jetstream import (
    REQUEST_TIMEOUT_SECONDS,
    JetStreamApiError,
    JetStreamClient,
    RetryableError,
    parse_headers,
)
from shipfold.events.errors import BusUnavailableError, StoreCorruptedError
from shipfold.events.limits import MIB

_MESSAGE_NOT_FOUND_CODE = 10037
_MAX_BATCH_MESSAGES = 4000
_MAX_BATCH_BYTES = 8 * MIB


@dataclass(frozen=True)
class StreamMessage:
    """A message as JetStream stores it."""

    sequence: int
    subject: str
    data: bytes
    headers: dict[str, str]
    timestamp: str  # The time of storage, in RFC 3339 format.


@dataclass(frozen=True)
class StreamReader:
    """Read access to the stream `stream_name`."""

    jetstream: JetStreamClient
    stream_name: str
    is_replicated: bool

    async def find_last_message(self, subject_filter: str) -> StreamMessage | None:
        """Return the leader's last message that matches `subject_filter`, or None."""
        return await self._read_from_leader({"last_by_subj": subject_filter})

    async def find_first_message(self, subject_filter: str, after_sequence: int = 0) -> StreamMessage | None:
        """Return the leader's first message after `after_sequence` that matches `subject_filter`, or None."""
        return await self._read_from_leader({"seq": after_sequence + 1, "next_by_subj": subject_filter})

    async def read_messages(self, subject_filter: str, after_sequence: int = 0) -> list[StreamMessage]:
        """Return the messages after `after_sequence` that match `subject_filter`, in order.

        The result includes every message stored before this call. Raise StoreCorruptedError if any is unreadable.
        """
        leader_sequence = 0
        if self.is_replicated:
            # A lagging replica may serve a batch, so get the last sequence number from the leader.
            last_message = await self.find_last_message(subject_filter)
            leader_sequence = last_message.sequence if last_message else 0
            if leader_sequence <= after_sequence:
                return []
        messages: list[StreamMessage] = []
        has_more = True
        while has_more:
            read_batch = partial(self._read_batch, subject_filter, after_sequence)
            batch, has_more = await self.jetstream.call_with_retry(read_batch)
            if batch:
                messages += batch
                after_sequence = batch[-1].sequence
            elif messages and not self.is_replicated:
                # The server counts a corrupt message as pending, and then skips it.
                raise self._build_corruption_error(subject_filter)
        while after_sequence < leader_sequence:
            next_message = await self.find_first_message(subject_filter, after_sequence)
            if not next_message:
                raise self._build_corruption_error(subject_filter)
            messages.append(next_message)
            after_sequence = next_message.sequence
        return messages

    async def list_subjects(self, subject_filter: str) -> list[str]:
        """Return the subjects that match `subject_filter` and have at least one message."""
        subjects: list[str] = []
        while True:
            request = {"subjects_filter": subject_filter, "offset": len(subjects)}
            stream_info = await self.jetstream.call_api(f"STREAM.INFO.{self.stream_name}", request)
            subjects += stream_info["state"].get("subjects") or {}
            if len(subjects) >= stream_info.get("total", 0):
                return subjects

    def _build_corruption_error(self, subject_filter: str) -> StoreCorruptedError:
        return StoreCorruptedError(
            f"the store is corrupted: stream {self.stream_name} has unreadable messages on {subject_filter}. "
            "Restore it from a backup"
        )

    async def _read_from_leader(self, request: dict[str, Any]) -> StreamMessage | None:
        """Return the message that the STREAM.MSG.GET `request` selects, or None if there is no such message."""
        try:
            response = await self.jetstream.call_api(f"STREAM.MSG.GET.{self.stream_name}", request)
        except JetStreamApiError as error:
            if error.code != _MESSAGE_NOT_FOUND_CODE:
                raise BusUnavailableError(
                    f"the NATS server rejected a read from stream {self.stream_name}: {error}"
                ) from error
            return None
        message = response["message"]
        headers = parse_headers(base64.b64decode(message.get("hdrs", "")))
        data = base64.b64decode(message.get("data", ""))
        return StreamMessage(message["seq"], message["subject"], data, headers, message["time"])

    async def _read_batch(self, subject_filter: str, after_sequence: int) -> tuple[list[StreamMessage], bool]:
        """Return one batch of messages, and whether more are pending.

        Raise TimeoutError if no reply arrives for REQUEST_TIMEOUT_SECONDS, and RetryableError if the batch is
        incomplete.
        """
        client = self.jetstream.client
        replies: list[Msg] = []
        batch_ended = anyio.Event()

        async def collect_reply(reply: Msg) -> None:
            replies.append(reply)
            if "Nats-Sequence" not in (reply.headers or {}):
                batch_ended.set()

        inbox = client.new_inbox()
        subscription = await client.subscribe(inbox, cb=collect_reply)
        try:
            request = {
                "seq": after_sequence + 1,
                "next_by_subj": subject_filter,
                "batch": _MAX_BATCH_MESSAGES,
                "max_bytes": _MAX_BATCH_BYTES,
            }
            await client.publish(f"$JS.API.DIRECT.GET.{self.stream_name}", msgspec.json.encode(request), inbox)
            previous_count = -1
            while not batch_ended.is_set():
                if len(replies) == previous_count:
                    raise TimeoutError
                previous_count = len(replies)
                with anyio.move_on_after(REQUEST_TIMEOUT_SECONDS):
                    await batch_ended.wait()
        finally:
            with anyio.CancelScope(shield=True), suppress(nats.errors.Error):
                await subscription.unsubscribe()
        batch = _parse_batch(replies)
        return batch, bool(batch) and batch[-1].headers["Nats-Num-Pending"] != "0"


def _parse_batch(replies: list[Msg]) -> list[StreamMessage]:
    """Convert the `replies` to a direct get, the last of which is the end-of-batch marker, to messages.

    Raise RetryableError if the marker has an error status, or if a reply was dropped between servers.
    """
    end_headers = replies[-1].headers or {}
    if end_headers.get("Status") not in ("204", "404"):
        raise RetryableError(f"batch read ended with status {end_headers.get('Status')}")
    batch: list[StreamMessage] = []
    last_sequence = "0"
    for reply in replies[:-1]:
        headers = reply.headers or {}
        if headers["Nats-Last-Sequence"] != last_sequence:
            raise RetryableError(f"batch read has a gap after sequence {last_sequence}")
        last_sequence = headers["Nats-Sequence"]
        subject = headers["Nats-Subject"]
        batch.append(StreamMessage(int(last_sequence), subject, reply.data, headers, headers["Nats-Time-Stamp"]))
    if end_headers.get("Nats-Last-Sequence", last_sequence) != last_sequence:
        raise RetryableError(f"batch read was truncated after sequence {last_sequence}")
    return batch
