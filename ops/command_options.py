"""The click options and decorators that several commands share."""

import sys
from collections.abc import Awaitable, Callable
from functools import partial, wraps
from pathlib import Path
from typing import Any

import click
lazy import anyio

from shipfold.ops.exit_status import EXIT_SUCCESS

json_option = click.option("--json", "as_json", is_flag=True, help="Print only JSON on stdout.")
detach_option = click.option("--detach", is_flag=True, help="Run in the background, and print the run id.")
repo_option = click.option(
    "--repo", type=click.Path(path_type=Path), default=".", help="The repository (default: the current directory)."
)
remote_option = click.option("--remote", default="", metavar="NAME", help="The git remote (default: origin).")
into_option = click.option(
    "--into", "target_branch", default="", metavar="BRANCH", help="The target (default: the run's base branch)."
)
rounds_option = click.option(
    "--rounds",
    "extra_rounds",
    type=click.IntRange(0),
    default=0,
    metavar="N",
    help="Raise every round cap by N.",
)
run_argument = click.argument("id_prefix", metavar="RUN")
optional_run_argument = click.argument("id_prefix", metavar="[RUN]", required=False)


def wrap_async_command(handler: Callable[..., Awaitable[int | None]]) -> Callable[..., None]:
    """Adapt the async function `handler` to click. Its return value, if any, becomes the exit status."""

    @wraps(handler)
    def run_handler(**options: Any) -> None:
        sys.exit(anyio.run(partial(handler, **options)) or EXIT_SUCCESS)

    return run_handler
