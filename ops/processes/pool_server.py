"""Serves the roles of a pool in this process."""

from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from functools import partial

from shipfold.actors.worker import serve_roles
from shipfold.bus.connection import Bus
from shipfold.events.value_objects import Role
from shipfold.ops import bootstrap, notifications
from shipfold.ops.runs.create import build_start_event
from shipfold.ops.settings.config import SettingsLayer
from shipfold.ops.telemetry import exporter


@asynccontextmanager
async def serve_pool(
    bus: Bus, roles: Iterable[Role], pool: str, flags: SettingsLayer | None = None
) -> AsyncIterator[None]:
    """Serve `roles` in `pool`, with the host settings in `flags`, until the context exits.

    For a shared pool, also process run requests, export telemetry and send notifications.
    """
    host = bootstrap.create_host(flags)
    if bootstrap.is_private_pool(pool):
        async with serve_roles(bus, host, roles, pool, None):
            yield
    else:
        async with (
            exporter.export_pool_telemetry(bus, pool),
            notifications.serve_notifications(bus, host),
            serve_roles(bus, host, roles, pool, partial(build_start_event, bus, host)),
        ):
            yield
