"""Installs the mock ACP agent for a test environment."""

import os
from pathlib import Path

from tests.support import mock_acp_agent

CLAUDE_FILES = {"settings.json": "my settings", ".credentials.json": "my login", "history": "old"}


def install_mock_agent(environment, monkeypatch):
    """Put the mock agent on PATH, also as Claude's, and Claude's files in HOME. Return its model id."""
    bin_directory = environment.directory / "bin"
    claude_directory = environment.directory / "user/.claude"
    bin_directory.mkdir()
    claude_directory.mkdir(parents=True)
    agent_source = Path(mock_acp_agent.__file__).read_text()
    _write_executable(bin_directory / "mock-agent", f"#!/usr/bin/env python\n{agent_source}")
    install_agent_alias(environment, "claude-agent-acp")
    for name, text in CLAUDE_FILES.items():
        (claude_directory / name).write_text(text)
    monkeypatch.setenv("PATH", f"{bin_directory}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("HOME", str(claude_directory.parent))
    user_settings = f'sandbox.hosts = ["localhost:{environment.model.server_port}"]\n'
    (environment.directory / "user.toml").write_text(user_settings)
    return f"agent:mock-agent {environment.model.url}"


def install_agent_alias(environment, program_name):
    """Install a program called `program_name` that runs the mock agent."""
    script = f"#!/bin/sh\nexec mock-agent {environment.model.url}\n"
    _write_executable(environment.directory / "bin" / program_name, script)


def _write_executable(path, text):
    path.write_text(text)
    path.chmod(0o755)
