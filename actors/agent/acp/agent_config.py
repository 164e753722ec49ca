"""Resolves an external agent's model id to its command and grants on this host."""

import shlex
import shutil

from msgspec.structs import replace

from shipfold.actors.host_config import AGENT_MODEL_PREFIX, AgentSettings, HostSettings
from shipfold.actors.sandbox.agent_presets import AGENT_PRESETS
from shipfold.events.errors import HaltError


def resolve_agent_config(model: str, host_settings: HostSettings) -> AgentSettings:
    """Return the command and grants of the agent `model`. Raises HaltError if it is not allowed or not installed.

    A model id can come from a request or a repository, so only `host_settings` can grant access to anything.
    """
    name = model.removeprefix(AGENT_MODEL_PREFIX)
    preset = AGENT_PRESETS.get(name)
    if host_settings.sandbox.is_offline:
        raise HaltError(f"{model} needs the network, which sandbox.network disables")
    if preset and name not in host_settings.agents:
        raise HaltError(
            f"{model} would run with your login, which only you can allow: "
            f"name it on the command line, or add [agents.{name}] to your user settings",
            f"--set agents.{name}={{}}",
        )
    agent = host_settings.agents.get(name, AgentSettings())
    if preset:
        agent = AgentSettings(
            agent.command or preset.agent.command,
            agent.settings + preset.agent.settings,
            agent.logins + preset.agent.logins,
            agent.env + preset.agent.env,
        )
    if not agent.command:
        return replace(agent, command=name)
    # Resolved on the host, because the sandbox's PATH starts with directories of the project.
    program, _, arguments = agent.command.partition(" ")
    if executable := shutil.which(program):
        return replace(agent, command=f"{shlex.quote(executable)} {arguments}")
    install_hint = f"; install it with: npm install -g {preset.npm_package}" if preset else ""
    raise HaltError(f"{model} needs {program}, which is not on PATH{install_hint}")


def suggest_installed_agent() -> str:
    """Return instructions for using an agent that is on PATH, or an empty string if none is."""
    for name, preset in AGENT_PRESETS.items():
        if shutil.which(preset.agent.command.split()[0]):
            return f"To use your login to {name} instead, pass --model {AGENT_MODEL_PREFIX}{name}"
    for name, preset in AGENT_PRESETS.items():
        if shutil.which(name):
            return (
                f"To use your login to {name} instead, run npm install -g {preset.npm_package} "
                f"and pass --model {AGENT_MODEL_PREFIX}{name}"
            )
    return ""
