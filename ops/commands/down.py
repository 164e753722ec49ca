"""Defines the `shipfold down` command and its options."""

import click

from shipfold.ops.command_options import json_option
lazy from shipfold.ops.processes.supervisor import stop_supervisor
lazy from shipfold.ops.terminal import print_json, print_result


@click.command("down")
@json_option
def command(as_json: bool) -> None:
    """Stop the processes that `up` started. Their runs continue at the next `up`."""
    was_running = stop_supervisor()
    if as_json:
        print_json({"stopped": was_running})
    else:
        print_result("stopped" if was_running else "no actors were running")
