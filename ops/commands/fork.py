"""Defines the `shipfold fork` command and its options."""

from typing import Any

import click

from shipfold.ops.command_options import (
    detach_option,
    json_option,
    rounds_option,
    run_argument,
    wrap_async_command,
)
from shipfold.ops.settings.flags import add_setting_flags, build_flag_layer
lazy from shipfold.ops import bootstrap, host_validation, prompts
lazy from shipfold.ops.processes.resume import resume_run
lazy from shipfold.ops.queries import run_lookup
lazy from shipfold.ops.runs.fork import fork_run
lazy from shipfold.ops.runs.resume_event import build_resume_event
lazy from shipfold.ops.terminal import print_progress


@click.command("fork")
@run_argument
@click.option(
    "--at", "event_selector", metavar="EVENT", help="The last event to copy: its n or id (default: the latest)."
)
@rounds_option
@add_setting_flags
@detach_option
@json_option
@wrap_async_command
async def command(
    id_prefix: str, event_selector: str | None, extra_rounds: int, detach: bool, as_json: bool, **options: Any
) -> int:
    """Start a new run from an event of an existing run.

    No model call before that event is repeated, and the source run is not modified. `shipfold events RUN` lists
    the events.
    """
    flags = build_flag_layer(options)
    async with bootstrap.open_bus() as bus:
        source_run = (await run_lookup.load_run(bus, id_prefix)).state
        # The event is built only to reject invalid flags before the fork is created.
        build_resume_event(source_run, source_run.pool, flags, extra_rounds)
        host_validation.require_settings(source_run, flags)
        fork_log = await fork_run(bus, source_run.id, event_selector)
        fork_id = fork_log.state.id
        print_progress(f"{fork_id} is a fork of {source_run.id}, from its event {fork_log.event_count - 1}")
        exit_status = await resume_run(bus, fork_log, flags, extra_rounds, as_json, detach=detach)
        if detach:
            return exit_status
        return await prompts.prompt_until_finished(bus, fork_id, exit_status, as_json)
