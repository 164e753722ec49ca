"""Defines the `shipfold doctor` command and its options."""

from pathlib import Path
from typing import Any

import click

from shipfold.ops.command_options import json_option, repo_option, wrap_async_command
from shipfold.ops.exit_status import EXIT_FAILURE, EXIT_SUCCESS
from shipfold.ops.settings.flags import add_host_flags, build_flag_layer
lazy from shipfold.ops.doctor import run_checks
lazy from shipfold.ops.terminal import print_json, print_result


@click.command("doctor")
@repo_option
@click.option("--model", metavar="ID", help="Check this model instead of the configured or default models.")
@click.option("--try-keys", is_flag=True, help="Validate each API key by listing the models, which is free.")
@add_host_flags
@json_option
@wrap_async_command
async def command(repo: Path, try_keys: bool, as_json: bool, **options: Any) -> int:
    """Check this machine's prerequisites for a run. It prints a fix for each problem, and calls no model."""
    results = []
    async for result in run_checks(repo, build_flag_layer(options), try_keys=try_keys):
        results.append(result)
        if not as_json:
            print_result(f"{result.state:<8} {result.check:<11} {result.detail}")
            if result.fix:
                print_result(f"{'':<20} fix: {result.fix}")
    is_ready = all(result.state != "problem" for result in results)
    if as_json:
        print_json({"ok": is_ready, "checks": results})
    return EXIT_SUCCESS if is_ready else EXIT_FAILURE
