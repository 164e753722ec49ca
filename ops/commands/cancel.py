"""Defines the `shipfold cancel` command and its options."""

import click

from shipfold.ops.command_options import json_option, run_argument, wrap_async_command
lazy from shipfold.actors.runtime.rejections import reject_request
lazy from shipfold.events.project import ProjectRejected
lazy from shipfold.ops import bootstrap
lazy from shipfold.ops.queries import run_lookup
lazy from shipfold.ops.queries.pending_requests import RequestPendingError
lazy from shipfold.ops.queries.run_status import build_request_status, load_run_status
lazy from shipfold.ops.runs.user_input import CANCELLATION_REASON, cancel_run
lazy from shipfold.ops.views.status import print_request_status, print_status


@click.command("cancel")
@run_argument
@json_option
@wrap_async_command
async def command(id_prefix: str, as_json: bool) -> None:
    """Stop a run's model calls and commands. Its work is retained."""
    async with bootstrap.open_bus() as bus:
        try:
            run_log = await run_lookup.load_run(bus, id_prefix)
        except RequestPendingError as request:
            await reject_request(bus.log, ProjectRejected(request.run_id, CANCELLATION_REASON, request.sequence))
            print_request_status(await build_request_status(bus, request, is_cancelled=True), as_json)
            return
        await cancel_run(run_log)
        print_status(await load_run_status(bus, run_log.state.id), as_json)
