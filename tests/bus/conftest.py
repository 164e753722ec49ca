"""Fixtures for the tests of the bus."""

import pytest

from shipfold.bus.server import EmbeddedServer
from shipfold.ops.paths import get_home_directory


@pytest.fixture
def embedded_server():
    """A handle on the server that `bootstrap.open_bus` starts."""
    return EmbeddedServer(get_home_directory() / "nats")
