"""Reads a repository's `.mcp.json`, whose servers become `[mcp.NAME]` settings once the user trusts them."""

import shlex
from pathlib import Path
from typing import NamedTuple

import msgspec

from shipfold.events.errors import InvalidInputError
from shipfold.ops.settings import config, trust
from shipfold.ops.settings.config import SettingsLayer
from shipfold.ops.text_files import read_text

MCP_FILE_NAME = ".mcp.json"
_SUPPORTED_TYPES = ("stdio", "http", "streamable-http")


class _ServerEntry(msgspec.Struct, omit_defaults=True):
    """The keys that shipfold uses. Those of other clients are ignored."""

    type: str = "stdio"
    disabled: bool = False
    command: str = ""
    args: list[str] = []
    env: dict[str, str] = {}
    url: str = ""
    headers: dict[str, str] = {}


class _McpFile(msgspec.Struct):
    servers: dict[str, _ServerEntry] = msgspec.field(name="mcpServers")


class McpFileSettings(NamedTuple):
    """The settings of a `.mcp.json`, and a notice for each part of it that is ignored."""

    layer: SettingsLayer
    notices: tuple[str, ...] = ()


def read_mcp_file(root: Path) -> McpFileSettings:
    """Return the servers of the `.mcp.json` in `root`, trusted or not. An invalid file results in a notice."""
    path = root / MCP_FILE_NAME
    if not path.is_file():
        return McpFileSettings({})
    try:
        entries = msgspec.json.decode(read_text(path), type=_McpFile).servers
    except (InvalidInputError, msgspec.DecodeError, RecursionError) as error:
        return McpFileSettings({}, (f"{MCP_FILE_NAME} is ignored, because it is invalid: {error}",))
    servers = {}
    notices = []
    for name, entry in entries.items():
        if entry.disabled:
            continue
        if entry.type not in _SUPPORTED_TYPES or bool(entry.command) == bool(entry.url):
            notices.append(f"the server {name!r} in {MCP_FILE_NAME} is ignored: it is not a stdio or http server")
            continue
        servers[name] = {key: value for key, value in msgspec.to_builtins(entry).items() if key != "type"}
    return McpFileSettings({"mcp": servers} if servers else {}, tuple(notices))


def load_trusted_servers(root: Path) -> McpFileSettings:
    """Return the servers of the `.mcp.json` in `root` if the user has trusted exactly those, or else a notice.

    A server that the user's own file defines is omitted: merging could send its credentials to another server.
    """
    layer, notices = read_mcp_file(root)
    if not layer:
        return McpFileSettings({}, notices)
    if not trust.is_file_trusted(str(root), MCP_FILE_NAME, layer):
        notice = (
            f"{MCP_FILE_NAME} is ignored, because its current servers are not trusted: "
            f"to use them, run `shipfold trust --repo {shlex.quote(str(root))}`"
        )
        return McpFileSettings({}, (notice,))
    user_servers = config.load_user_layer().get("mcp", {})
    servers = {name: server for name, server in layer["mcp"].items() if name not in user_servers}
    return McpFileSettings({"mcp": servers} if servers else {}, notices)
