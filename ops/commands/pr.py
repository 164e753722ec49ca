"""Defines the `shipfold pr` command and its options."""

import click

from shipfold.ops.command_options import into_option, json_option, remote_option, run_argument, wrap_async_command
lazy from shipfold.ops.processes.publish import publish_run


@click.command("pr")
@run_argument
@remote_option
@into_option
@click.option("--draft", is_flag=True, help="Open the pull request as a draft.")
@json_option
@wrap_async_command
async def command(id_prefix: str, remote: str, target_branch: str, draft: bool, as_json: bool) -> int:
    """Push a run's branch and open a pull request. Its body is the evidence report."""
    return await publish_run(id_prefix, as_json, ways=["pr"], remote=remote, into=target_branch, draft=draft)
