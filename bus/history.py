"""The events of one aggregate, folded into a state and appended with optimistic concurrency control."""

import math
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import cast

import anyio
from msgspec.structs import replace

from shipfold.bus.log import EventLog, LogEntry
from shipfold.events import codec
from shipfold.events.base import Event, InvalidMessageSkipped
from shipfold.events.errors import AppendConflictError, StoreCorruptedError
from shipfold.events.subjects import HistoryAddress

# The delay after each read that follows a conflict. During a leader election the conflicting event can lag.
_CONFLICT_READ_DELAYS_SECONDS = (0.1, 1, 4, 0)


class History[E: Event, S]:
    """The events at `address`, applied to `state` in order by `apply_event`."""

    def __init__(
        self, log: EventLog, address: HistoryAddress[E], state: S, apply_event: Callable[[S, E], None]
    ) -> None:
        self.state = state
        self.version = 0  # The stream sequence number of the last applied message.
        self.event_count = 0
        self.subject_filter = address.subject_filter
        self._log = log
        self._address = address
        self._apply_to_state = apply_event
        self._lock = anyio.Lock(fast_acquire=True)
        self._changed: anyio.Event | None = None

    async def apply_new_events(self, max_sequence: float = math.inf) -> list[E]:
        """Read and apply the new events up to stream sequence number `max_sequence`, and return them."""
        async with self._lock:
            return await self._read_and_apply(max_sequence)

    async def append_event(self, event: E, cause_id: str = "") -> E:
        """Append `event` with a new id and timestamp, apply it, and return it as stored.

        If another writer appended first, apply its events and raise AppendConflictError.
        """
        async with self._lock:
            return await self._write_and_apply(_add_metadata(event, cause_id))

    async def append_with_retry(
        self,
        decide_event: Callable[[S], E | None],
        cause_id: str = "",
        check_precondition: Callable[[], Awaitable[None]] | None = None,
    ) -> E | None:
        """Append `decide_event(state)`, calling it again on the updated state after each conflict.

        Return the stored event, or None if `decide_event` returns None. `check_precondition` is awaited before
        each attempt, and aborts the append by raising.
        """
        async with self._lock:
            while (event := decide_event(self.state)) is not None:
                if check_precondition:
                    await check_precondition()
                try:
                    return await self._write_and_apply(_add_metadata(event, cause_id))
                except AppendConflictError:
                    continue
            return None

    async def copy_event(self, event: E) -> E:
        """Append `event` from another history, preserving its id, timestamp and cause."""
        async with self._lock:
            return await self._write_and_apply(event)

    async def follow_events(self) -> AsyncIterator[E]:
        """Apply and yield each event that this object has not yet applied, indefinitely."""
        async with self._log.subscribe_to_changes(self.subject_filter, lambda: self.version) as notifier:
            while True:
                for event in await self.apply_new_events():
                    yield event
                await notifier.wait_for_change()

    async def apply_events_continuously(self) -> None:
        """Apply new events as they are stored, until cancelled."""
        async with self._log.subscribe_to_changes(self.subject_filter, lambda: self.version) as notifier:
            notified_sequence = math.inf
            while True:
                async with self._lock:
                    # The notification of this object's own append precedes its acknowledgement, and needs no read.
                    if self.version < notified_sequence:
                        await self._read_and_apply()
                notified_sequence = await notifier.wait_for_change()

    async def wait_for_change(self) -> None:
        """Wait until an event is applied. Events of other writers need `apply_events_continuously` running."""
        self._changed = self._changed or anyio.Event()
        await self._changed.wait()

    async def wait_until(self, predicate: Callable[[S], object]) -> None:
        """Wait until `predicate(state)` is true, evaluating it after each change."""
        while not predicate(self.state):
            await self.wait_for_change()

    async def _write_and_apply(self, event: E) -> E:
        """Number, store and apply `event`. Raise AppendConflictError if another event was stored first."""
        event = replace(event, position=self.event_count + 1, format_version=codec.FORMAT_VERSION)
        data = codec.encode_event(event)
        try:
            sequence = await self._log.append_message(
                self._address.get_subject(event), data, self.subject_filter, self.version
            )
        except AppendConflictError:
            new_events = await self._read_after_conflict()
            valid_events = [
                new_event for new_event in new_events if not isinstance(new_event, InvalidMessageSkipped)
            ]
            if not valid_events:
                return await self._write_and_apply(event)
            if valid_events[0].id == event.id:  # The write succeeded, and only its acknowledgement was lost.
                return event
            raise
        self._apply_event(event, sequence)
        return event

    async def _read_after_conflict(self) -> list[E]:
        """Apply and return the events that caused a conflict. Raise StoreCorruptedError if there are none."""
        for delay_seconds in _CONFLICT_READ_DELAYS_SECONDS:
            if new_events := await self._read_and_apply():
                return new_events
            await anyio.sleep(delay_seconds)
        raise StoreCorruptedError(
            f"the store is corrupted: the last events of {self.subject_filter} are missing. "
            "Restore it from a backup"
        )

    async def _read_and_apply(self, max_sequence: float = math.inf) -> list[E]:
        new_events = []
        for entry in await self._log.read_messages(self.subject_filter, self.version):
            if entry.sequence > max_sequence:
                break
            event = self._decode_entry(entry)
            self._apply_event(event, entry.sequence)
            new_events.append(event)
        return new_events

    def _decode_entry(self, entry: LogEntry) -> E:
        """Return the event in `entry`, or a placeholder if it is malformed or bypassed the version check.

        Raise StoreCorruptedError if there is a gap in the event numbers.
        """
        try:
            event = self._address.decode_event(entry.data)
        except ValueError as error:
            return cast(E, InvalidMessageSkipped(entry.sequence, f"it is not an event: {error}"))
        if not entry.is_version_checked or event.position <= self.event_count:
            return cast(E, InvalidMessageSkipped(entry.sequence, "it was published without a version check"))
        if event.position > self.event_count + 1:
            raise StoreCorruptedError(
                f"the store is corrupted: events {self.event_count + 1} to {event.position - 1} "
                f"of {self.subject_filter} are missing. Restore it from a backup"
            )
        return event

    def _apply_event(self, event: E, sequence: int) -> None:
        self._apply_to_state(self.state, event)
        self.version = sequence
        self.event_count = max(self.event_count, event.position)
        if self._changed:
            self._changed.set()
            self._changed = None


def _add_metadata[E: Event](event: E, cause_id: str) -> E:
    """Return `event` with a random id, the current time and `cause_id`."""
    return replace(event, id=secrets.token_hex(8), time=time.time(), cause_id=cause_id)


def create_list_history[E: Event](log: EventLog, address: HistoryAddress[E]) -> History[E, list[E]]:
    """Return a History whose state is the list of its events."""
    return History(log, address, list[E](), list.append)
