"""Computes the host settings that `run.started` and `run.resumed` record as required."""

import os
from pathlib import Path

from msgspec import to_builtins
from msgspec.structs import replace

from shipfold.actors.git import repository
from shipfold.actors.host_config import Host, HostSettings
from shipfold.events.errors import WrongHostError
from shipfold.events.project import ProjectRequested
from shipfold.events.run import RunResumed, RunStarted
from shipfold.events.settings import HostRequirements
from shipfold.ops import bootstrap, host_state, host_validation
from shipfold.ops.settings import config, host_requirements
from shipfold.ops.settings.config import SettingsLayer
from shipfold.projections.state.run import RunState


def check_request(
    host: Host, run_id: str, request: ProjectRequested, previous_run: RunState | None
) -> HostRequirements:
    """Return the requirements of `request` and `previous_run`. Raises WrongHostError if `host` lacks any."""
    requirements = dict(request.host_settings)
    # A follow-up that the user of this host started has already inherited the settings.
    if previous_run and not host_state.is_owned_run(run_id):
        requirements = _get_inherited_requirements(previous_run) | requirements
    host_layer = to_builtins(host.load_settings(run_id))
    if missing_names := host_validation.find_missing_settings(requirements, run_id, host_layer, {}):
        raise WrongHostError(
            f"the request requires host settings that no planner's host has: {', '.join(missing_names)}. "
            f"Start the actors with `shipfold up {host_requirements.format_flags(missing_names)}`"
        )
    return requirements


def record_at_start(host: Host, start_event: RunStarted, requested: HostRequirements) -> RunStarted:
    """Return `start_event` with the `requested` requirements and those implied by the settings of `host`."""
    run_layer = host_state.read_run_settings(start_event.run_id)
    models = host_requirements.list_models(start_event.settings, start_event.workflow)
    defaults = host_requirements.describe_defaults(host.load_settings(start_event.run_id), run_layer, models)
    explicit = host_requirements.describe_layer(run_layer, start_event.settings.gates.test)
    return replace(start_event, host_settings=requested | defaults | explicit)


async def record_at_resume(
    run: RunState, event: RunResumed, flags: SettingsLayer, *, is_serving: bool
) -> RunResumed:
    """Store the host settings in `flags`, and return `event` with any change to the run's requirements.

    Raises InvalidInputError if this process `is_serving` the run and lacks a required setting.
    """
    is_state_lost = run.host_settings is None and not host_state.has_run_state(run.id)
    if is_serving or (is_state_lost and config.filter_layer(flags, HostSettings)):
        host_validation.require_settings(run, flags)
    host_state.store_run_settings(run.id, flags)
    host = bootstrap.create_host()
    gate_commands = (*run.gates.test, *(event.gates.test if event.gates else ()))
    if is_serving:
        run_layer = host_state.read_run_settings(run.id)
        models = host_requirements.list_models(event.settings or run.settings, run.start_event.workflow)
        new_requirements = host_requirements.describe_defaults(host.load_settings(run.id), run_layer, models)
        new_requirements |= host_requirements.describe_layer(run_layer, gate_commands)
    else:
        new_requirements = host_requirements.describe_layer(flags, gate_commands)
        if not new_requirements:
            return event
    requirements = (run.host_settings or {}) | new_requirements
    if requirements != run.host_settings:
        event = replace(event, host_settings=requirements)
    if run.host_settings is None and await _is_repository_restored(run.start_event, host):
        event = replace(event, host=host.id)
    return event


def _get_inherited_requirements(previous_run: RunState) -> HostRequirements:
    """Return the requirements of `previous_run`, except `ship.*` and environment variables."""
    requirements = previous_run.host_settings
    if requirements is None:
        if not host_state.has_run_state(previous_run.id):
            raise WrongHostError(f"no planner's host has the host settings of the format-1 run {previous_run.id}")
        run_layer = host_state.read_run_settings(previous_run.id)
        requirements = host_requirements.describe_layer(run_layer, previous_run.gates.test)
    excluded_prefixes = ("ship.", host_requirements.VARIABLE_PREFIX)
    return {name: value for name, value in requirements.items() if not name.startswith(excluded_prefixes)}


async def _is_repository_restored(start_event: RunStarted, host: Host) -> bool:
    """Return whether the repository is on this host under a previous host id, which a format-1 backup omitted."""
    if start_event.host in ("", host.id) or os.environ.get("NATS_URL"):
        return False
    path = Path(start_event.repo)
    return await repository.find_repository_root(path) == path
