"""Opens run logs and journals, and caches the folded runs that a process's tasks share."""

import logging
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio
from anyio.abc import TaskGroup
lazy from cachetools import LRUCache

from shipfold.bus.history import History
from shipfold.bus.log import EventLog
from shipfold.events import subjects
from shipfold.events.errors import UnsupportedFormatError
from shipfold.events.journal import JournalEvent
from shipfold.events.run import RunEvent
from shipfold.projections.state.fold import apply_run_event
from shipfold.projections.state.run import RunState
from shipfold.projections.state.transcript import Transcript, apply_journal_event

# The scheduler imports Jinja, which read-only commands do not need.
lazy from shipfold.projections.scheduler.decide import decide_next_event

logger = logging.getLogger(__name__)

type RunLog = History[RunEvent, RunState]
type Journal = History[JournalEvent, Transcript]

MAX_IDLE_RUNS = 64


def open_run_log(log: EventLog, run_id: str) -> RunLog:
    """Return the history of `run_id`, with no events applied yet."""
    return History(log, subjects.get_run_address(run_id), RunState(), apply_run_event)


def open_journal(log: EventLog, run_id: str, task_id: str) -> Journal:
    """Return the journal of `task_id`, with no events applied yet."""
    return History(log, subjects.get_journal_address(run_id, task_id), Transcript(), apply_journal_event)


async def append_pending_events(run_log: RunLog, cause_id: str = "") -> None:
    """Append events from `decide_next_event` to `run_log` until it returns None."""
    while event := await run_log.append_with_retry(decide_next_event, cause_id):
        cause_id = cause_id or event.id


class RunCache:
    """The folded runs of one process. An evicted run is folded again from the log, so eviction is always safe."""

    def __init__(self, log: EventLog, task_group: TaskGroup) -> None:
        self._log = log
        self._task_group = task_group
        self._active_runs: dict[str, RunLog] = {}
        self._idle_runs: LRUCache[str, RunLog] = LRUCache(MAX_IDLE_RUNS)
        self._reference_counts: Counter[str] = Counter()
        self._follower_scopes: dict[str, anyio.CancelScope] = {}

    @asynccontextmanager
    async def follow_run(self, run_id: str) -> AsyncIterator[RunLog]:
        """Yield the run's history. New events are applied in the background while any caller uses it."""
        if run_id not in self._active_runs:
            run_log = self._idle_runs.pop(run_id, None) or open_run_log(self._log, run_id)
            self._active_runs[run_id] = run_log
            self._follower_scopes[run_id] = anyio.CancelScope()
            self._task_group.start_soon(_apply_events_until_cancelled, run_log, self._follower_scopes[run_id])
        self._reference_counts[run_id] += 1
        try:
            yield self._active_runs[run_id]
        finally:
            self._reference_counts[run_id] -= 1
            if not self._reference_counts[run_id]:
                del self._reference_counts[run_id]
                self._follower_scopes.pop(run_id).cancel()
                self._idle_runs[run_id] = self._active_runs.pop(run_id)


async def _apply_events_until_cancelled(run_log: RunLog, cancel_scope: anyio.CancelScope) -> None:
    with cancel_scope:
        while True:
            try:
                await run_log.apply_events_continuously()
            except UnsupportedFormatError:
                raise
            except Exception as error:  # If the error persists, the run's tasks encounter it and report it.
                logger.debug("following %s: %r", run_log.subject_filter, error)
            await anyio.sleep(1)
