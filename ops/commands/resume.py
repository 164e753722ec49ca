"""Defines the `shipfold resume` command and its options."""

from typing import Any

import click

from shipfold.ops.command_options import (
    detach_option,
    json_option,
    optional_run_argument,
    rounds_option,
    wrap_async_command,
)
from shipfold.ops.settings.flags import add_setting_flags, build_flag_layer
lazy from shipfold.ops import bootstrap, prompts
lazy from shipfold.ops.processes.resume import resume_run
lazy from shipfold.ops.queries import run_lookup


@click.command("resume")
@optional_run_argument
@rounds_option
@add_setting_flags
@detach_option
@json_option
@wrap_async_command
async def command(id_prefix: str | None, extra_rounds: int, detach: bool, as_json: bool, **options: Any) -> int:
    """Resume an interrupted or halted run. It continues from its last recorded turn."""
    flags = build_flag_layer(options)
    async with bootstrap.open_bus() as bus:
        run_log = await run_lookup.load_run(bus, id_prefix)
        exit_status = await resume_run(bus, run_log, flags, extra_rounds, as_json, detach=detach)
        if detach:
            return exit_status
        return await prompts.prompt_until_finished(bus, run_log.state.id, exit_status, as_json)
