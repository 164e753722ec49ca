"""Runs the dashboard's HTTP server on the loopback interface."""

import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import override

import anyio
import uvicorn

from shipfold.actors.concurrency import unwrap_exception_group
from shipfold.bus.connection import Bus
from shipfold.events.errors import InvalidInputError
from shipfold.ops.dashboard import auth
from shipfold.ops.dashboard.routes import Dashboard
from shipfold.ops.paths import get_home_directory

LISTEN_ADDRESS = "127.0.0.1"
DEFAULT_PORT = 7447


class _EmbeddedServer(uvicorn.Server):
    """A uvicorn server that leaves signal handling to its caller."""

    @override
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


@asynccontextmanager
async def serve_dashboard(bus: Bus, port: int | None) -> AsyncIterator[str]:
    """Serve the dashboard on `port` until the context exits. Yield its URL, which contains the access token."""
    token = auth.load_or_create_token(get_home_directory() / "ui.token")
    dashboard = Dashboard(bus, f"/{token}")
    app = auth.require_authentication(dashboard.create_app(), token)
    config = uvicorn.Config(app, lifespan="off", ws="none", log_level="error", timeout_graceful_shutdown=3)
    server = _EmbeddedServer(config)
    with _create_listener(port) as listener, unwrap_exception_group():
        async with anyio.create_task_group() as task_group:
            task_group.start_soon(server.serve, [listener])
            try:
                yield f"http://{LISTEN_ADDRESS}:{listener.getsockname()[1]}/{token}/"
            finally:
                dashboard.is_closing = True
                server.should_exit = True


def _create_listener(port: int | None) -> socket.socket:
    """Listen on `port`, or raise InvalidInputError. If it is None, use DEFAULT_PORT or else any free port."""
    try:
        return socket.create_server((LISTEN_ADDRESS, DEFAULT_PORT if port is None else port))
    except OSError as error:
        if port is None:
            return _create_listener(0)
        raise InvalidInputError(
            f"cannot listen on port {port} ({error.strerror}): choose another with --port"
        ) from error
