"""Parses and merges settings. The precedence is: flags, the repository's shipfold.toml, the user's, defaults.

Each source is a *layer*: a table with keys of `Settings`, keys of `HostSettings`, and `workflow`.
"""

import os
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import msgspec
import platformdirs

from shipfold.actors.host_config import AGENT_MODEL_PREFIX, HostSettings
from shipfold.actors.sandbox.agent_presets import AGENT_PRESETS
from shipfold.events.errors import InvalidInputError
from shipfold.events.settings import Gates, Settings
from shipfold.ops.text_files import parse_toml, read_toml

SettingsLayer = dict[str, Any]

CONFIG_FILE_NAME = "shipfold.toml"
SANDBOX_GRANT_KEYS = ("read", "write", "env", "hosts")
SETTING_KEYS = (*Settings.__struct_encode_fields__, *HostSettings.__struct_encode_fields__, "workflow", "model")


class BlankGateError(InvalidInputError):
    """A gate command is blank."""


def validate_gates(gates: Gates, source: str) -> None:
    """Raise BlankGateError, naming `source`, if one of `gates` is blank."""
    if message := gates.describe_blank_command():
        raise BlankGateError(f"{source}: {message}")


def validate_services(settings: Settings) -> None:
    """Raise InvalidInputError if a service of the merged `settings` lacks a command or shares its port."""
    names_by_port: dict[int, str] = {}
    for name, service in settings.services.items():
        for key, command in (("command", service.command), ("ready", service.ready)):
            if not command.strip():
                raise InvalidInputError(f"services.{name}.{key} is required: give a bash command")
        if service.port and (other_name := names_by_port.setdefault(service.port, name)) != name:
            raise InvalidInputError(f"services.{name}.port and services.{other_name}.port are both {service.port}")


def get_user_config_path() -> Path:
    return Path(os.environ.get("SHIPFOLD_CONFIG") or platformdirs.user_config_path("shipfold") / CONFIG_FILE_NAME)


def load_user_layer() -> SettingsLayer:
    """Return the settings of the user's config file, or an empty layer if it does not exist."""
    path = get_user_config_path()
    return parse_layer(read_toml(path), str(path)) if path.exists() else {}


def parse_layer(table: dict[str, Any], source: str) -> SettingsLayer:
    """Return `table` with its shorthands expanded. Raises InvalidInputError, naming `source`, if it is invalid."""
    for key in table:
        if key not in SETTING_KEYS:
            matches = get_close_matches(key.lower(), SETTING_KEYS, n=1)
            hint = f"; did you mean {matches[0]}?" if matches else ""
            raise InvalidInputError(f"{source}: {key} is not a setting{hint}")
    layer = _expand_shorthands(table)
    try:
        settings = convert_layer(layer, Settings)
        convert_layer(layer, HostSettings)
        msgspec.convert(layer.get("workflow", ""), str)
    except msgspec.ValidationError as error:
        raise InvalidInputError(f"{source}: {str(error).replace('$.', '')}") from error
    validate_gates(settings.gates, source)

    # Selecting an external agent gives it the user's credentials. That is recorded as a host setting, so that it
    # takes effect only in a trusted layer.
    model_ids = {model for fallbacks in layer.get("models", {}).values() for model in fallbacks}
    agents: SettingsLayer = {name: {} for name in AGENT_PRESETS if AGENT_MODEL_PREFIX + name in model_ids}
    return merge_layers({"agents": agents}, layer) if agents else layer


def _expand_shorthands(table: dict[str, Any]) -> SettingsLayer:
    """Return a copy of `table` in canonical form: `model` becomes `models.default`, a string becomes a list."""
    layer = dict(table)
    if "model" in layer:
        model = layer.pop("model")
        layer = merge_layers(layer, {"models": {"default": model}})
    if isinstance(layer.get("effort"), str):
        layer["effort"] = {"default": layer["effort"]}
    if isinstance(layer.get("gates"), str | list | tuple):
        layer["gates"] = {"test": layer["gates"]}
    for name in ("gates", "models"):
        if isinstance(layer.get(name), dict):
            layer[name] = {
                key: [value] if isinstance(value, str) and key != "serve" else value
                for key, value in layer[name].items()
            }
    return layer


def parse_assignments(assignments: Iterable[str]) -> SettingsLayer:
    """Return the layer for `--set KEY=VALUE` arguments. A value that is not valid TOML is a string."""
    tables = []
    for assignment in assignments:
        key, separator, value = assignment.partition("=")
        if not separator:
            raise InvalidInputError(f"--set {assignment}: expected key=value")
        try:
            tables.append(parse_toml(assignment, "--set"))
        except InvalidInputError:
            tables.append(parse_toml(f"{key}={msgspec.json.encode(value).decode()}", "--set"))
    return merge_layers(*(parse_layer(table, "--set") for table in tables))


def merge_layers(*layers: SettingsLayer) -> SettingsLayer:
    """Merge `layers` recursively. Later values take precedence, except that sandbox grants are concatenated."""
    merged: SettingsLayer = {}
    for layer in layers:
        for key, value in layer.items():
            previous = merged.get(key)
            if not (isinstance(previous, dict) and isinstance(value, dict)):
                merged[key] = value
                continue
            merged[key] = merge_layers(previous, value)
            if key == "sandbox":
                for name in SANDBOX_GRANT_KEYS:
                    if name in previous and name in value:
                        merged[key][name] = list(dict.fromkeys([*previous[name], *value[name]]))
    return merged


def filter_layer(layer: SettingsLayer, settings_type: type[Settings | HostSettings]) -> SettingsLayer:
    """Return the entries of `layer` that belong to `settings_type`."""
    return {key: value for key, value in layer.items() if key in settings_type.__struct_encode_fields__}


def convert_layer[T: (Settings, HostSettings)](layer: SettingsLayer, settings_type: type[T]) -> T:
    """Return the `settings_type` instance for `layer`. Raises msgspec.ValidationError if a value is invalid."""
    return msgspec.convert(filter_layer(layer, settings_type), settings_type)
