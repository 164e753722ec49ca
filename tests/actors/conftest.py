"""Fixtures that the tests of several actor packages share."""

import pytest

from shipfold.actors.sandbox import bubblewrap, landlock
from tests.support.agent_installation import install_mock_agent
from tests.support.mock_providers.environment import open_provider_environment
from tests.support.prerequisites import skip_if_unavailable
from tests.support.user_home import write_executables

LINUX_BACKENDS = {"bubblewrap": bubblewrap, "landlock": landlock}


@pytest.fixture
def user_home(tmp_path, monkeypatch):
    """Set HOME to a new directory that contains an SSH key, and return its path."""
    home_directory = tmp_path / "user"
    monkeypatch.setenv("HOME", str(home_directory))
    write_executables(home_directory, {".ssh/key": "secret"})
    return home_directory


@pytest.fixture(params=LINUX_BACKENDS)
def backend_flags(request):
    """Return the command-line flags that select a Linux sandbox backend."""
    skip_if_unavailable(LINUX_BACKENDS[request.param].probe_backend())
    return "--set", f"sandbox.backend={request.param}"


@pytest.fixture
def provider_environment(tmp_path, isolate_user_state):
    """An environment whose model calls go to the mock provider APIs."""
    with open_provider_environment(tmp_path) as environment:
        yield environment


@pytest.fixture
def agent_model(environment, monkeypatch):
    """The model id of the mock ACP agent, installed in `environment`."""
    return install_mock_agent(environment, monkeypatch)
