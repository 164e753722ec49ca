"""Defines the `shipfold watch` command and its options."""

import click

from shipfold.ops.command_options import json_option, optional_run_argument, wrap_async_command
lazy from shipfold.ops import bootstrap
lazy from shipfold.ops.queries.run_status import load_run_status
lazy from shipfold.ops.terminal import print_progress
lazy from shipfold.ops.views.status import print_status
lazy from shipfold.ops.views.watch import watch_run


@click.command("watch")
@optional_run_argument
@json_option
@wrap_async_command
async def command(id_prefix: str | None, as_json: bool) -> None:
    """Display a run's progress until it stops. Exiting does not affect the run."""
    async with bootstrap.open_bus() as bus:
        status = await load_run_status(bus, id_prefix)
        if status.unserved_roles:
            roles = ", ".join(status.unserved_roles)
            print_progress(f"no worker serves the {roles}; to serve this run, use: {status.next_command}\n")
        await watch_run(bus.log, status.run_id)
        print_progress()
        print_status(await load_run_status(bus, status.run_id), as_json)
