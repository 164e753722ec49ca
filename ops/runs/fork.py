"""Forks a run by copying its events and journals up to a given event."""

import secrets
from itertools import chain, takewhile

from msgspec.structs import replace

from shipfold.actors.runtime.run_cache import RunLog, open_run_log
from shipfold.bus.blobs import BlobStore
from shipfold.bus.connection import Bus
from shipfold.bus.history import create_list_history
from shipfold.bus.log import EventLog
from shipfold.events import codec, subjects
from shipfold.events.base import InvalidMessageSkipped
from shipfold.events.errors import InvalidInputError
from shipfold.events.journal import EffectIntended, JournalEvent, ModelCalled, TaskResultRecorded
from shipfold.events.run import RunEvent, RunForked, RunResumed, RunStarted, TaskRequested
from shipfold.ops import bootstrap, host_state
from shipfold.ops.queries.blob_references import find_referenced_blobs
from shipfold.projections.state.fold import fold_run_events
from shipfold.projections.state.run import RunState, TaskState

_MIN_EVENT_ID_PREFIX_LENGTH = 6


async def fork_run(bus: Bus, source_run_id: str, event_selector: str | None) -> RunLog:
    """Copy `source_run_id` up to the event that `event_selector` identifies, and return the new run.

    `event_selector` is a position or a prefix of an event id; None selects the last event. The new run is in an
    unserved pool, so it does not execute until it is resumed. Raises InvalidInputError if the selector is invalid,
    or if the run's commits have been garbage-collected.
    """
    all_events = await create_list_history(bus.log, subjects.get_run_address(source_run_id)).apply_new_events()
    valid_events: list[RunEvent] = [event for event in all_events if not isinstance(event, InvalidMessageSkipped)]
    events = _truncate_events(valid_events, event_selector)
    fork_event = events[-1]
    source_run = fold_run_events(events)
    if source_run.fold_error:
        raise InvalidInputError(source_run.fold_error)
    max_sequence = await _find_event_sequence(bus.log, source_run_id, fork_event)
    journals = {}
    for task in source_run.tasks.values():
        journals[task.id] = await _read_journal_prefix(bus.log, source_run_id, task, max_sequence)
    await _renew_shared_blobs(bus.blobs, source_run, [*events, *chain.from_iterable(journals.values())])

    fork_id = secrets.token_hex(4)
    pool = bootstrap.generate_private_pool_name()
    host_state.copy_settings_to_fork(fork_id, source_run_id)
    # Journals are copied first, because no process reads them until the run exists.
    for task_id, journal_events in journals.items():
        journal = create_list_history(bus.log, subjects.get_journal_address(fork_id, task_id))
        for journal_event in journal_events:
            await journal.copy_event(journal_event)
    fork_log = open_run_log(bus.log, fork_id)
    for event in events:
        if isinstance(event, RunStarted):
            event = replace(event, run_id=fork_id, id=secrets.token_hex(8), copied_event_count=len(events))
        if isinstance(event, RunStarted | RunResumed | TaskRequested):
            event = replace(event, pool=pool)
        await fork_log.copy_event(event)
    await fork_log.append_event(RunForked(source_run_id, fork_event.id), fork_event.id)
    return fork_log


def _truncate_events(events: list[RunEvent], event_selector: str | None) -> list[RunEvent]:
    """Return `events` up to and including the one that `event_selector` identifies."""
    if event_selector is None:
        return events
    matches = [event for event in events if event_selector == str(event.position)]
    if not matches and len(event_selector) >= _MIN_EVENT_ID_PREFIX_LENGTH:
        matches = [event for event in events if event.id.startswith(event_selector)]
    if len(matches) != 1:
        raise InvalidInputError(
            f"--at {event_selector} matches {'several' if matches else 'none'} of the run's {len(events)} events: "
            "pass an `n` or an `id` from `shipfold events`"
        )
    return events[: matches[0].position]


async def _find_event_sequence(log: EventLog, run_id: str, event: RunEvent) -> int:
    """Return the sequence number of `event` in the log."""
    id_field = f'"id":"{event.id}"'.encode()
    entries = await log.read_messages(subjects.get_run_address(run_id).get_subject(event))
    return next(entry.sequence for entry in entries if id_field in entry.data)


async def _read_journal_prefix(
    log: EventLog, run_id: str, task: TaskState, max_sequence: int
) -> list[JournalEvent]:
    """Return the journal events of `task` up to `max_sequence` that a fork inherits."""
    journal = create_list_history(log, subjects.get_journal_address(run_id, task.id))
    all_events = await journal.apply_new_events(max_sequence=max_sequence)
    events: list[JournalEvent] = [event for event in all_events if not isinstance(event, InvalidMessageSkipped)]
    if task.result is not None:
        return events
    if task.stage.kind == "deliver":  # The fork performs the side effects of its own delivery.
        events = list(takewhile(lambda event: not isinstance(event, EffectIntended | TaskResultRecorded), events))
    if events and isinstance(events[-1], ModelCalled):  # A call in flight is billed to the source run.
        events.pop()
    return events


async def _renew_shared_blobs(
    blobs: BlobStore, source_run: RunState, events: list[RunEvent | JournalEvent]
) -> None:
    """Renew the blobs that `events` refer to, so that a concurrent `gc` retains them.

    Raises InvalidInputError if a commit that `source_run` needs has already been deleted.
    """
    inventory = {blob.name: blob for blob in await blobs.list_blobs()}
    for blob_name in await find_referenced_blobs(blobs, inventory, map(codec.encode_event, events)):
        await blobs.renew_blob(blob_name)
    unmerged_heads = {branch.head for branch in source_run.work_branches.values() if not branch.merged_by}
    for commit in {source_run.start_event.base, *unmerged_heads}:
        if not (await blobs.has_blob(f"commit-{commit}") or await blobs.has_blob(f"root-{commit}")):
            raise InvalidInputError(
                f"cannot fork {source_run.id} at that event: `shipfold gc` has deleted its commit {commit[:10]}"
            )
