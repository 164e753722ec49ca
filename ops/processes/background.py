"""Executes a run in a detached process, which outlives the terminal."""

from pathlib import Path

import anyio

from shipfold.actors.runtime.run_cache import RunLog, open_run_log
from shipfold.bus.connection import Bus
from shipfold.events.errors import ShipfoldError
from shipfold.events.project import ProjectRequested
from shipfold.ops import bootstrap
from shipfold.ops.exit_status import EXIT_STATUS_BY_STATE, EXIT_SUCCESS
from shipfold.ops.processes import supervisor
from shipfold.ops.queries.run_status import find_unserved_roles, load_run_status
from shipfold.ops.terminal import print_json, print_progress, print_result
from shipfold.ops.views import progress
lazy from shipfold.ops.runs.create import create_run

START_TIMEOUT_SECONDS = 60


async def start_in_background(bus: Bus, run_id: str, request: ProjectRequested, as_json: bool) -> int:
    """Create the run `run_id` from `request`, and detach it. Return the exit status.

    The run is created in this process, so that invalid input and the settings are printed before any spend.
    """
    await create_run(bus, run_id, request)
    run_log = open_run_log(bus.log, run_id)
    await run_log.apply_new_events()
    for line in progress.format_run_header(run_log.state):
        print_progress(line)
    return await detach_run(bus, run_log, as_json)


async def detach_run(bus: Bus, run_log: RunLog, as_json: bool) -> int:
    """Spawn a process for the run unless one serves it, and print its id or status. Return the exit status."""
    await run_log.apply_new_events()
    run = run_log.state
    if run.state == "running" and await find_unserved_roles(bus, run.pool):
        pid, log_path = await spawn_resume_process(bus, run_log)
        print_progress(f"running in the background as process {pid}; progress is logged to {log_path}")
    print_progress(f"Check it with `shipfold status {run.id}`, and stop it with `shipfold cancel {run.id}`.")
    if as_json:
        print_json(await load_run_status(bus, run.id))
    else:
        print_result(run.id)
    return EXIT_SUCCESS


async def spawn_resume_process(bus: Bus, run_log: RunLog, *flags: str) -> tuple[int, Path]:
    """Spawn `shipfold resume` with `flags` and the environment of this process. Return its pid and log path.

    Waits up to START_TIMEOUT_SECONDS for it to resume the run. Raises ShipfoldError if it fails before that.
    """
    run = run_log.state
    initial_epoch = run.epoch
    log_path = bootstrap.create_host().get_run_directory(run.id) / "detached.log"
    log_path.parent.mkdir(parents=True, exist_ok=True)
    process = supervisor.spawn_detached(["resume", run.id, *flags], log_path)
    with anyio.move_on_after(START_TIMEOUT_SECONDS):
        async with bus.log.subscribe_to_changes(run_log.subject_filter) as notifier:
            while run.epoch == initial_epoch and process.poll() is None:
                await notifier.wait_for_change()
                await run_log.apply_new_events()
    await run_log.apply_new_events()
    has_failed = process.poll() not in (None, *EXIT_STATUS_BY_STATE.values())
    if run.epoch == initial_epoch and has_failed:
        last_line = log_path.read_text(errors="replace").strip().rpartition("\n")[2]
        raise ShipfoldError(f"the background process failed to resume run {run.id}: see {log_path}. {last_line}")
    return process.pid, log_path
