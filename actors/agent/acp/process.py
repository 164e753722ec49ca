"""Starts an external agent in the sandbox, with a separate home directory for each task.

The settings files in that directory are copies, so nothing that the agent writes is executed outside the sandbox.
"""

import os
import shutil
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from shipfold.actors import safe_files
from shipfold.actors.agent.acp.agent_config import resolve_agent_config
from shipfold.actors.agent.acp.provider_hosts import find_provider_addresses
from shipfold.actors.host_config import AGENT_MODEL_PREFIX, HostSettings
from shipfold.actors.network_addresses import LOCALHOST, Address
from shipfold.actors.sandbox.agent_presets import AGENT_PRESETS
from shipfold.actors.sandbox.command import RunningCommand
from shipfold.actors.workspace.workspace import Workspace
from shipfold.events.value_objects import compute_digest


def get_agent_home(run_directory: Path, task_id: str, model: str) -> Path:
    """Return the agent's home directory. It outlives the workspace, since the agent stores its session there."""
    return run_directory / "agents" / compute_digest(task_id, model)


def remove_agent_home(agent_home: Path) -> None:
    if os.path.lexists(agent_home):
        safe_files.remove_path(agent_home)


@asynccontextmanager
async def launch_agent(
    model: str, host_settings: HostSettings, workspace: Workspace, agent_home: Path, mcp_port: int
) -> AsyncIterator[RunningCommand]:
    """Run the agent `model` in `workspace`, with access to `mcp_port` on the host's loopback interface.

    Raises HaltError if the agent is not installed or `host_settings` does not allow it.
    """
    agent = resolve_agent_config(model, host_settings)
    preset = AGENT_PRESETS.get(model.removeprefix(AGENT_MODEL_PREFIX))
    writable_logins = _resolve_login_files(agent.logins)
    logins = writable_logins | _resolve_login_files(preset.read_only_logins if preset else ())
    if not agent_home.exists():  # An existing directory is never written to: it may contain the agent's symlinks.
        _create_agent_home(agent_home, agent.settings, logins)
    env = {name: os.environ[name] for name in agent.env if name in os.environ}
    if preset:
        env |= preset.variables
        if preset.temp_directory_variable:
            env[preset.temp_directory_variable] = str(workspace.temp_directory)
    env["HOME"] = str(agent_home)
    async with workspace.start_command(
        agent.command,
        use_pipes=True,
        env=env,
        read_paths=list(logins.values()),
        write_paths=[agent_home, *writable_logins.values()],
        allowed_addresses=[Address(LOCALHOST, mcp_port), *find_provider_addresses(agent, preset)],
    ) as command:
        yield command


def _resolve_login_files(names: tuple[str, ...]) -> dict[str, Path]:
    """Return the real path of each of `names` that is a file in the user's home directory."""
    return {name: (Path.home() / name).resolve() for name in names if (Path.home() / name).is_file()}


def _create_agent_home(agent_home: Path, settings_names: tuple[str, ...], logins: dict[str, Path]) -> None:
    """Create `agent_home` with copies of the user's settings files and symlinks to `logins`."""
    agent_home.mkdir(parents=True, mode=0o700)
    for name in (*settings_names, *logins):
        destination = agent_home / name
        destination.parent.mkdir(parents=True, exist_ok=True)
        if name in logins:  # Not copied, because refreshing a token can invalidate the previous one.
            destination.symlink_to(logins[name])
        elif (Path.home() / name).is_file():
            shutil.copyfile(Path.home() / name, destination)
