"""Executes one run in this process and displays its progress until it stops."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, nullcontext
from functools import partial

import anyio

from shipfold.actors.concurrency import run_until
from shipfold.actors.runtime.run_cache import RunLog, append_pending_events, open_run_log
from shipfold.bus.connection import Bus
from shipfold.events.limits import ACK_TIMEOUT_SECONDS, HEARTBEAT_INTERVAL_SECONDS
from shipfold.events.project import ProjectRequested
from shipfold.events.run import RunResumed
from shipfold.events.value_objects import ROLES
from shipfold.ops import notifications
from shipfold.ops.bootstrap import create_host, generate_private_pool_name, is_private_pool
from shipfold.ops.exit_status import EXIT_INTERRUPTED, get_exit_status
from shipfold.ops.processes.pool_server import serve_pool
from shipfold.ops.processes.signals import wait_for_termination_signal
from shipfold.ops.queries.run_status import find_unserved_roles, load_run_status
from shipfold.ops.runs.create import create_run
from shipfold.ops.telemetry import exporter
from shipfold.ops.terminal import print_progress
from shipfold.ops.views import watch
from shipfold.ops.views.status import print_status
from shipfold.projections.state.run import RunState


async def start_in_foreground(bus: Bus, run_id: str, request: ProjectRequested, as_json: bool) -> int:
    """Create the run `run_id` from `request` and execute it until it stops. Return the exit status."""
    return await run_in_foreground(bus, run_id, request.pool, partial(create_run, bus, run_id, request), as_json)


async def run_in_foreground(
    bus: Bus, run_id: str, pool: str | None, start_run: Callable[[], Awaitable[object]], as_json: bool
) -> int:
    """Call `start_run`, and display the run until it stops or the user interrupts. Return the exit status.

    This process serves `pool`. If `pool` is None, another process serves the run, and this one monitors it for
    failover.
    """
    run_log = open_run_log(bus.log, run_id)
    await run_log.apply_new_events()

    async def start_and_watch() -> None:
        async with _serve_run(bus, run_id, pool) if pool else nullcontext():
            await start_run()
            monitor = anyio.sleep_forever() if pool else _monitor_for_failover(bus, run_log)
            await run_until(watch.watch_run(bus.log, run_id, run_log.event_count), until=monitor)

    async with notifications.serve_notifications(bus, create_host(), run_id):
        await run_until(start_and_watch(), until=wait_for_termination_signal())
    await run_log.apply_new_events()
    if not run_log.state.id:  # The signal arrived before the run was created.
        return EXIT_INTERRUPTED
    await notifications.send_pending_notifications(bus, create_host(), run_id)
    status = await load_run_status(bus, run_id)
    if status.state == "running":
        print_progress(f"\ninterrupted; all progress is saved. Continue with: shipfold resume {run_id}")
    print_progress()
    print_status(status, as_json)
    return get_exit_status(status)


@asynccontextmanager
async def _serve_run(bus: Bus, run_id: str, pool: str) -> AsyncIterator[None]:
    """Serve all roles in `pool` and export the telemetry of `run_id` until the context exits."""
    async with exporter.export_run_telemetry(bus, run_id), serve_pool(bus, ROLES, pool):
        yield


async def _monitor_for_failover(bus: Bus, run_log: RunLog) -> None:
    """Serve the run if its private pool is unserved for ACK_TIMEOUT_SECONDS. Runs until cancelled.

    No supervisor restarts the process of a private pool.
    """
    last_served_time = anyio.current_time()
    while anyio.current_time() < last_served_time + ACK_TIMEOUT_SECONDS:
        await anyio.sleep(HEARTBEAT_INTERVAL_SECONDS)
        await run_log.apply_new_events()
        if not is_private_pool(run_log.state.pool) or not await find_unserved_roles(bus, run_log.state.pool):
            last_served_time = anyio.current_time()
    abandoned_pool = run_log.state.pool
    new_pool = generate_private_pool_name()

    def decide_event(run: RunState) -> RunResumed | None:
        return RunResumed(new_pool) if run.state == "running" and run.pool == abandoned_pool else None

    print_progress(f"the process that served run {run_log.state.id} has exited; continuing in this process")
    async with _serve_run(bus, run_log.state.id, new_pool):
        await run_log.append_with_retry(decide_event)
        await append_pending_events(run_log)
        await anyio.sleep_forever()
