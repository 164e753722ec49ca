"""Defines the `shipfold submit` command and its options."""

from typing import Any

import click
lazy import msgspec

from shipfold.ops.command_options import json_option, wrap_async_command
from shipfold.ops.settings.flags import add_request_flags
lazy from shipfold.events import subjects
lazy from shipfold.ops import bootstrap
lazy from shipfold.ops.queries.run_status import find_unserved_roles
lazy from shipfold.ops.runs.input_secrets import redact_input
lazy from shipfold.ops.runs.request_builder import build_request
lazy from shipfold.ops.terminal import print_json, print_progress, print_result


@click.command("submit")
@add_request_flags
@click.option("--pool", default="default", help="The pool of actors that executes the run.")
@json_option
@wrap_async_command
async def command(pool: str, as_json: bool, **options: Any) -> None:
    """Request a run from long-lived actors, and print its id."""
    run_id, request = await build_request(options, subjects.validate_pool_name(pool))
    redacted_spec = await redact_input(request.spec, run_id, request.repo, request.base or "HEAD")
    request = msgspec.structs.replace(request, spec=redacted_spec)
    async with bootstrap.open_bus() as bus:
        await bus.log.publish_message(subjects.PROJECT_REQUESTED_SUBJECT, msgspec.json.encode(request), {})
        unserved_roles = await find_unserved_roles(bus, pool)
    if unserved_roles:
        print_progress(
            f"the request is queued, but no worker serves these roles: {', '.join(unserved_roles)}. "
            "`shipfold up` starts them."
        )
    if as_json:
        print_json({"run": run_id, "unserved": unserved_roles})
    else:
        print_result(run_id)
