"""The MCP tools that one role is offered, with names that every provider accepts."""

from collections.abc import Iterable
from typing import Any

from msgspec import Struct

from shipfold.actors.agent.mcp.connection import McpConnection, McpServerError
from shipfold.actors.agent.mcp.schema import build_identifier
from shipfold.actors.mcp_config import MCP_TOOL_PREFIX
from shipfold.events.limits import MAX_MCP_TOOLS
from shipfold.events.value_objects import ROLES, Role

_MAX_NAME_LENGTH = 48  # Providers allow 64 characters, and an external agent adds a prefix.


class CatalogEntry(Struct, frozen=True):
    """One tool of a server. A task stores its entries in a blob, so the field names never change."""

    name: str
    server_name: str
    original_name: str
    description: str
    input_schema: dict[str, Any]
    is_read_only: bool
    is_idempotent: bool


def check_tool_counts(connections: Iterable[McpConnection]) -> None:
    """Raise McpServerError if `connections` offer any role more than MAX_MCP_TOOLS tools."""
    connections = list(connections)
    for role in ROLES:
        counts = {entry.name: len(entry.tools) for entry in connections if role in entry.server.roles}
        if sum(counts.values()) > MAX_MCP_TOOLS:
            listing = ", ".join(f"{name} has {count}" for name, count in counts.items())
            raise McpServerError(
                f"the MCP servers of the {role} exceed the limit of {MAX_MCP_TOOLS} tools ({listing}): "
                "select fewer with mcp.NAME.tools"
            )


def build_catalog(connections: Iterable[McpConnection], role: Role) -> list[CatalogEntry]:
    """Return an entry for each tool of the `connections` that serve `role`."""
    entries: dict[str, CatalogEntry] = {}
    for connection in connections:
        if role not in connection.server.roles:
            continue
        for tool in connection.tools:
            name = build_identifier(f"{MCP_TOOL_PREFIX}{connection.name}__{tool.name}", _MAX_NAME_LENGTH, entries)
            entries[name] = CatalogEntry(
                name=name,
                server_name=connection.name,
                original_name=tool.name,
                description=tool.description or tool.title or tool.name,
                input_schema=tool.input_schema,
                is_read_only=bool(tool.annotations and tool.annotations.read_only_hint),
                is_idempotent=bool(tool.annotations and tool.annotations.idempotent_hint),
            )
    return list(entries.values())
