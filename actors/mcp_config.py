"""The `[mcp.NAME]` host setting, and the expansion of environment variables in its values."""

import os
import re

from msgspec import Struct, field
from msgspec.structs import replace

from shipfold.actors.network_addresses import parse_authority
from shipfold.events.errors import InvalidInputError
from shipfold.events.settings import PositiveFloat
from shipfold.events.value_objects import Role

MCP_TOOL_PREFIX = "mcp__"

_VARIABLE_REFERENCE = re.compile(r"\$\{(?P<name>[A-Za-z_]\w*)(?::-(?P<default>[^}]*))?\}", re.ASCII)


class McpServerSettings(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """One MCP server: a `command` for stdio, or a `url` for streamable HTTP."""

    command: str = ""
    args: tuple[str, ...] = ()
    env: dict[str, str] = field(default_factory=dict)
    read: tuple[str, ...] = ()
    write: tuple[str, ...] = ()
    hosts: tuple[str, ...] = ()
    url: str = ""
    headers: dict[str, str] = field(default_factory=dict)
    roles: tuple[Role, ...] = ("planner", "implementer")  # An empty list disables the server.
    tools: tuple[str, ...] | None = None  # The server's names of the tools to offer. None selects all.
    start_seconds: PositiveFloat = 120.0
    call_seconds: PositiveFloat = 120.0

    def __post_init__(self) -> None:
        for authority in self.hosts:
            parse_authority(authority)

    def list_variable_names(self) -> list[str]:
        """Return the names of the environment variables that the values refer to."""
        values = (self.command, *self.args, *self.env.values(), self.url, *self.headers.values())
        return [match["name"] for value in values for match in _VARIABLE_REFERENCE.finditer(value)]


def expand_variables(text: str, *, is_strict: bool = True) -> str:
    """Return `text` with each `${NAME}` and `${NAME:-default}` replaced from the environment.

    An unset variable without a default raises InvalidInputError if `is_strict`, and is otherwise empty.
    """

    def get_value(match: re.Match[str]) -> str:
        name = match["name"]
        if match["default"] is not None:
            return os.environ.get(name) or match["default"]
        if is_strict and name not in os.environ:
            raise InvalidInputError(f"the environment variable {name} is not set")
        return os.environ.get(name, "")

    return _VARIABLE_REFERENCE.sub(get_value, text)


def expand_server_settings(server: McpServerSettings, *, is_strict: bool = True) -> McpServerSettings:
    """Return `server` with `expand_variables` applied to its command, arguments, variables, URL and headers."""
    return replace(
        server,
        command=expand_variables(server.command, is_strict=is_strict),
        args=tuple(expand_variables(argument, is_strict=is_strict) for argument in server.args),
        env={name: expand_variables(value, is_strict=is_strict) for name, value in server.env.items()},
        url=expand_variables(server.url, is_strict=is_strict),
        headers={name: expand_variables(value, is_strict=is_strict) for name, value in server.headers.items()},
    )
