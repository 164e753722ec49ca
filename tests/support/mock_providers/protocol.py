"""What the four mock provider APIs share: parsed requests, replies, errors and validation helpers."""

import hashlib
import json
import re
from dataclasses import dataclass, field

from tests.support.mock_llm import MockRequest

REASONING_TEXT = "Let me think."
SEARCH_ANSWER = "The answer is 42."
SEARCH_SOURCE_URL = "https://example.com/answer"
REASONING_TOKENS = 20


class ApiError(Exception):
    """An error response. `kind` is `key`, `credit`, `overflow`, `invalid` or an HTTP status.

    Each API module formats it as its provider does.
    """

    def __init__(self, kind, message=""):
        super().__init__(message)
        self.kind = kind
        self.message = message


@dataclass
class ProviderRequest(MockRequest):
    """A validated request. `body` is converted to OpenAI's chat format, so that one script serves every API."""

    api_name: str = ""
    raw_body: dict = field(default_factory=dict)
    blocks: list = field(default_factory=list)  # The prompt, in the units that the prompt cache compares.
    cache_breakpoints: list | None = None  # Indexes into `blocks`; None if the provider caches automatically.
    has_search_tool: bool = False
    input_tokens: int = 0
    cached_tokens: int = 0
    cache_write_tokens: int = 0

    @property
    def model(self):
        return self.body["model"]


@dataclass
class MockReply:
    """A script's reply, independent of the API. Each of `calls` has a `name` and JSON `arguments`."""

    text: str
    calls: list
    id: str
    is_truncated: bool = False

    @property
    def output_tokens(self):
        return REASONING_TOKENS + count_tokens([self.text, self.calls])


def require_valid(condition, message):
    """Raise an `invalid` ApiError with `message` unless `condition` is true."""
    if not condition:
        raise ApiError("invalid", message)


def reject_unknown_fields(fields, allowed_names, location):
    """Raise ApiError if `fields` has a key that is not in the space-separated `allowed_names`."""
    unknown_names = fields.keys() - set(allowed_names.split())
    require_valid(not unknown_names, f"{location}: extra inputs are not permitted: {unknown_names}")


def validate_tool_name(name):
    is_valid = re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name or "")
    require_valid(is_valid, f"the tool name {name!r} does not match the pattern")


def validate_tool(name, schema):
    validate_tool_name(name)
    require_valid(schema.get("type") == "object", f"{name}: the schema's root must be an object")
    require_valid(
        not schema.keys() & {"anyOf", "oneOf", "allOf"}, f"{name}: the schema's root must not be a union"
    )


def compute_digest(*values):
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:24]


def count_tokens(value):
    return len(json.dumps(value)) // 4


def build_request(api_name, raw_body, model, system_prompt, messages, tools, **fields):
    """Return a ProviderRequest for the parts of `raw_body`, with `fields` as its other attributes."""
    body = {
        "model": model,
        "messages": [{"role": "system", "content": system_prompt}, *messages],
        "tools": [{"type": "function", "function": tool} for tool in tools],
    }
    return ProviderRequest(body, api_name, raw_body, **fields)


def build_tool_call(name, arguments, call_id=""):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def extract_text(content):
    """Return the text of `content`, which is a string, a list of content blocks or None."""
    if isinstance(content, list):
        return "".join(block.get("text", "") for block in content)
    return content or ""


def split_in_half(text):
    """Return `text` as two stream deltas."""
    midpoint = len(text) // 2
    return [text[:midpoint], text[midpoint:]]
