"""An in-memory log and queues that inject the faults that a real network, server or process may have."""

import asyncio
import json
from collections import Counter, defaultdict
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial

import anyio

from shipfold.bus.log import ChangeNotifier, LogEntry
from shipfold.bus.queues import QueueMessage
from shipfold.events import limits, subjects
from shipfold.events.errors import AppendConflictError

NOTIFICATION_DELAY_SECONDS = 0.03


@dataclass
class PendingMessage:
    """A task request that has not been acknowledged."""

    entry: LogEntry
    next_delivery_time: float
    delivery_count: int = 0


class SimulatedServer:
    """Stores messages, and passes each to `observe_event(writer, subject_filter, data)`."""

    def __init__(self, rng, observe_event, check_versions=True):
        self.rng = rng
        self.fault_probability = rng.choice((0.003, 0.01, 0.03))  # Per fault and injection point.
        self.fault_counts = Counter()
        self.sequence = 0
        self.histories = defaultdict(list)  # Log entries, by subject filter.
        self.subscribers = defaultdict(list)  # (notifier, get_known_sequence) pairs, by subject filter.
        self.queues = defaultdict(dict)  # Pending messages, by queue name and sequence number.
        self.waiting_consumers = defaultdict(list)  # Wake-up events, by queue name.
        self._observe_event = observe_event
        self._check_versions = check_versions

    def should_inject_fault(self, fault_name, weight=1):
        """Return True with `weight` times the fault probability, and count the fault if so."""
        is_injected = self.rng.random() < self.fault_probability * weight
        self.fault_counts[fault_name] += is_injected
        return is_injected

    def sample_latency(self):
        return self.rng.uniform(1, 15) if self.should_inject_fault("late") else self.rng.uniform(0.001, 0.02)

    def store_message(self, writer, subject, data, subject_filter, expected_version):
        """Return the new message's sequence number, or None on a version conflict."""
        history = self.histories[subject_filter]
        current_version = history[-1].sequence if history else 0
        if self._check_versions and expected_version != current_version:
            self.fault_counts["conflict"] += 1
            return None
        self.sequence += 1
        entry = LogEntry(self.sequence, subject, data)
        history.append(entry)
        self._observe_event(writer, subject_filter, data)
        for subscriber in self.subscribers[subject_filter]:
            if not self.should_inject_fault("lost announcement"):
                notify = partial(_notify_subscriber, *subscriber, entry.sequence)
                asyncio.get_running_loop().call_later(NOTIFICATION_DELAY_SECONDS, notify)
        if ".task.requested." in subject:
            queue_name = subjects.get_queue_name(*subject.split(".")[-2:])
            self.queues[queue_name][entry.sequence] = PendingMessage(entry, next_delivery_time=0)
            self.wake_consumers(queue_name)
        return entry.sequence

    def wake_consumers(self, queue_name):
        """Wake the consumers that are waiting on `queue_name`, in random order."""
        wake_events = self.waiting_consumers[queue_name]
        for wake_event in self.rng.sample(wake_events, len(wake_events)):
            wake_event.set()

    def list_unacknowledged_subjects(self):
        return [message.entry.subject for queue in self.queues.values() for message in queue.values()]


def _notify_subscriber(notifier, get_known_sequence, sequence):
    if sequence > get_known_sequence():
        notifier.notify_change(sequence)


