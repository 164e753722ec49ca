"""Parses a model's message, and repairs the parts that a provider would reject in a later request."""

import json
import re
from collections.abc import Iterator
from typing import Any

from shipfold.actors.llm.protocol import Message, ModelRequest
from shipfold.events.journal import ToolCall
from shipfold.events.value_objects import compute_digest

TRUNCATED_REPLY_MESSAGE = "Not executed: your reply was truncated at the output limit. Send less at a time."
_MAX_TOOL_NAME_LENGTH = 64


def parse_tool_calls(message: Message, request: ModelRequest, *, is_truncated: bool) -> tuple[ToolCall, ...]:
    """Return the tool calls of `message`, and repair their ids, names and arguments in `message` in place."""
    raw_calls = message.get("tool_calls") or []
    calls = []
    for index, raw_call in enumerate(raw_calls):
        call_id = build_call_id(request.task_id, request.turn_number, index)
        if not raw_call.get("id") or any(earlier["id"] == raw_call["id"] for earlier in raw_calls[:index]):
            raw_call["id"] = call_id
        function = raw_call["function"]
        function["name"] = re.sub(r"[^A-Za-z0-9_-]", "_", function.get("name") or "_")[:_MAX_TOOL_NAME_LENGTH]
        arguments = function.get("arguments") or "{}"
        validation_error = _validate_arguments(arguments)
        function["arguments"] = "{}" if validation_error else arguments
        # Valid JSON does not prove that the last call is complete: some servers close the open brackets.
        if is_truncated and raw_call is raw_calls[-1]:
            validation_error = TRUNCATED_REPLY_MESSAGE
        calls.append(ToolCall(call_id, function["name"], function["arguments"], validation_error))
    return tuple(calls)


def build_call_id(task_id: str, turn_number: int, call_index: int) -> str:
    """Return a tool call id of nine alphanumeric characters, which every provider accepts.

    A provider's own ids may repeat or contain a signature.
    """
    return "c" + compute_digest(task_id, str(turn_number), str(call_index))[:8]


def _validate_arguments(arguments: str) -> str:
    """Return an error message for the model, or an empty string if `arguments` is a JSON object."""
    try:
        value = json.loads(arguments)
    except (ValueError, RecursionError) as error:
        return f"Not executed: the arguments are not valid JSON: {error}"
    return "" if isinstance(value, dict) else "Not executed: the arguments must be a JSON object."


def append_sources(message: Message) -> Message:
    """Return the web search answer `message` as plain text, followed by the URLs that it cites."""
    text = message.get("content") or "The search returned no results."
    source_lines = [f"- {url}" for url in dict.fromkeys(_find_urls(message))]
    if source_lines:
        text = "\n".join([f"{text}\n\nSources:", *source_lines])
    return {"role": "assistant", "content": text}


def _find_urls(node: Any) -> Iterator[str]:
    """Yield each `url` value at any depth of `node`, since each provider puts citations in a different field."""
    match node:
        case {"url": str(url)}:
            yield url
        case dict():
            yield from _find_urls(list(node.values()))
        case list():
            for child in node:
                yield from _find_urls(child)
