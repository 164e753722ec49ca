"""Describes the host settings that a run requires, for the log, and finds those that a host lacks.

A requirement maps a setting's dotted name to digests of its value. With no digest, any value satisfies it.
Requirements only ever make a host refuse work, so a forged one grants nothing.
"""

import json
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any

from shipfold.actors.host_config import HostSettings
from shipfold.actors.llm.provider_config import resolve_endpoint
from shipfold.actors.sandbox import toolchains
from shipfold.events.settings import HostRequirements, Settings
from shipfold.events.value_objects import compute_digest
from shipfold.events.workflow import Workflow
from shipfold.ops.settings import config
from shipfold.ops.settings.config import SettingsLayer
from shipfold.projections.state.workflow_index import WorkflowIndex

# These describe the machine and not the run, or their absence only withholds an action.
_OPTIONAL_PREFIXES = (
    "nats_server",
    "chromium",
    "silence_seconds",
    "reply_seconds",
    "sandbox.backend",
    "notify",
    "deploy",
    "ship.ways",
)
VARIABLE_PREFIX = "$"  # Marks a granted environment variable, which must be set.
# Only these are hashed. Any other value may be a password, which could be guessed from its digest.
_HASHED_PREFIXES = ("api_base", "endpoints", "sandbox", "fetch_allow", "ship")


def describe_layer(layer: SettingsLayer, gate_commands: Iterable[str] = ()) -> HostRequirements:
    """Return a requirement for each host setting in `layer`, which holds the settings of one run.

    Read grants that were derived from `gate_commands` are omitted: they are this host's toolchain paths.
    """
    values = dict(_flatten_table(config.filter_layer(layer, HostSettings)))
    derived_paths = toolchains.find_command_dependencies(gate_commands)
    if paths := [path for path in values.pop("sandbox.read", ()) if path not in derived_paths]:
        values["sandbox.read"] = paths
    return {
        name: _hash_value(name, value)
        for name, value in values.items()
        if not _has_prefix(name, _OPTIONAL_PREFIXES)
    }


def describe_defaults(host: HostSettings, run_layer: SettingsLayer, models: Iterable[str]) -> HostRequirements:
    """Return requirements for the values that the run inherits from the user's file or from the environment."""
    requirements: HostRequirements = {}
    if not host.sandbox.network:
        requirements["sandbox.network"] = _hash_value("sandbox.network", False)
    for variable in run_layer.get("sandbox", {}).get("env", ()):
        if variable in os.environ:
            requirements[VARIABLE_PREFIX + variable] = ()
    if "api_base" not in run_layer:
        for model in models:
            if resolve_endpoint(model, host).api_base:
                requirements[_format_endpoint_name(model)] = ()
    return requirements


def list_models(settings: Settings, workflow: Workflow) -> list[str]:
    """Return the id of every model that a run with these settings may call."""
    models = [model for fallbacks in settings.models.values() for model in fallbacks]
    for stage in WorkflowIndex(workflow).stages.values():
        if stage.model not in ("", "second", *settings.models):
            models.append(stage.model)
    return list(dict.fromkeys(models))


def find_missing(
    requirements: HostRequirements, run_layer: SettingsLayer, effective_layer: SettingsLayer
) -> tuple[str, ...]:
    """Return the names in `requirements` that this host does not satisfy.

    Any value in `run_layer` satisfies one, because the user supplied it for this run. A value from
    elsewhere in `effective_layer` must match the digests.
    """
    supplied = dict(_flatten_table(run_layer))
    effective = dict(_flatten_table(effective_layer))
    host = config.convert_layer(effective_layer, HostSettings)
    missing_names = []
    for name, digests in requirements.items():
        if name in supplied:
            continue
        if name.startswith(VARIABLE_PREFIX):
            is_satisfied = name.removeprefix(VARIABLE_PREFIX) in os.environ
        elif not digests and (model := _parse_endpoint_name(name)):
            is_satisfied = "api_base" in supplied or bool(resolve_endpoint(model, host).api_base)
        else:
            is_satisfied = name in effective and set(digests) <= set(_hash_value(name, effective[name]))
        if not is_satisfied:
            missing_names.append(name)
    return tuple(missing_names)


def format_flags(names: tuple[str, ...]) -> str:
    """Return the command-line flags that supply the settings in `names`, with placeholders for the values."""
    flags = []
    for name in names:
        if name == "api_base" or _parse_endpoint_name(name):
            flags.append("--api-base URL")
        elif name == "sandbox.network":
            flags.append("--set sandbox.network=false")
        else:
            flags.append(f"--set '{name}=VALUE'")
    return " ".join(dict.fromkeys(flags))


def _flatten_table(table: SettingsLayer, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        name = prefix + (key if re.fullmatch(r"[\w-]+", key, re.ASCII) else json.dumps(key))
        if isinstance(value, dict):
            yield from _flatten_table(value, f"{name}.")
        else:
            yield name, value


def _has_prefix(name: str, prefixes: tuple[str, ...]) -> bool:
    return any(name == prefix or name.startswith(f"{prefix}.") for prefix in prefixes)


def _hash_value(name: str, value: Any) -> tuple[str, ...]:
    """Return one digest for each element of a list, so that a host with additional grants satisfies it."""
    if not _has_prefix(name, _HASHED_PREFIXES):
        return ()
    if name.endswith("api_base"):
        # Only the host and port: the login, path and query may hold a password.
        value = value.partition("://")[2].partition("/")[0].partition("?")[0].rpartition("@")[2]
    elements = value if isinstance(value, list | tuple) else [value]
    return tuple(compute_digest(name, json.dumps(element)) for element in elements)


def _format_endpoint_name(model: str) -> str:
    return next(_flatten_table({"endpoints": {model: {"api_base": ""}}}))[0]


def _parse_endpoint_name(name: str) -> str | None:
    match = re.fullmatch(r'endpoints\."?(.+?)"?\.api_base', name)
    return match[1] if match else None
