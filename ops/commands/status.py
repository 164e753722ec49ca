"""Defines the `shipfold status` command and its options."""

import click

from shipfold.ops.command_options import json_option, optional_run_argument, wrap_async_command
lazy from shipfold.ops import bootstrap
lazy from shipfold.ops.queries.pending_requests import RequestPendingError
lazy from shipfold.ops.queries.run_status import build_request_status, load_run_status
lazy from shipfold.ops.views.status import print_request_status, print_status


@click.command("status")
@optional_run_argument
@json_option
@wrap_async_command
async def command(id_prefix: str | None, as_json: bool) -> None:
    """Print a run's status and the next command to run."""
    async with bootstrap.open_bus() as bus:
        try:
            print_status(await load_run_status(bus, id_prefix), as_json)
        except RequestPendingError as request:
            print_request_status(await build_request_status(bus, request), as_json)
