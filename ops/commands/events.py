"""Defines the `shipfold events` command and its options."""

from typing import Any

import click

from shipfold.events.errors import InvalidInputError
from shipfold.ops.command_options import json_option, optional_run_argument, wrap_async_command
lazy from shipfold.actors.runtime.rejections import find_rejection
lazy from shipfold.bus.history import create_list_history
lazy from shipfold.bus.log import EventLog
lazy from shipfold.events import subjects
lazy from shipfold.events.journal import TaskResultRecorded
lazy from shipfold.events.run import RunResumed, RunStopped
lazy from shipfold.ops import bootstrap
lazy from shipfold.ops.queries import run_lookup
lazy from shipfold.ops.queries.pending_requests import RequestPendingError
lazy from shipfold.ops.terminal import print_json


@click.command("events")
@optional_run_argument
@click.option("--follow", "-f", is_flag=True, help="Print new events until the run stops.")
@click.option("--task", "task_id", metavar="ID", help="Print this task's journal: model calls and tool results.")
@json_option
@wrap_async_command
async def command(id_prefix: str | None, follow: bool, task_id: str | None, as_json: bool) -> None:
    """Print a run's events, one JSON object per line."""
    async with bootstrap.open_bus() as bus:
        try:
            run_id = await run_lookup.resolve_run_id(bus, id_prefix)
        except RequestPendingError:
            raise
        except InvalidInputError:
            rejection = await find_rejection(bus.log, id_prefix) if id_prefix else None
            if rejection is None:
                raise
            print_json(rejection)
            return
        if not task_id:
            await _print_events(bus.log, subjects.get_run_address(run_id), follow)
            return
        if task_id not in (await run_lookup.load_run(bus, run_id)).state.tasks:
            raise InvalidInputError(f"the run {run_id} has no task {task_id}")
        await _print_events(bus.log, subjects.get_journal_address(run_id, task_id), follow)


async def _print_events(log: EventLog, address: subjects.HistoryAddress[Any], follow: bool) -> None:
    """Print the events at `address`. If `follow`, continue until the run has stopped or the task has a result."""
    history = create_list_history(log, address)
    has_ended = False
    async with log.subscribe_to_changes(history.subject_filter) as notifier:
        while True:
            for event in await history.apply_new_events():
                print_json(event)
                if isinstance(event, RunStopped | TaskResultRecorded):
                    has_ended = True
                elif isinstance(event, RunResumed):
                    has_ended = False
            if has_ended or not follow:
                return
            await notifier.wait_for_change()