class SimulatedConnection:
    """The EventLog and QueueManager of one process. If `can_crash`, the process may be killed or suspended."""

    def __init__(self, server, name, can_crash=True):
        self.server = server
        self.name = name
        self.cancel_scope = anyio.CancelScope()
        self.is_killed = False
        self.suspended_until = 0.0
        self._can_crash = can_crash

    async def wait_until_runnable(self):
        """Block while the process is suspended, or forever if it has been killed."""
        while (remaining_seconds := self.suspended_until - anyio.current_time()) > 0:
            await anyio.sleep(remaining_seconds + 0.001)
        if self.is_killed:
            await anyio.sleep_forever()

    async def inject_process_fault(self, location):
        """Randomly kill, suspend or terminate the process. `location` labels a kill in the fault counts."""
        if self._can_crash and not self.is_killed:
            if self.server.should_inject_fault(f"crash {location}", 0.5):
                self.is_killed = True
                self.cancel_scope.cancel()
            elif self.server.should_inject_fault("freeze", 0.5):
                self.suspended_until = anyio.current_time() + self.server.rng.uniform(5, 25)
            elif self.server.should_inject_fault("SIGTERM", 0.1):
                self.cancel_scope.cancel()
        await self.wait_until_runnable()

    async def append_message(self, subject, data, subject_filter, expected_version):
        await self.inject_process_fault("before an append")
        sequence = None
        responded = anyio.Event()

        def deliver_write():
            nonlocal sequence
            sequence = self.server.store_message(self.name, subject, data, subject_filter, expected_version)
            responded.set()

        # A timer delivers the write even if the sender is killed in the meantime.
        asyncio.get_running_loop().call_later(self.server.sample_latency(), deliver_write)
        await responded.wait()
        await self.inject_process_fault("after an append")
        if self.server.should_inject_fault("lost answer", 2):  # The client times out and retries the write.
            await anyio.sleep(self.server.rng.uniform(0.1, 12))
            await self.wait_until_runnable()
            deliver_write()
        if sequence is None:
            raise AppendConflictError(subject)
        return sequence

    async def read_messages(self, subject_filter, after_sequence=0):
        await self.wait_until_runnable()
        entries = [entry for entry in self.server.histories[subject_filter] if entry.sequence > after_sequence]
        await anyio.sleep(self.server.sample_latency())
        await self.wait_until_runnable()
        return entries

    @asynccontextmanager
    async def subscribe_to_changes(self, subject_filter, get_known_sequence=lambda: 0):
        notifier = ChangeNotifier()
        subscriber = (notifier, get_known_sequence)
        self.server.subscribers[subject_filter].append(subscriber)
        try:
            yield notifier
        finally:
            self.server.subscribers[subject_filter].remove(subscriber)

    @asynccontextmanager
    async def open_queue(self, name, *subject_filters, is_private=False):
        yield _SimulatedQueue(self, name)


class _SimulatedQueue:
    """A WorkQueue that delivers messages out of order, and sometimes before their acknowledgement deadline."""

    def __init__(self, connection, name):
        self._connection = connection
        self._name = name
        self._server = connection.server
        self._messages = connection.server.queues[name]

    async def receive_message(self):
        server = self._server
        while True:
            await self._connection.wait_until_runnable()
            now = anyio.current_time()
            ready_messages = [message for message in self._messages.values() if message.next_delivery_time <= now]
            if ready_messages:
                return await self._deliver_message(server.rng.choice(ready_messages))
            wake_event = anyio.Event()
            server.waiting_consumers[self._name].append(wake_event)
            try:
                delays = [
                    message.next_delivery_time - now + server.rng.uniform(0.001, 0.01)
                    for message in self._messages.values()
                ]
                with anyio.move_on_after(min(delays, default=None)):
                    await wake_event.wait()
            finally:
                server.waiting_consumers[self._name].remove(wake_event)

    async def _deliver_message(self, message):
        """Schedule the redelivery of the pending `message`, and return it as a QueueMessage after some latency."""
        server = self._server
        message.delivery_count += 1
        is_duplicated = server.should_inject_fault("duplicate", 5)
        redelivery_delay = server.rng.uniform(0, 2) if is_duplicated else limits.ACK_TIMEOUT_SECONDS
        message.next_delivery_time = anyio.current_time() + redelivery_delay
        server.wake_consumers(self._name)
        await anyio.sleep(server.sample_latency())
        entry = message.entry
        send_reply = partial(self._handle_reply, entry.sequence)
        return QueueMessage(
            entry.subject, entry.data, {}, entry.sequence, message.delivery_count, False, send_reply
        )

    async def _handle_reply(self, sequence, payload):
        """Apply the ack, heartbeat or nak in `payload` to the message `sequence`, unless the reply is lost."""
        now = anyio.current_time()
        if self._connection.is_killed or self._connection.suspended_until > now or sequence not in self._messages:
            return
        if self._server.should_inject_fault("lost ack", 5):
            return
        if payload == b"+ACK":  # The server accepts it from any process, including a replaced worker.
            del self._messages[sequence]
        elif payload == b"+WPI":
            self._messages[sequence].next_delivery_time = now + limits.ACK_TIMEOUT_SECONDS
        else:
            delay_nanoseconds = json.loads(payload.removeprefix(b"-NAK") or b"{}").get("delay", 0)
            self._messages[sequence].next_delivery_time = now + delay_nanoseconds / 1e9
            self._server.wake_consumers(self._name)
