"""Reads a run's trace from the log, and stores the position up to which it has been exported."""

import secrets

import msgspec

from shipfold.bus.history import create_list_history
from shipfold.bus.log import EventLog, LogEntry
from shipfold.events import subjects
from shipfold.events.errors import AppendConflictError
from shipfold.projections.traces.run_trace import RunTrace
from shipfold.projections.traces.spans import Signal
from shipfold.projections.traces.task_trace import TaskTrace

# The number of run events, and the sequence number of the last journal entry.
type ExportPosition = tuple[int, int]


class TraceReader:
    """Folds the run `run_id` and its journals incrementally, omitting the signals up to `exported_position`."""

    def __init__(
        self,
        log: EventLog,
        run_id: str,
        exported_position: ExportPosition = (0, 0),
        *,
        capture_content: bool = False,
    ) -> None:
        self.trace = RunTrace()
        self._log = log
        self._run_id = run_id
        self._exported_event_count, self._exported_journal_sequence = exported_position
        self._capture_content = capture_content
        self._history = create_list_history(log, subjects.get_run_address(run_id))
        self._task_traces: dict[str, TaskTrace] = {}
        self._journal_sequence = 0

    @property
    def position(self) -> ExportPosition:
        """The position up to which the log has been read."""
        return self._history.event_count, self._journal_sequence

    async def read_new_signals(self) -> list[Signal]:
        """Return the signals completed since the previous call: those of journals, then those of the run."""
        # Read the journals first, so that the run's history includes the request of every task in them.
        entries = await self._log.read_messages(subjects.get_journal_filter(self._run_id), self._journal_sequence)
        run_signals: list[Signal] = []
        for event in await self._history.apply_new_events():
            signals = self.trace.apply_event(event)
            if event.position > self._exported_event_count:
                run_signals += signals
        task_signals: list[Signal] = []
        for entry in entries:
            self._journal_sequence = entry.sequence
            signals = self._apply_journal_entry(entry)
            if entry.sequence > self._exported_journal_sequence:
                task_signals += signals
        return task_signals + run_signals

    def _apply_journal_entry(self, entry: LogEntry) -> list[Signal]:
        """Apply `entry` to its task's trace and return the completed signals. Ignore an invalid entry."""
        task_id = entry.subject.rpartition(".")[2]
        if not entry.is_version_checked or task_id not in self.trace.run.tasks:
            return []
        if task_id not in self._task_traces:
            self._task_traces[task_id] = TaskTrace(self.trace, task_id, capture_content=self._capture_content)
        try:
            event = subjects.get_journal_address(self._run_id, task_id).decode_event(entry.data)
            return self._task_traces[task_id].apply_event(event)
        except ValueError:  # The entry is not an event, and the task's history skips it too.
            return []


class ExportCursor:
    """The export position of the run `run_id`, stored in the log. Its last writer owns the run's export."""

    def __init__(self, log: EventLog, run_id: str) -> None:
        self.version = 0  # The sequence number of the last stored position, or 0 if there is none.
        self._log = log
        self._subject = subjects.get_export_cursor_subject(run_id)
        self._writer_id = secrets.token_hex(8)
        self._owner_id = ""

    async def read_position(self) -> ExportPosition:
        """Return the stored position, or (0, 0) if there is none, and update `version`."""
        last_entry = await self._log.find_last_message(self._subject)
        if not last_entry:
            return 0, 0
        entry = (await self._log.read_messages(self._subject, last_entry.sequence - 1))[-1]
        self._owner_id, position = msgspec.json.decode(entry.data, type=tuple[str, ExportPosition])
        self.version = entry.sequence
        return position

    async def is_owner(self) -> bool:
        """Return whether this object stored the latest position."""
        await self.read_position()
        return self._owner_id == self._writer_id

    async def store_position(self, position: ExportPosition) -> bool:
        """Store `position` unless another writer has stored one first. Return whether this object is the owner."""
        data = msgspec.json.encode((self._writer_id, position))
        try:
            self.version = await self._log.append_message(self._subject, data, self._subject, self.version)
        except AppendConflictError:
            return await self.is_owner()
        return True
