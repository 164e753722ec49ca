"""Checks that this host has the host settings that a run requires."""

from shipfold.events.errors import InvalidInputError
from shipfold.events.settings import HostRequirements
from shipfold.ops import host_state
from shipfold.ops.settings import config, host_requirements
from shipfold.ops.settings.config import SettingsLayer
from shipfold.projections.state.run import RunState


def require_settings(run: RunState, flags: SettingsLayer) -> None:
    """Raise InvalidInputError unless this host, with `flags` applied, has the settings that `run` requires."""
    user_layer = config.load_user_layer()
    if error_message := describe_missing_settings(run, user_layer, flags, publishing=run.start_event.publishes):
        raise InvalidInputError(error_message)


def find_missing_settings(
    requirements: HostRequirements, run_id: str, base_layer: SettingsLayer, flags: SettingsLayer
) -> tuple[str, ...]:
    """Return the names in `requirements` not satisfied by `base_layer`, the run's stored settings or `flags`."""
    run_layer = config.merge_layers(host_state.read_run_settings(run_id), flags)
    return host_requirements.find_missing(requirements, run_layer, config.merge_layers(base_layer, run_layer))


def describe_missing_settings(
    run: RunState, base_layer: SettingsLayer, flags: SettingsLayer, *, publishing: bool
) -> str | None:
    """Return an error message if a required setting is missing. `ship.*` is required only if `publishing`."""
    if run.host_settings is None:
        if host_state.has_run_state(run.id) or "api_base" in flags:
            return None
        return (
            f"the run {run.id} is in event format 1, which does not record whether it had host settings such as "
            "a private endpoint, and this host has no state for it. Pass `--api-base URL` (or `--api-base ''` for "
            "the default endpoint) and the run's other host flags, such as `--set sandbox.network=false`, to "
            f"`shipfold resume {run.id}`, `fork` or `run --from`"
        )
    missing_names = find_missing_settings(run.host_settings, run.id, base_layer, flags)
    if not publishing:
        missing_names = tuple(name for name in missing_names if not name.startswith("ship."))
    variable_names = [name for name in missing_names if name.startswith(host_requirements.VARIABLE_PREFIX)]
    setting_names = tuple(name for name in missing_names if name not in variable_names)
    if setting_names:
        return (
            f"the run {run.id} requires host settings that this host lacks: {', '.join(setting_names)}. "
            f"Supply them with `shipfold resume {run.id} {host_requirements.format_flags(setting_names)}` "
            "(`fork`, `run --from` and `up` accept the same flags), "
            f"or set the same values in {config.get_user_config_path()}"
        )
    if variable_names and not run.is_finished:
        return (
            f"the run {run.id} was granted environment variables that are not set here: "
            f"{', '.join(variable_names)}. Export each one, with an empty value to continue without it, "
            "and repeat the command"
        )
    return None
