"""Resumes a run, in the foreground or in the background."""

from shipfold.actors.runtime.run_cache import RunLog, append_pending_events
from shipfold.bus.connection import Bus
from shipfold.events.errors import InvalidInputError
from shipfold.events.run import RunResumed
from shipfold.ops import bootstrap
from shipfold.ops.processes import background, foreground
from shipfold.ops.queries.run_status import find_unserved_roles
from shipfold.ops.runs import run_requirements
from shipfold.ops.runs.input_secrets import mask_gates
from shipfold.ops.runs.resume_event import build_resume_event
from shipfold.ops.settings.config import SettingsLayer
from shipfold.projections.state.run import RunState


async def resume_run(
    bus: Bus, run_log: RunLog, flags: SettingsLayer, extra_rounds: int, as_json: bool, *, detach: bool = False
) -> int:
    """Resume the run with `flags` applied and each round cap raised by `extra_rounds`. Return the exit status.

    The run stays in its pool if that is served, and otherwise moves to a new private pool. Raises
    InvalidInputError if the run is unreadable, a flag is invalid or a required host setting is missing.
    """
    run = run_log.state
    if run.fold_error:
        raise InvalidInputError(run.fold_error)
    flags = mask_gates(flags)
    is_served = not await find_unserved_roles(bus, run.pool)
    # The process of a private pool exits when its run stops, so a stopped run cannot reuse that pool.
    keeps_pool = is_served and (run.state == "running" or not bootstrap.is_private_pool(run.pool))
    pool = run.pool if keeps_pool else bootstrap.generate_private_pool_name()
    event = build_resume_event(run, pool, flags, extra_rounds)
    is_serving = not keeps_pool and not run.is_finished
    event = await run_requirements.record_at_resume(run, event, flags, is_serving=is_serving)

    def decide_event(current_run: RunState) -> RunResumed | None:
        has_no_effect = current_run.state == "running" and event == RunResumed(current_run.pool)
        return None if current_run.is_finished or has_no_effect else event

    async def append_resume_event() -> None:
        appended_event = await run_log.append_with_retry(decide_event)
        await append_pending_events(run_log, appended_event.id if appended_event else "")

    if detach:
        await append_resume_event()
        return await background.detach_run(bus, run_log, as_json)
    served_pool = None if keeps_pool else pool
    return await foreground.run_in_foreground(bus, run.id, served_pool, append_resume_event, as_json)
