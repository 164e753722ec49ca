"""Defines the `shipfold issues` command and its options."""

import click

from shipfold.ops.command_options import json_option, remote_option, run_argument, wrap_async_command
lazy from shipfold.ops.processes.publish import publish_run


@click.command("issues")
@run_argument
@remote_option
@json_option
@wrap_async_command
async def command(id_prefix: str, remote: str, as_json: bool) -> int:
    """Open tracker issues for a run. It opens one for each deferred finding and each accepted known issue."""
    return await publish_run(id_prefix, as_json, ways=["issues"], remote=remote)
