"""Parses setups: named lists of `shipfold run` flags."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

import click

from shipfold.events.errors import InvalidInputError
from shipfold.ops.commands.run import command as run_command
from shipfold.ops.settings import config
from shipfold.ops.settings.flags import build_flag_layer
from shipfold.ops.workflows import loader

BASELINE_NAME = "bare"
BASELINE_WORKFLOW_PATH = Path(__file__).with_name("bare.toml")
# The parameters of `shipfold run` that the scorer or the task determines.
RESERVED_PARAMETERS = ("specs", "messages", "repo", "base", "follows", "gates", "detach", "no_sandbox")


@dataclass(frozen=True)
class Setup:
    name: str
    flags: tuple[str, ...]
    budget: float
    is_baseline: bool
    cache_key: str  # The effective settings and workflow, so that a changed setup never reuses old results.


def parse_setups(definitions, default_budget, *, include_baseline):
    """Return a Setup for each NAME=FLAGS in `definitions`. Raise InvalidInputError if any is invalid.

    With `include_baseline`, prepend a baseline that has the first setup's models and limits, unless one exists.
    """
    setups_by_name = {}
    for definition in definitions or ["default="]:
        name, separator, flags = definition.partition("=")
        if not separator or not re.fullmatch(r"\w[\w.-]{0,63}", name) or name in setups_by_name:
            raise InvalidInputError(f"invalid --setup {definition}: expected NAME=FLAGS with a unique name")
        try:
            setups_by_name[name] = _build_setup(name, ["--budget", default_budget, *shlex.split(flags)])
        except click.ClickException as error:
            raise InvalidInputError(f"invalid setup {name}: {error.format_message()}") from error
        except ValueError as error:
            raise InvalidInputError(f"invalid setup {name}: {error}") from error
    if BASELINE_NAME in setups_by_name and not setups_by_name[BASELINE_NAME].is_baseline:
        raise InvalidInputError(
            "the setup name bare is reserved for the baseline: add --workflow bare to that setup, or rename it"
        )
    setups = list(setups_by_name.values())
    if include_baseline and not any(setup.is_baseline for setup in setups):
        setups.insert(0, _build_setup(BASELINE_NAME, [*setups[0].flags, "--workflow", BASELINE_NAME]))
    return setups


def _build_setup(name, flags):
    """Parse `flags` as `shipfold run` does. Raise InvalidInputError if they set a reserved parameter."""
    context = run_command.make_context("run", list(flags))
    options = context.params
    flag_layer = build_flag_layer(options)
    for parameter in run_command.params:
        is_explicit = context.get_parameter_source(parameter.name) is click.core.ParameterSource.COMMANDLINE
        if parameter.name in RESERVED_PARAMETERS and is_explicit and options[parameter.name]:
            raise InvalidInputError(
                f"setup {name} cannot use {parameter.opts[-1]}: the scorer or the task sets it"
            )
    settings = config.merge_layers(config.load_user_layer(), flag_layer)
    workflow_name = options["workflow"] or settings.get("workflow") or loader.DEFAULT_WORKFLOW
    is_baseline = workflow_name == BASELINE_NAME
    if is_baseline:
        workflow_name = str(BASELINE_WORKFLOW_PATH)
        flags = [*_remove_workflow_flags(flags), "--workflow", workflow_name]
        settings.pop("options", None)  # They belong to another workflow.
    cache_key = repr((settings | {"workflow": None}, loader.load_workflow(workflow_name, Path.cwd())))
    return Setup(name, tuple(flags), settings["budget"], is_baseline, cache_key)


def _remove_workflow_flags(flags):
    """Return `flags` without `--workflow` and `--set options...`, in either the `=` or the two-argument form."""
    joined_flags = "".join(f"\0{flag}" for flag in flags)
    return re.sub(r"\0--(workflow[\0=]|set[\0=]options\b)[^\0]*", "", joined_flags).split("\0")[1:]
