"""Defines the flags that several commands share, and converts their values to a settings layer."""

from collections.abc import Callable
from typing import Any, Protocol

import click

# `--help` needs only the flag definitions.
lazy from shipfold.actors.sandbox.toolchains import find_command_dependencies
lazy from shipfold.ops.settings.config import merge_layers, parse_assignments, parse_layer

# The settings that have a flag of the same name.
_SETTING_KEYS = ("approve_plan", "autonomous", "gates", "model", "budget", "jobs", "api_base", "tolerate_red_base")


class _CommandDecorator(Protocol):
    def __call__[F: Callable[..., Any]](self, command: F, /) -> F: ...


def _combine_decorators(*decorators: Callable[[Any], Any]) -> _CommandDecorator:
    def decorate_command[F: Callable[..., Any]](command: F) -> F:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate_command


add_host_flags = _combine_decorators(
    click.option("--api-base", metavar="URL", help="Send model calls to this server."),
    click.option("--no-sandbox", is_flag=True, help="Run agents' commands with your full permissions."),
    click.option("--set", "pairs", multiple=True, metavar="KEY=VALUE", help="Any setting of shipfold.toml."),
)

add_setting_flags = _combine_decorators(
    click.option("--gate", "gates", multiple=True, metavar="CMD", help="A test command that the work must pass."),
    click.option("--model", metavar="ID", help="The litellm model id for every role."),
    click.option("--budget", type=float, metavar="USD", help="The maximum cost of the run (default 20)."),
    click.option("--jobs", type=int, metavar="N", help="The maximum number of concurrent slices (default 4)."),
    click.option(
        "--tolerate-red-base", is_flag=True, default=None, help="Tolerate tests that already fail on the base."
    ),
    add_host_flags,
)

add_attach_flag = click.option(
    "--attach", "attached_paths", multiple=True, metavar="FILE", help="A file that agents receive with the spec."
)

add_request_flags = _combine_decorators(
    click.argument("specs", nargs=-1, metavar="[SPEC]..."),
    click.option("-m", "--message", "messages", multiple=True, metavar="TEXT", help="The request, as text."),
    add_attach_flag,
    click.option(
        "--repo", default=".", metavar="PATH", help="A repository, its URL, or an empty or new directory."
    ),
    click.option("--base", metavar="REF", help="The commit to build on (default HEAD)."),
    click.option("--workflow", metavar="NAME|FILE", help="The workflow to run (default slices)."),
    click.option(
        "--from", "follows", metavar="RUN", help="Build on an earlier run, whose criteria must still be met."
    ),
    click.option(
        "--acceptance", multiple=True, metavar="PATH[=DEST]", help="Acceptance tests, restored before each gate."
    ),
    click.option("--hide-acceptance", is_flag=True, help="Hide the acceptance tests from every agent."),
    click.option(
        "--approve-plan", is_flag=True, default=None, help="Request approval of the plan before building."
    ),
    click.option(
        "--autonomous",
        is_flag=True,
        default=None,
        help="Decide without user input where possible, and merge if all checks pass and the base is unchanged.",
    ),
    click.option(
        "--ship",
        multiple=True,
        type=click.Choice(["branch", "merge", "squash", "push", "pr", "issues"]),
        help="A publication step to run after delivery (default: only create the local branch).",
    ),
    add_setting_flags,
)


def build_flag_layer(options: dict[str, Any]) -> dict[str, Any]:
    """Return the settings layer for a command's parsed `options`. `--set` takes precedence over other flags."""
    table = {name: options[name] for name in _SETTING_KEYS if options.get(name) not in (None, ())}
    if publish_steps := options.get("ship"):
        table["ship"] = {"ways": [step for step in publish_steps if step != "branch"]}
    if options.get("no_sandbox"):
        table["sandbox"] = {"enabled": False}
    if toolchain_paths := find_command_dependencies(options.get("gates", ())):
        table.setdefault("sandbox", {})["read"] = toolchain_paths
    return merge_layers(parse_layer(table, "the command line"), parse_assignments(options.get("pairs", ())))
