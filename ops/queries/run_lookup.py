"""Resolves run ids and loads runs from the log."""

from contextlib import suppress

import anyio

from shipfold.actors.runtime.rejections import find_rejection
from shipfold.actors.runtime.run_cache import RunLog, open_run_log
from shipfold.bus.connection import Bus
from shipfold.bus.log import LogEntry
from shipfold.events import subjects
from shipfold.events.errors import InvalidInputError, StoreCorruptedError, UnsupportedFormatError
from shipfold.events.run import RunForked, RunStarted
from shipfold.ops.queries.live_run import LiveRun
from shipfold.ops.queries.pending_requests import RequestPendingError, iterate_pending_requests
from shipfold.projections.state.run import RunState

# These errors concern the history of one run, and must not affect another run.
RUN_READ_ERRORS = (StoreCorruptedError, UnsupportedFormatError)
RUN_START_TIMEOUT_SECONDS = 20  # How long a command waits for a planner to start the requested run.
_RUN_STARTED_FILTER = subjects.get_event_type_filter("run.started")
_MAX_LISTED_MATCHES = 8


async def list_candidate_run_ids(bus: Bus) -> list[str]:
    """Return the id in each `run.started` subject. Any client can publish there, so check `is_existing_run`."""
    return [subjects.parse_run_id(subject) for subject in await bus.log.list_subjects(_RUN_STARTED_FILTER)]


async def is_existing_run(bus: Bus, run_id: str) -> bool:
    """Return whether `run_id` has a valid start event.

    A fork exists only once all of its events are copied, so that an incomplete copy is never executed.
    """
    try:
        start_events = await _read_valid_events(bus, run_id, RunStarted, "run.started")
        if not start_events:
            return False
        copied_count = start_events[0].copied_event_count
        if not copied_count:
            return True
        fork_events = await _read_valid_events(bus, run_id, RunForked, "run.forked")
        return any(event.position > copied_count for event in fork_events)
    except RUN_READ_ERRORS:
        return True  # Loading the run reports the error.


async def resolve_run_id(bus: Bus, id_prefix: str | None) -> str:
    """Return the id of the run that starts with `id_prefix`, or of the latest run if `id_prefix` is None.

    If the match is a pending request and a planner is listening, wait up to RUN_START_TIMEOUT_SECONDS for the run.
    Raises RequestPendingError if it does not start, and InvalidInputError unless exactly one run matches.
    """
    deadline = anyio.current_time() + RUN_START_TIMEOUT_SECONDS
    async with bus.log.subscribe_to_changes(_RUN_STARTED_FILTER) as notifier:
        while True:
            try:
                if id_prefix is None:
                    return await _resolve_latest_run_id(bus)
                return await _resolve_id_prefix(bus, subjects.validate_token(id_prefix))
            except RequestPendingError as error:
                has_timed_out = anyio.current_time() > deadline
                if has_timed_out or not await bus.queues.has_listener(subjects.REQUEST_QUEUE_NAME):
                    raise
                id_prefix = error.run_id
                await notifier.wait_for_change()


async def load_run(bus: Bus, id_prefix: str | None) -> RunLog:
    """Return the folded history of the run that `resolve_run_id` selects."""
    run_log = open_run_log(bus.log, await resolve_run_id(bus, id_prefix))
    await run_log.apply_new_events()
    return run_log


async def load_live_run(bus: Bus, id_prefix: str | None) -> LiveRun:
    """Return the run that `resolve_run_id` selects, together with the journals of its open tasks."""
    live_run = LiveRun(bus.log, await resolve_run_id(bus, id_prefix))
    await live_run.apply_new_events()
    return live_run


async def load_all_runs(bus: Bus) -> tuple[list[RunState], dict[str, str]]:
    """Return every readable run, and an error message for each other run by its id."""
    runs = []
    errors = {}
    for run_id in await _list_matching_run_ids(bus, ""):
        run_log = open_run_log(bus.log, run_id)
        try:
            await run_log.apply_new_events()
        except RUN_READ_ERRORS as error:
            errors[run_id] = str(error)
            continue
        if run_log.state.fold_error:
            errors[run_id] = run_log.state.fold_error
        elif run_log.state.id:
            runs.append(run_log.state)
    return runs, errors


async def _read_valid_events[E: (RunStarted, RunForked)](
    bus: Bus, run_id: str, event_class: type[E], event_type: str
) -> list[E]:
    """Return the events of `run_id` with `event_type` that are version-checked and decode to `event_class`."""
    events = []
    with suppress(InvalidInputError):  # `run_id` is not a valid id.
        address = subjects.get_run_address(run_id)
        subject = subjects.get_event_type_filter(event_type).replace("*", run_id)
        for entry in await bus.log.read_messages(subject):
            with suppress(ValueError):
                if entry.is_version_checked and isinstance(event := address.decode_event(entry.data), event_class):
                    events.append(event)
    return events


async def _list_matching_run_ids(bus: Bus, id_prefix: str) -> list[str]:
    candidate_ids = [run_id for run_id in await list_candidate_run_ids(bus) if run_id.startswith(id_prefix)]
    return [run_id for run_id in candidate_ids if await is_existing_run(bus, run_id)]


async def _find_latest_start(bus: Bus) -> LogEntry | None:
    """Return the last `run.started` entry that belongs to an existing run, or None."""
    last_entry = await bus.log.find_last_message(_RUN_STARTED_FILTER)
    if last_entry is None or await is_existing_run(bus, subjects.parse_run_id(last_entry.subject)):
        return last_entry
    for entry in reversed(await bus.log.read_messages(_RUN_STARTED_FILTER)):
        if await is_existing_run(bus, subjects.parse_run_id(entry.subject)):
            return entry
    return None


async def _resolve_latest_run_id(bus: Bus) -> str:
    """Return the id of the latest run. Raises RequestPendingError if a pending request is newer."""
    latest_start = await _find_latest_start(bus)
    async for request in iterate_pending_requests(bus, "", latest_start.sequence if latest_start else 0):
        if not await is_existing_run(bus, request.run_id):
            raise request
    if latest_start is None:
        raise InvalidInputError("there is no run yet: try `shipfold demo`")
    return subjects.parse_run_id(latest_start.subject)


async def _resolve_id_prefix(bus: Bus, id_prefix: str) -> str:
    """Return the only run id that starts with `id_prefix`. An exact match takes precedence over longer ids."""
    if await is_existing_run(bus, id_prefix):
        return id_prefix
    requests = {request.run_id: request async for request in iterate_pending_requests(bus, id_prefix)}
    run_ids = await _list_matching_run_ids(bus, id_prefix)
    matches = [id_prefix] if id_prefix in requests else list(dict.fromkeys([*run_ids, *requests]))
    if len(matches) > 1:
        raise InvalidInputError(
            f"the run id prefix {id_prefix} is ambiguous: it matches {', '.join(matches[:_MAX_LISTED_MATCHES])}"
        )
    if not matches:
        if rejection := await find_rejection(bus.log, id_prefix):
            raise InvalidInputError(f"the request {id_prefix} was rejected: {rejection.reason}")
        raise InvalidInputError(f"there is no run {id_prefix}: see `shipfold list`")
    if matches[0] not in run_ids:
        raise requests[matches[0]]
    return matches[0]
