"""Work queues: durable consumers shared by many processes, with a liveness probe for their listeners."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import anyio
import msgspec
import nats.errors
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription

from shipfold.bus.jetstream import LOG_STREAM_NAME, JetStreamApiError, JetStreamClient, RetryableError
from shipfold.bus.log import EventLog
from shipfold.events import limits
from shipfold.events.errors import BusUnavailableError, StoreCorruptedError

_PULL_TIMEOUT_SECONDS = 3
_PROBE_TIMEOUT_SECONDS = 2
_PROBE_SUBJECT_PREFIX = "shipfold-roll"
_NANOSECONDS_PER_SECOND = 1_000_000_000
_PULL_REQUEST = msgspec.json.encode({"batch": 1, "expires": _PULL_TIMEOUT_SECONDS * _NANOSECONDS_PER_SECOND})


@dataclass(frozen=True)
class QueueMessage:
    """A message that is redelivered, to this process or another, until it is acknowledged."""

    subject: str
    data: bytes
    headers: dict[str, str]
    sequence: int
    delivery_count: int
    is_private: bool  # Whether it came from a private queue, so that no other process can receive it.
    _send_reply: Callable[[bytes], Awaitable[None]]

    async def ack(self) -> None:
        """Acknowledge the message, which removes it from the queue."""
        await self._send_reply(b"+ACK")

    async def nak(self, delay_seconds: float = 0) -> None:
        """Request redelivery of the message after `delay_seconds`."""
        if delay_seconds:
            await self._send_reply(b'-NAK {"delay": %d}' % (delay_seconds * _NANOSECONDS_PER_SECOND))
        else:
            await self._send_reply(b"-NAK")

    async def send_heartbeats(self) -> None:
        """Extend the acknowledgement deadline periodically, until cancelled."""
        while True:
            await anyio.sleep(limits.HEARTBEAT_INTERVAL_SECONDS)
            await self._send_reply(b"+WPI")


class WorkQueue:
    """One process's pull subscription to a consumer. `QueueManager.open_queue` creates it."""

    def __init__(
        self, jetstream: JetStreamClient, log: EventLog, consumer_config: dict[str, Any], inbox: Subscription
    ) -> None:
        self._jetstream = jetstream
        self._log = log
        self._consumer_config = consumer_config
        self._inbox = inbox
        self._qualified_name = f"{LOG_STREAM_NAME}.{consumer_config['durable_name']}"

    async def create_consumer(self) -> None:
        """Create or update the consumer. Raise BusUnavailableError if the server rejects it."""
        request = {"stream_name": LOG_STREAM_NAME, "config": self._consumer_config}
        try:
            await self._jetstream.call_api(f"CONSUMER.CREATE.{self._qualified_name}", request)
        except JetStreamApiError as error:
            raise BusUnavailableError(
                f"the NATS server rejected consumer {self._qualified_name}: {error}"
            ) from error

    async def receive_message(self) -> QueueMessage:
        """Wait for the next message. Raise BusUnavailableError only if the connection is closed permanently.

        The outage timeout does not apply, because an idle actor has no task to release.
        """
        while True:
            with suppress(nats.errors.Error, RetryableError, BusUnavailableError):
                message = await self._jetstream.call_once(self._pull_message)
                if message.reply:
                    return await self._convert_message(message)
                if (message.headers or {}).get("Status") == "408":  # The pull expired; the consumer still exists.
                    continue
            try:
                await self.create_consumer()
            except BusUnavailableError:
                if self._jetstream.client.is_closed:
                    raise
                await anyio.sleep(1)

    async def requeue_buffered_messages(self) -> None:
        """Request redelivery of the messages that reached the inbox but were not returned by `receive_message`."""
        while self._inbox.pending_msgs:
            message = await self._inbox.next_msg()
            if message.reply:
                await message.nak()

    async def count_unacknowledged_messages(self) -> int:
        """Return the number of messages that are undelivered or awaiting acknowledgement."""
        consumer_info = await self._jetstream.call_api(f"CONSUMER.INFO.{self._qualified_name}")
        return int(consumer_info["num_pending"] + consumer_info["num_ack_pending"])

    async def _pull_message(self) -> Msg:
        """Return the next message or status reply, sending a pull request if the inbox is empty."""
        if not self._inbox.pending_msgs:
            subject = f"$JS.API.CONSUMER.MSG.NEXT.{self._qualified_name}"
            await self._jetstream.client.publish(subject, _PULL_REQUEST, self._inbox.subject)
        return await self._inbox.next_msg(_PULL_TIMEOUT_SECONDS + 1)

    async def _convert_message(self, message: Msg) -> QueueMessage:
        metadata = message.metadata
        headers = dict(message.headers or {})
        data = message.data
        with suppress(StoreCorruptedError):  # The handler reports the corruption when it reads the history.
            data = await self._log.resolve_payload(data, headers)
        return QueueMessage(
            message.subject,
            data,
            headers,
            sequence=metadata.sequence.stream,
            delivery_count=metadata.num_delivered,
            is_private="inactive_threshold" in self._consumer_config,
            _send_reply=partial(self._publish_reply, message.reply),
        )

    async def _publish_reply(self, reply_subject: str, payload: bytes) -> None:
        with suppress(nats.errors.Error):  # A lost reply causes a redelivery, which is safe.
            await self._jetstream.client.publish(reply_subject, payload)


