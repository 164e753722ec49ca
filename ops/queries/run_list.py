"""Lists runs. A finished run is summarized from its stop event, without reading its history."""

from contextlib import suppress
from typing import Literal, NamedTuple

from msgspec import Struct, field

from shipfold.bus.connection import Bus
from shipfold.bus.log import LogEntry
from shipfold.events import subjects
from shipfold.events.errors import InvalidInputError, StoreCorruptedError, UnsupportedFormatError
from shipfold.events.run import (
    STATE_BY_STOP_EVENT,
    LifecycleState,
    RunDelivered,
    RunEvent,
    RunStopped,
    RunUnverified,
)
from shipfold.events.value_objects import Spend
from shipfold.ops.queries import run_lookup
from shipfold.ops.queries.live_run import LiveRun
from shipfold.projections.reports.evidence import list_criterion_results

_STATE_CHANGE_TYPES = tuple(f"run.{change}" for change in (*STATE_BY_STOP_EVENT.values(), "resumed"))


class RunListEntry(Struct):
    """The summary of one run, as `shipfold list --json` prints it."""

    run_id: str = field(name="run")
    state: LifecycleState | Literal["unreadable"]
    title: str
    repo: str
    start_time: float = field(name="began")
    spend: Spend
    reason: str | None = None
    branch: str | None = None
    commit: str | None = None
    met_count: int = field(default=0, name="met")
    criterion_count: int = field(default=0, name="criteria")
    end_time: float | None = field(default=None, name="ended")
    reserved: Spend = Spend()


class _StateChange(NamedTuple):
    """A stop or resume event and its sequence number in the log."""

    sequence: int
    event: RunEvent | None  # None if the event is in an unsupported format.


class RunList:
    """The list of all runs. Each call of `list_entries` reads only the events since the previous call."""

    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._cursors = dict.fromkeys(_STATE_CHANGE_TYPES, 0)  # The last sequence read, by event type.
        self._last_changes: dict[str, _StateChange] = {}  # By run id.
        self._live_runs: dict[str, LiveRun] = {}
        self._stopped_entries: dict[tuple[str, str], RunListEntry] = {}  # By run id and stop event id.

    async def list_entries(self) -> list[RunListEntry]:
        """Return an entry for each run, newest first."""
        try:
            await self._read_state_changes()
        except StoreCorruptedError:  # One run's event blob is missing, so each run is read separately instead.
            self._last_changes.clear()
            self._cursors = dict.fromkeys(_STATE_CHANGE_TYPES, 0)
        entries = []
        for run_id in await run_lookup.list_candidate_run_ids(self._bus):
            try:
                entry = await self._load_entry(run_id)
            except run_lookup.RUN_READ_ERRORS as error:
                entry = self._build_unreadable_entry(run_id, error)
            if entry is not None:
                entries.append(entry)
        return sorted(entries, key=lambda entry: entry.start_time, reverse=True)

    async def _read_state_changes(self) -> None:
        """Read the new stop and resume events of all runs."""
        for event_type in _STATE_CHANGE_TYPES:
            subject_filter = subjects.get_event_type_filter(event_type)
            for log_entry in await self._bus.log.read_messages(subject_filter, self._cursors[event_type]):
                self._cursors[event_type] = log_entry.sequence
                if log_entry.is_version_checked:
                    self._record_state_change(log_entry)

    def _record_state_change(self, log_entry: LogEntry) -> None:
        """Store `log_entry` as its run's last state change, unless it is invalid or a later one is stored."""
        run_id = subjects.parse_run_id(log_entry.subject)
        last_change = self._last_changes.get(run_id)
        if last_change is None or last_change.sequence < log_entry.sequence:
            with suppress(ValueError, InvalidInputError):
                event = _decode_if_supported(run_id, log_entry.data)
                self._last_changes[run_id] = _StateChange(log_entry.sequence, event)

    async def _load_entry(self, run_id: str) -> RunListEntry | None:
        """Return the entry for `run_id`, or None if no such run exists."""
        last_change = self._last_changes.get(run_id)
        last_event = last_change.event if last_change else None
        if isinstance(last_event, RunDelivered | RunUnverified):
            self._live_runs.pop(run_id, None)
            return _build_stopped_entry(run_id, last_event, last_event.spend)
        if last_event and (run_id, last_event.id) in self._stopped_entries:
            return self._stopped_entries[run_id, last_event.id]
        if run_id not in self._live_runs and not await run_lookup.is_existing_run(self._bus, run_id):
            return None
        live_run = self._live_runs.setdefault(run_id, LiveRun(self._bus.log, run_id))
        await live_run.apply_new_events()
        run = live_run.run
        if run.stop_event:
            self._live_runs.pop(run_id, None)
            # The spend in the stop event may omit part of the spend of the tasks that it interrupted.
            entry = _build_stopped_entry(run_id, run.stop_event, run.spend)
            return self._stopped_entries.setdefault((run_id, run.stop_event.id), entry)
        return RunListEntry(
            run_id=run_id,
            state=run.state,
            title=run.start_event.spec.title,
            repo=run.start_event.repo,
            start_time=run.start_event.time,
            spend=run.spend,
            met_count=sum(result.status == "met" for result in list_criterion_results(run)),
            criterion_count=len(run.criteria),
            reserved=live_run.reserved_spend,
        )

    def _build_unreadable_entry(self, run_id: str, error: Exception) -> RunListEntry:
        """Return an entry with the state that was folded before `error` occurred."""
        run = self._live_runs[run_id].run if run_id in self._live_runs else None
        if run is None or not run.id:
            return RunListEntry(run_id, "unreadable", "", "", 0.0, Spend(), reason=str(error), end_time=0.0)
        return RunListEntry(
            run_id=run_id,
            state="unreadable",
            title=run.start_event.spec.title,
            repo=run.start_event.repo,
            start_time=run.start_event.time,
            spend=run.spend,
            reason=str(error),
            end_time=run.update_time,
        )


async def list_runs(bus: Bus) -> list[RunListEntry]:
    """Return an entry for each run, newest first."""
    return await RunList(bus).list_entries()


def _decode_if_supported(run_id: str, data: bytes) -> RunEvent | None:
    """Decode `data`. Return None for an event in a newer format, so that reading its run reports the error."""
    try:
        return subjects.get_run_address(run_id).decode_event(data)
    except UnsupportedFormatError:
        return None


def _build_stopped_entry(run_id: str, stop_event: RunStopped, spend: Spend) -> RunListEntry:
    return RunListEntry(
        run_id=run_id,
        state=STATE_BY_STOP_EVENT[type(stop_event)],
        title=stop_event.title,
        repo=stop_event.repo,
        start_time=stop_event.start_time,
        spend=spend,
        reason=stop_event.reason or None,
        branch=stop_event.branch or None,
        commit=stop_event.commit or None,
        met_count=stop_event.met_criterion_count,
        criterion_count=stop_event.criterion_count,
        end_time=stop_event.time,
    )
