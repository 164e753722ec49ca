"""Defines the `shipfold push` command and its options."""

import click

from shipfold.ops.command_options import json_option, remote_option, run_argument, wrap_async_command
lazy from shipfold.ops.processes.publish import publish_run


@click.command("push")
@run_argument
@remote_option
@json_option
@wrap_async_command
async def command(id_prefix: str, remote: str, as_json: bool) -> int:
    """Push a run's branch, as a new branch on the remote."""
    return await publish_run(id_prefix, as_json, ways=["push"], remote=remote)
