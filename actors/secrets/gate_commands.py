"""Passwords in gate commands: the log holds a placeholder, and the host setting `command_secrets` the value."""

import secrets
import shlex
from collections.abc import Iterator, Mapping
from contextlib import suppress
from urllib.parse import unquote

from shipfold.actors.secrets.detection import Secret, Span
from shipfold.actors.secrets.redactor import PLACEHOLDER, format_placeholder


def mask_command(command: str, spans: list[Span], command_secrets: dict[str, str]) -> str:
    """Return `command` with a placeholder for each of `spans`, and add their source text to `command_secrets`."""
    for span in reversed(spans):
        source = command[span.start : span.end]
        name = next((name for name, stored in command_secrets.items() if stored == source), None)
        name = name or f"{span.name}-{secrets.token_hex(3)}"
        command_secrets[name] = source
        command = command[: span.start] + format_placeholder(name) + command[span.end :]
    return command


def unmask_command(command: str, command_secrets: Mapping[str, str]) -> str:
    """Return `command` as the user wrote it."""
    return PLACEHOLDER.sub(lambda match: command_secrets.get(match["name"], match[0]), command)


def find_command_secrets(command_secrets: Mapping[str, str]) -> Iterator[Secret]:
    """Yield each stored password both after shell unquoting and as written in the command."""
    for name, source in command_secrets.items():
        values = [source]
        with suppress(ValueError):  # part of a longer quoted word, so its quotes are literal
            values.append(" ".join(shlex.split(source)))
        for value in values:
            yield Secret(name, value, f"{name.rpartition('-')[0]}=")
            yield Secret(name, value, ":", "@")
            yield Secret(name, unquote(value))
