"""Defines the `shipfold up` command and its options."""

import sys
from typing import Any

import click
lazy import anyio

from shipfold.events.errors import InvalidInputError, ShipfoldError
from shipfold.ops.command_options import json_option, wrap_async_command
from shipfold.ops.settings.flags import add_host_flags, build_flag_layer
lazy from shipfold.bus.connection import Bus
lazy from shipfold.events import subjects
lazy from shipfold.ops import bootstrap
lazy from shipfold.ops.processes import supervisor
lazy from shipfold.ops.queries.run_status import find_unserved_roles
lazy from shipfold.ops.terminal import print_json, print_result

READY_TIMEOUT_SECONDS = 60
_READY_POLL_SECONDS = 0.05


@click.command("up")
@click.option("--pool", default="default", help="The pool to serve.")
@click.option("--foreground", is_flag=True, help="Do not detach. Use this under a service manager.")
@add_host_flags
@json_option
@wrap_async_command
async def command(pool: str, foreground: bool, as_json: bool, **options: Any) -> None:
    """Start and supervise NATS and one process per role."""
    # The flags are only validated here. The actors receive them verbatim.
    build_flag_layer(options)
    subjects.validate_pool_name(pool)
    actor_flags = [argument for argument in sys.argv[2:] if argument not in ("--foreground", "--json")]
    if foreground:
        await supervisor.supervise_actors(pool, actor_flags)
        return
    async with bootstrap.open_bus() as bus:
        pool, was_running = await _ensure_supervisor(pool, actor_flags)
        info = await _wait_until_ready(bus, pool)
    subject = subjects.PROJECT_REQUESTED_SUBJECT
    if as_json:
        print_json({"url": bus.url, "subject": subject, "pid": info.pid, "pool": pool})
        return
    state = "were already running" if was_running else "are running"
    print_result(f"five actors {state}; they log to {supervisor.get_log_path()}")
    print_result(f"NATS_URL={bus.url}")
    print_result(f'Start a run with `shipfold submit`, or publish {{"repo": ..., "spec": ...}} to {subject}.')


async def _ensure_supervisor(pool: str, actor_flags: list[str]) -> tuple[str, bool]:
    """Start a supervisor unless one is alive. Return the pool that it serves, and whether it was already running.

    Raises InvalidInputError if `actor_flags` conflict with the flags of the running supervisor.
    """
    existing = supervisor.find_supervisor()
    if existing and existing.is_alive:
        if actor_flags not in ([], existing.flags):
            raise InvalidInputError("the actors are already running with other flags: run `shipfold down` first")
        return existing.pool, True
    if existing:  # The supervisor has exited, and its orphaned actors would not be restarted.
        await anyio.to_thread.run_sync(supervisor.stop_supervisor)
        if not actor_flags:
            pool = existing.pool
            actor_flags = existing.flags
    supervisor.spawn_detached(["up", "--foreground", *actor_flags], supervisor.get_log_path())
    return pool, False


async def _wait_until_ready(bus: Bus, pool: str) -> supervisor.SupervisorInfo:
    """Return the supervisor once every role in `pool` is served. Raises ShipfoldError on timeout."""
    deadline = anyio.current_time() + READY_TIMEOUT_SECONDS
    while True:
        unserved_roles = await find_unserved_roles(bus, pool)
        if not unserved_roles and (info := supervisor.find_supervisor()):
            return info
        if anyio.current_time() > deadline:
            raise ShipfoldError(
                f"these roles did not start within {READY_TIMEOUT_SECONDS} s: {', '.join(unserved_roles)}; "
                f"see {supervisor.get_log_path()}"
            )
        await anyio.sleep(_READY_POLL_SECONDS)
