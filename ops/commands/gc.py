"""Defines the `shipfold gc` command and its options."""

import click

from shipfold.ops.command_options import json_option, wrap_async_command
lazy from shipfold.events.limits import MIB
lazy from shipfold.ops import bootstrap
lazy from shipfold.ops.queries import run_lookup
lazy from shipfold.ops.runs.garbage_collection import CollectionResult, collect_garbage
lazy from shipfold.ops.terminal import print_json, print_result


@click.command("gc")
@click.argument("id_prefixes", nargs=-1, metavar="[RUN]...")
@click.option(
    "--min-age",
    "min_age_minutes",
    type=click.IntRange(0),
    default=60,
    metavar="MINUTES",
    help="Retain blobs newer than this (default 60). Lower it only while no run is running.",
)
@click.option("--dry-run", is_flag=True, help="Print what would be deleted, and delete nothing.")
@json_option
@wrap_async_command
async def command(id_prefixes: tuple[str, ...], min_age_minutes: int, dry_run: bool, as_json: bool) -> None:
    """Delete finished runs' workspaces and blobs.

    Events and cited evidence are always retained. Unmerged work is retained unless you pass its RUN.
    """
    async with bootstrap.open_bus() as bus:
        discarded_run_ids = {await run_lookup.resolve_run_id(bus, id_prefix) for id_prefix in id_prefixes}
        result = await collect_garbage(bus, discarded_run_ids, min_age_minutes * 60, dry_run)
    if as_json:
        print_json(result)
    else:
        _print_summary(result, min_age_minutes, dry_run)


def _print_summary(result: CollectionResult, min_age_minutes: int, dry_run: bool) -> None:
    verb = "would delete" if dry_run else "deleted"
    size = f"{result.blob_bytes / MIB:.1f} MiB"
    print_result(f"{verb} {result.blob_count} blobs ({size}) and the git stores of {result.store_count} runs")
    if result.recent_blob_count:
        print_result(f"retained {result.recent_blob_count} blobs that are under {min_age_minutes} minutes old")
    for run_id, error_message in result.read_errors.items():
        print_result(f"retained every blob, because {run_id} cannot be read: {error_message}")
        print_result(f"To discard that run's work: shipfold gc {run_id}")
    if result.unmerged_run_ids:
        print_result(f"retained unmerged work. To delete it too: shipfold gc {' '.join(result.unmerged_run_ids)}")
