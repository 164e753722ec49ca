"""Defines the `shipfold diff` command and its options."""

import sys

import click

from shipfold.ops.command_options import json_option, optional_run_argument, wrap_async_command
lazy from shipfold.events.run import TRUNK
lazy from shipfold.ops import bootstrap
lazy from shipfold.ops.queries import run_lookup
lazy from shipfold.ops.queries.diffs import get_branch_diffs
lazy from shipfold.ops.terminal import print_json
lazy from shipfold.projections.markup import strip_control_characters


@click.command("diff")
@optional_run_argument
@click.option("--stat", "is_stat", is_flag=True, help="Print only the changed files and their line counts.")
@json_option
@wrap_async_command
async def command(id_prefix: str | None, is_stat: bool, as_json: bool) -> None:
    """Print a run's diff: merged work, then unmerged work."""
    async with bootstrap.open_bus() as bus:
        run = (await run_lookup.load_run(bus, id_prefix)).state
        diffs = await get_branch_diffs(bus, run, "--stat" if is_stat else "--binary")
    trunk_diff = diffs.pop(TRUNK)
    if as_json:
        print_json({"run": run.id, "diff": trunk_diff, "unmerged": diffs})
        return
    text = trunk_diff + "".join(f"\n# not merged: {branch}\n{diff}" for branch, diff in diffs.items() if diff)
    # Piped output is not sanitized, because it must apply as a patch.
    sys.stdout.write(strip_control_characters(text) if sys.stdout.isatty() else text)
