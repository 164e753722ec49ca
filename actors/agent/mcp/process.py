"""Starts a stdio server in a sandbox of its own, which has the work tree and only that server's grants."""

import os
import shlex
import shutil
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import anyio
from msgspec.structs import replace

from shipfold.actors import safe_files
from shipfold.actors.host_config import SandboxSettings
from shipfold.actors.mcp_config import McpServerSettings
from shipfold.actors.sandbox import toolchains
from shipfold.actors.sandbox.command import RunningCommand
from shipfold.actors.sandbox.network.allowlist import find_variable_addresses
from shipfold.actors.sandbox.shell import Shell
from shipfold.actors.workspace import environment
from shipfold.events.value_objects import compute_digest


@dataclass(frozen=True)
class ServerEnvironment:
    """What the stdio servers of one work tree have in common."""

    sandbox_settings: SandboxSettings
    shipfold_home: Path
    work_tree: Path
    user_checkout: Path | None
    state_directory: Path  # The parent of each server's home and temporary directories.
    cache_directory: Path  # The parent of each server's download cache.
    lock_descriptor: int
    git_paths: tuple[Path, ...] = ()  # What git reads outside `work_tree`.


@asynccontextmanager
async def launch_server(
    name: str, server: McpServerSettings, server_environment: ServerEnvironment
) -> AsyncIterator[RunningCommand]:
    """Run the command of `server`, whose variables are already expanded, and kill it when the block exits."""
    program = _resolve_program(server.command)
    settings = _build_sandbox_settings(server, program, server_environment.sandbox_settings)
    server_environment.state_directory.mkdir(parents=True, exist_ok=True)
    directory = Path(tempfile.mkdtemp(dir=server_environment.state_directory))
    # An agent can write to its own home directory and caches, so a server that has credentials shares neither.
    paths = environment.WorkspacePaths(
        work_tree=server_environment.work_tree,
        home_directory=directory / "home",
        temp_directory=directory / "tmp",
        cache_directory=server_environment.cache_directory / f"mcp-{compute_digest(name)}",
        user_checkout=server_environment.user_checkout,
    )
    _create_directories(settings, paths)
    policy = environment.build_policy(
        settings, paths, server_environment.shipfold_home, *server_environment.git_paths
    )
    variables = environment.build_variables(settings, paths)
    if Path(program).is_absolute():  # An installed server must not find its interpreter in the project.
        search_path = [Path(entry) for entry in variables["PATH"].split(os.pathsep)]
        host_entries = [
            path for path in search_path if path.is_absolute() and not path.is_relative_to(paths.work_tree)
        ]
        variables["PATH"] = os.pathsep.join(map(str, host_entries))
    variables |= server.env
    shell = Shell(settings, policy, paths.work_tree, server_environment.lock_descriptor)
    try:
        async with shell.start_command(shlex.join([program, *server.args]), variables, use_pipes=True) as command:
            yield command
    finally:
        with anyio.CancelScope(shield=True):
            await shell.aclose()
        safe_files.remove_path(directory)


def _resolve_program(command: str) -> str:
    """Look a bare `command` up on the host, because the sandbox's PATH starts with directories of the project."""
    if command.startswith("~/"):
        return str(Path(command).expanduser())
    if "/" in command:
        return command
    return shutil.which(command) or command


def _build_sandbox_settings(server: McpServerSettings, program: str, base: SandboxSettings) -> SandboxSettings:
    """Return the backend, limits and network mode of `base`, with the grants of `server` instead of its own."""
    read_paths = [*server.read, *toolchains.find_command_dependencies([program])]
    if Path(program).is_absolute() and Path(program).is_file():
        read_paths.append(program)
    hosts = (*server.hosts, *map(str, find_variable_addresses(server.env, server.env)))
    return replace(base, read=tuple(read_paths), write=server.write, env=(), hosts=hosts)


def _create_directories(settings: SandboxSettings, paths: environment.WorkspacePaths) -> None:
    """Create the server's directories, with symlinks in its home directory to the user's granted files."""
    for directory in (paths.home_directory, paths.temp_directory, paths.cache_directory):
        directory.mkdir(parents=True, exist_ok=True)
    for link, target in environment.list_symlinks(settings, paths).items():
        if link.is_relative_to(paths.home_directory) and target.exists() and not link.exists():
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(target)