class QueueManager:
    """Opens and probes work queues. `initial_sequence` is the log's last sequence number at connection time."""

    def __init__(self, jetstream: JetStreamClient, log: EventLog, initial_sequence: int) -> None:
        self._jetstream = jetstream
        self._log = log
        self._initial_sequence = initial_sequence

    @asynccontextmanager
    async def open_queue(
        self, name: str, *subject_filters: str, is_private: bool = False
    ) -> AsyncIterator[WorkQueue]:
        """Yield the queue `name` of messages on `subject_filters`, and respond to its liveness probes.

        A private queue receives only messages stored after this process connected. It is deleted on exit, or
        expires if the process is killed.
        """
        client = self._jetstream.client

        async def respond_to_probe(message: Msg) -> None:
            await message.respond(b"")

        inbox = await client.subscribe(client.new_inbox())
        probe_subscription = await client.subscribe(f"{_PROBE_SUBJECT_PREFIX}.{name}", cb=respond_to_probe)
        consumer_config = self._build_consumer_config(name, subject_filters, is_private)
        queue = WorkQueue(self._jetstream, self._log, consumer_config, inbox)
        try:
            await queue.create_consumer()
            yield queue
        finally:
            with anyio.move_on_after(1, shield=True), suppress(nats.errors.Error):
                await probe_subscription.unsubscribe()
                await queue.requeue_buffered_messages()
                await inbox.unsubscribe()
                await client.flush(1)  # Otherwise a message that is requeued next could be redelivered here.
                if is_private:
                    subject = f"$JS.API.CONSUMER.DELETE.{LOG_STREAM_NAME}.{name}"
                    await client.publish(subject, b"", client.new_inbox())

    async def find_queues_with_listeners(self, names: Iterable[str]) -> set[str]:
        """Return the queues among `names` that have a responsive listener.

        The probes run concurrently, because only a timeout detects a suspended process.
        """
        responsive_names = set()

        async def probe_queue(name: str) -> None:
            if await self.has_listener(name):
                responsive_names.add(name)

        async with anyio.create_task_group() as task_group:
            for name in names:
                task_group.start_soon(probe_queue, name)
        return responsive_names

    async def has_listener(self, name: str) -> bool:
        """Return whether a process that has the queue `name` open responds to a liveness probe."""
        try:
            await self._jetstream.client.request(f"{_PROBE_SUBJECT_PREFIX}.{name}", timeout=_PROBE_TIMEOUT_SECONDS)
        except nats.errors.Error:
            return False
        return True

    def _build_consumer_config(
        self, name: str, subject_filters: tuple[str, ...], is_private: bool
    ) -> dict[str, Any]:
        consumer_config: dict[str, Any] = {
            "durable_name": name,
            "filter_subjects": subject_filters,
            "ack_policy": "explicit",
            "ack_wait": limits.ACK_TIMEOUT_SECONDS * _NANOSECONDS_PER_SECOND,
            "max_deliver": -1,
            "max_ack_pending": -1,
        }
        if is_private:
            consumer_config |= {
                "inactive_threshold": limits.POOL_IDLE_TIMEOUT_SECONDS * _NANOSECONDS_PER_SECOND,
                "mem_storage": True,
                "deliver_policy": "by_start_sequence",
                "opt_start_seq": self._initial_sequence + 1,
            }
        return consumer_config
