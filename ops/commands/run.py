"""Defines the `shipfold run` command and its options."""

from typing import Any

import click

from shipfold.ops.command_options import detach_option, json_option, wrap_async_command
from shipfold.ops.settings.flags import add_request_flags
lazy from shipfold.ops import bootstrap, prompts
lazy from shipfold.ops.processes import background, foreground
lazy from shipfold.ops.runs.request_builder import build_request


@click.command("run")
@add_request_flags
@detach_option
@json_option
@wrap_async_command
async def command(detach: bool, as_json: bool, **options: Any) -> int:
    """Build a spec into a verified branch."""
    run_id, request = await build_request(options, bootstrap.generate_private_pool_name())
    async with bootstrap.open_bus() as bus:
        if detach:
            return await background.start_in_background(bus, run_id, request, as_json)
        exit_status = await foreground.start_in_foreground(bus, run_id, request, as_json)
        return await prompts.prompt_until_finished(bus, run_id, exit_status, as_json)
