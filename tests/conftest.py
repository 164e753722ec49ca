"""Fixtures for all tests."""

import os
import sys
from pathlib import Path

import pytest

from tests.support.environment import Environment
from tests.support.mock_llm import MockLlmServer, serve_in_thread


@pytest.fixture(autouse=True)
def isolate_user_state(tmp_path, monkeypatch):
    """Isolate the test from the developer's API keys, settings, NATS server and runs."""
    for name in list(os.environ):
        if name.endswith(("_API_KEY", "_API_BASE", "_BASE_URL")) or name.startswith(("OTEL_", "NATS_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("SHIPFOLD_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("SHIPFOLD_CONFIG", str(tmp_path / "user.toml"))
    monkeypatch.setenv("PATH", os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def environment(tmp_path):
    """An Environment in `tmp_path`, with a running mock model server."""
    with serve_in_thread(MockLlmServer(None)) as model:
        yield Environment(tmp_path, model)
