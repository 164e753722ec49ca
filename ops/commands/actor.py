"""Defines the `shipfold actor` command and its options."""

from collections.abc import Sequence
from typing import Any, override
lazy import logging

import click

from shipfold.ops.command_options import wrap_async_command
from shipfold.ops.settings.flags import add_host_flags, build_flag_layer
lazy from shipfold.events.value_objects import ROLES, Role
lazy from shipfold.ops import bootstrap
lazy from shipfold.ops.processes.pool_server import serve_pool
lazy from shipfold.ops.processes.signals import wait_for_termination_signal
lazy from shipfold.ops.terminal import print_progress


class _RoleChoice(click.Choice[str]):
    """A choice of ROLES that imports them on first use, so that `shipfold --help` does not import msgspec."""

    def __init__(self) -> None:
        self.case_sensitive = True

    @property
    @override
    def choices(self) -> Sequence[str]:  # type: ignore[override]
        return ROLES


@click.command("actor")
@click.argument("roles", nargs=-1, required=True, type=_RoleChoice(), metavar="ROLE...")
@click.option("--pool", default="default", help="The pool to serve.")
@add_host_flags
@wrap_async_command
async def command(roles: tuple[Role, ...], pool: str, **options: Any) -> None:
    """Serve roles in this process, until SIGINT or SIGTERM.

    The roles are planner, implementer, verifier, reviewer and postmortem.
    """
    _configure_logging()
    unique_roles = dict.fromkeys(roles)
    async with bootstrap.open_bus() as bus, serve_pool(bus, unique_roles, pool, build_flag_layer(options)):
        print_progress(f"serving {', '.join(roles)} in the pool {pool}")
        await wait_for_termination_signal()


def _configure_logging() -> None:
    """Write shipfold's log records of level INFO and above to stderr, with timestamps."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    logger = logging.getLogger("shipfold")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
