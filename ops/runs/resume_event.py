"""Builds the `run.resumed` event from the user's flags."""

import msgspec

from shipfold.events.run import RunResumed
from shipfold.events.settings import Gates, Settings
from shipfold.ops import bootstrap
from shipfold.ops.settings import config, default_models
from shipfold.ops.settings.config import SettingsLayer
from shipfold.ops.workflows.options import validate_options
from shipfold.projections.state.run import RunState


def build_resume_event(run: RunState, pool: str, flags: SettingsLayer, extra_rounds: int) -> RunResumed:
    """Return the event that resumes `run` in `pool`, with the run settings in `flags` applied.

    Raises InvalidInputError if the resulting settings, gates or models are invalid.
    """
    overrides = config.filter_layer(flags, Settings)
    if "gates" not in overrides:
        config.validate_gates(run.gates, f"run {run.id}")
    if not overrides:
        return RunResumed(pool, extra_rounds)
    current_layer = msgspec.to_builtins(run.settings)
    if "default" in overrides.get("models", {}):  # `--model` replaces the models of every role.
        current_layer["models"] = {}
    settings = config.convert_layer(config.merge_layers(current_layer, overrides), Settings)
    config.validate_services(settings)
    validate_options(run.start_event.workflow, settings.options)
    if "models" in overrides:  # Only the validation is needed.
        default_models.choose_models(settings.models, bootstrap.create_host(flags).load_settings(run.id))
    gates = None
    if "gates" in overrides:
        gates = msgspec.convert(msgspec.to_builtins(run.gates) | overrides["gates"], Gates)
    return RunResumed(pool, extra_rounds, settings, gates)
