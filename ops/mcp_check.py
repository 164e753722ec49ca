"""Starts the MCP servers as a run would, for `shipfold doctor`."""

import os
import tempfile
from pathlib import Path

from shipfold.actors.agent.mcp.catalog import check_tool_counts
from shipfold.actors.agent.mcp.connection import open_connections
from shipfold.actors.agent.mcp.process import ServerEnvironment
from shipfold.actors.git.cli import run_git
from shipfold.actors.host_config import HostSettings
from shipfold.actors.secrets.inventory import build_redactor
from shipfold.ops.paths import get_home_directory


async def count_server_tools(host_settings: HostSettings, root: Path | None) -> dict[str, int]:
    """Return the tool count of each enabled server. Raises McpServerError if one does not start.

    Stdio servers run in a temporary copy of the tracked files of the repository `root`, without its setup.
    """
    servers = {name: server for name, server in host_settings.mcp.items() if server.roles}
    redactor = await build_redactor(host_settings, str(root or ""))
    home_directory = get_home_directory().resolve()
    with tempfile.TemporaryDirectory(dir=home_directory) as directory_name, open(os.devnull) as unused_lock:
        directory = Path(directory_name)
        work_tree = directory / "tree"
        await run_git(directory, "init", "--quiet", str(work_tree))
        if root and any(server.command for server in servers.values()):
            await run_git(root, "checkout-index", "--all", f"--prefix={work_tree}/")
        environment = ServerEnvironment(
            host_settings.sandbox, home_directory, work_tree, root, directory, directory, unused_lock.fileno()
        )
        async with open_connections(servers, environment, redactor) as connections:
            check_tool_counts(connections.values())
            return {name: len(connection.tools) for name, connection in connections.items()}
