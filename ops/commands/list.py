"""Defines the `shipfold list` command and its options."""

lazy from datetime import datetime

import click

from shipfold.ops.command_options import json_option, wrap_async_command
lazy from shipfold.ops import bootstrap
lazy from shipfold.ops.queries.run_list import list_runs
lazy from shipfold.ops.terminal import print_json, print_progress, print_result


@click.command("list")
@json_option
@wrap_async_command
async def command(as_json: bool) -> None:
    """List runs, newest first."""
    async with bootstrap.open_bus() as bus:
        entries = await list_runs(bus)
    if as_json:
        print_json(entries)
        return
    for entry in entries:
        start_time = f"{datetime.fromtimestamp(entry.start_time):%Y-%m-%d %H:%M}"
        cost = entry.spend.formatted_cost
        print_result(f"{entry.run_id}  {start_time}  {entry.state:<10}  {cost:>12}  {entry.title}")
        if entry.state == "unreadable":
            print_progress(f"{entry.run_id} cannot be read: {entry.reason}")
    if not entries:
        print_progress("there is no run yet: try `shipfold demo`")
