"""Defines the `shipfold approve` command and its options."""

import click

from shipfold.ops.command_options import json_option, run_argument, wrap_async_command
lazy from shipfold.ops import bootstrap, prompts
lazy from shipfold.ops.queries import run_lookup
lazy from shipfold.ops.runs import user_input


@click.command("approve")
@run_argument
@click.option("--no", "is_rejected", is_flag=True, help="Reject the request instead.")
@click.option("-m", "--message", default="", metavar="TEXT", help="Feedback for the agents.")
@click.option("--task", "task_id", default="", help="The task to approve, if several are pending.")
@json_option
@wrap_async_command
async def command(id_prefix: str, is_rejected: bool, message: str, task_id: str, as_json: bool) -> int:
    """Approve or reject a run's pending request, and resume the run."""
    async with bootstrap.open_bus() as bus:
        run_log = await run_lookup.load_run(bus, id_prefix)
        await user_input.submit_approval(run_log, not is_rejected, message, task_id)
        return await prompts.resume_and_prompt(bus, run_log, as_json)
