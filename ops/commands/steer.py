"""Defines the `shipfold steer` command and its options."""

import click

from shipfold.ops.command_options import json_option, run_argument, wrap_async_command
lazy from shipfold.ops import bootstrap
lazy from shipfold.ops.queries import run_lookup
lazy from shipfold.ops.queries.run_status import load_run_status
lazy from shipfold.ops.runs.user_input import steer_run
lazy from shipfold.ops.terminal import print_json, print_result


@click.command("steer")
@run_argument
@click.argument("text_arguments", nargs=-1, required=True, metavar="TEXT")
@json_option
@wrap_async_command
async def command(id_prefix: str, text_arguments: tuple[str, ...], as_json: bool) -> None:
    """Send a message to a run's agents, for their next turn."""
    async with bootstrap.open_bus() as bus:
        run_log = await run_lookup.load_run(bus, id_prefix)
        await steer_run(run_log, " ".join(text_arguments))
        status = await load_run_status(bus, run_log.state.id)
    if as_json:
        print_json(status)
        return
    timing = f"when the run resumes: {status.next_command}" if status.next_command else "at their next turn"
    print_result(f"The agents of {status.run_id} will receive the message {timing}")
