"""Publishes a finished run for `merge`, `push`, `pr` and `issues`. This process serves the verifier task."""

import dataclasses
from typing import Any

import msgspec
from filelock import FileLock, Timeout
from msgspec.structs import replace

from shipfold.actors.concurrency import run_until
from shipfold.actors.delivery_config import PublishSettings
from shipfold.actors.host_config import Host, HostSettings
from shipfold.actors.runtime.run_cache import RunLog
from shipfold.actors.worker import serve_roles
from shipfold.bus.connection import Bus
from shipfold.events.errors import InvalidInputError
from shipfold.events.results import PublicationResult
from shipfold.events.run import TaskRequested
from shipfold.events.workflow import PUBLISH_STAGE
from shipfold.ops import bootstrap
from shipfold.ops.exit_status import EXIT_INTERRUPTED, EXIT_STATUS_BY_STATE, EXIT_SUCCESS
from shipfold.ops.processes.signals import wait_for_termination_signal
from shipfold.ops.queries import run_lookup
from shipfold.ops.terminal import print_json, print_progress, print_result
from shipfold.projections.reports.publication import describe_publication
from shipfold.projections.scheduler.task_requests import build_task_request
from shipfold.projections.state.run import RunState


async def publish_run(id_prefix: str, as_json: bool, **overrides: Any) -> int:
    """Publish the run that matches `id_prefix`, and print the result. Return the exit status.

    `overrides` are keys of the `ship` setting; empty values are ignored. Raises InvalidInputError if the run
    cannot be published from this host, or if another command is publishing it.
    """
    async with bootstrap.open_bus() as bus:
        run_log = await run_lookup.load_run(bus, id_prefix)
        run_id = run_log.state.id
        host = bootstrap.create_host()
        _require_publishable(run_log.state, host)
        host = _override_publish_settings(host, run_id, {key: value for key, value in overrides.items() if value})
        run_directory = host.get_run_directory(run_id)
        run_directory.mkdir(parents=True, exist_ok=True)
        try:
            with FileLock(run_directory / "shipping.lock", timeout=0):
                result = await run_until(
                    _execute_publish_task(bus, host, run_log), until=wait_for_termination_signal()
                )
        except Timeout as error:
            raise InvalidInputError(f"another command is publishing run {run_id}: wait for it to exit") from error
    if result is None:
        print_progress("\ninterrupted; repeat the command to finish")
        return EXIT_INTERRUPTED
    _print_publication(run_id, result, as_json)
    return EXIT_STATUS_BY_STATE["halted"] if result.error else EXIT_SUCCESS


def _require_publishable(run: RunState, host: Host) -> None:
    """Raise InvalidInputError unless `run` is finished and `host` has its repository and settings."""
    if not run.is_finished:
        raise InvalidInputError(
            f"{run.id} is {run.state}, and only a finished run can be published: see `shipfold status {run.id}`"
        )
    if run.start_event.host != host.id:
        raise InvalidInputError(
            f"{run.start_event.repo} is not a repository on this host: import the branch into a clone with "
            f"`shipfold fetch {run.id}`, and publish it with git"
        )
    if error_message := host.check_settings(run, PUBLISH_STAGE):
        raise InvalidInputError(error_message)


def _override_publish_settings(host: Host, run_id: str, overrides: dict[str, Any]) -> Host:
    """Return a copy of `host` in which the `ship` setting of `run_id` has `overrides` applied."""
    settings = host.load_settings(run_id)
    publish_settings = msgspec.convert(msgspec.to_builtins(settings.ship) | overrides, PublishSettings)
    overridden_settings = replace(settings, ship=publish_settings)

    def load_settings(requested_run_id: str) -> HostSettings:
        return overridden_settings if requested_run_id == run_id else host.load_settings(requested_run_id)

    return dataclasses.replace(host, load_settings=load_settings)


async def _execute_publish_task(bus: Bus, host: Host, run_log: RunLog) -> PublicationResult:
    """Request the publish task in a private pool, serve it, and return its result."""
    pool = bootstrap.generate_private_pool_name()

    def build_request(run: RunState) -> TaskRequested:
        # A task that an interrupted command left open is requested again, so that its journal is reused.
        for open_request in run.task_requests:
            if run.open_tasks[open_request.task_id].stage == PUBLISH_STAGE:
                return replace(open_request, pool=pool)
        return replace(build_task_request(run, PUBLISH_STAGE, ()), pool=pool)

    async with serve_roles(bus, host, ["verifier"], pool, None):
        request = await run_log.append_with_retry(build_request)
        assert isinstance(request, TaskRequested)
        await run_until(
            run_log.wait_until(lambda run: request.task_id not in run.open_tasks),
            until=run_log.apply_events_continuously(),
        )
    return run_log.state.publications[-1]


def _print_publication(run_id: str, result: PublicationResult, as_json: bool) -> None:
    if as_json:
        fields = {
            "run": run_id,
            "merged": result.merge_commit,
            "into": result.target_branch,
            "pushed": result.pushed_ref,
            "pull_request": result.pull_request,
            "issues": result.issues,
            "failed": result.error,
        }
        print_json({key: value or None for key, value in fields.items()})
        return
    for line in describe_publication(result):
        if line == result.error:
            print_progress(f"shipfold: {line}")
        else:
            print_result(line)
