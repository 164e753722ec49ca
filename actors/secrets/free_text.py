"""Redacts the free text of an event or result before it is encoded. Ids, paths and commands are not changed."""

from typing import Any

from msgspec import Struct
from msgspec.structs import asdict, replace

from shipfold.actors.secrets.redactor import Redactor
from shipfold.events.journal import ModelReplied
from shipfold.events.value_objects import SpecFile

_FREE_TEXT_FIELDS = frozenset(
    ("text", "title", "summary", "reason", "detail", "notes", "memory", "failed", "answers", "causes", "prompt")
)


def redact_fields[T](redactor: Redactor, node: T) -> T:
    """Return `node`, an event or part of one, with the secrets removed from each free-text field."""
    redacted: T = _redact_node(redactor, node, is_free_text=False) if redactor.patterns else node
    return redacted


def _redact_node(redactor: Redactor, node: Any, *, is_free_text: bool) -> Any:
    match node:
        case str() if is_free_text:
            return redactor.redact_text(node)
        case tuple():
            return tuple(_redact_node(redactor, child, is_free_text=is_free_text) for child in node)
        case ModelReplied():  # providers verify its signatures, and its tool calls are executed as recorded
            return node
        case SpecFile() if node.data:
            return replace(node, text=redactor.redact_text(node.text), data=redactor.redact_bytes(node.data))
        case Struct():
            fields = {
                name: _redact_node(redactor, child, is_free_text=stored_name in _FREE_TEXT_FIELDS)
                for (name, child), stored_name in zip(
                    asdict(node).items(), node.__struct_encode_fields__, strict=True
                )
            }
            return replace(node, **fields)
    return node


def redact_user_input[T](redactor: Redactor, node: T) -> T:
    """Like `redact_fields`, for a spec or an answer. A guessable value in it is assumed to be ordinary text."""
    unguessable = Redactor(pattern for pattern in redactor.patterns if not pattern.is_guessable)
    return redact_fields(unguessable, node)


def redact_json(redactor: Redactor, node: Any) -> Any:
    """Return the decoded JSON value `node` with the secrets removed from each string value."""
    match node:
        case str():
            return redactor.redact_text(node)
        case list():
            return [redact_json(redactor, child) for child in node]
        case dict():
            return {key: redact_json(redactor, child) for key, child in node.items()}
    return node
