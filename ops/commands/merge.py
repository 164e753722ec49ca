"""Defines the `shipfold merge` command and its options."""

import click

from shipfold.ops.command_options import into_option, json_option, run_argument, wrap_async_command
lazy from shipfold.ops.processes.publish import publish_run


@click.command("merge")
@run_argument
@click.option("--squash", is_flag=True, help="Merge as a single commit.")
@into_option
@json_option
@wrap_async_command
async def command(id_prefix: str, squash: bool, target_branch: str, as_json: bool) -> int:
    """Merge a run's work into your branch. If that branch has new commits, the gates run on the result first."""
    return await publish_run(id_prefix, as_json, ways=["squash" if squash else "merge"], into=target_branch)
