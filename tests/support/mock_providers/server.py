"""Mocks of the Anthropic, OpenAI and Gemini APIs on one loopback port, with their documented validation rules.

A script returns the same replies as for MockLlmServer, or one of the faults defined here. Each API module has
`parse_request`, `stream_reply`, `build_error_response`, `KEY_VARIABLE` and `FINAL_EVENT_COUNT`, which is the
number of stream events from the finish reason onward.
"""

import itertools
import json
import threading
from dataclasses import dataclass

from tests.support.mock_llm import MockLlmServer, QuietRequestHandler
from tests.support.mock_providers import anthropic, gemini, openai_chat, openai_responses
from tests.support.mock_providers.protocol import SEARCH_ANSWER, ApiError, MockReply, compute_digest, count_tokens

APIS_BY_PATH_SUFFIX = {
    "/messages": anthropic,
    "/chat/completions": openai_chat,
    "/responses": openai_responses,
    ":generateContent": gemini,
    ":streamGenerateContent": gemini,
}
MODELS_BY_API = {
    "anthropic": "anthropic/claude-sonnet-5-5",
    "chat": "openai/gpt-4.1",
    "responses": "openai/responses/gpt-6.2-sol",
    "gemini": "gemini/gemini-4-hydrogen",
}
API_KEYS = {api.KEY_VARIABLE: f"mock-value-{api.KEY_VARIABLE.lower()}" for api in APIS_BY_PATH_SUFFIX.values()}
MIN_CACHED_TOKENS = 1024
CACHE_LOOKBACK_BLOCKS = 20  # How far before a breakpoint a cached prefix may end.


@dataclass
class ErrorResponse:
    """An error instead of a reply. `kind` is as in ApiError."""

    kind: str | int
    retry_after_seconds: float = 0


@dataclass
class ClosedStream:
    """The stream of `reply` closes cleanly just before its finish reason."""

    reply: object


class StalledStream(ClosedStream):
    """The stream of `reply` stays open but sends nothing from its finish reason onward."""


@dataclass
class TruncatedReply:
    """`reply` reaches the output limit after `argument_length` characters of its last call's arguments."""

    reply: object
    argument_length: int = 12


class MockProviderServer(MockLlmServer):
    """Validates each request as its provider does, and simulates a context window and a prompt cache."""

    def __init__(self, script=None):
        super().__init__(script)
        self.RequestHandlerClass = _ProviderRequestHandler
        self.context_window = 1_000_000
        self.get_responses = {}  # The JSON body for a GET request, by path.
        self.validation_errors = []
        self.shutdown_event = threading.Event()
        self._cached_prefixes = set()
        self._reply_counter = itertools.count()

    def build_environment(self):
        """Return the variables that direct each provider's calls to this server, with valid API keys."""
        root_url = self.url.removesuffix("/v1")
        return API_KEYS | {
            "ANTHROPIC_BASE_URL": root_url,
            "OPENAI_BASE_URL": self.url,
            "GEMINI_API_BASE": f"{root_url}/v1beta",
        }

    def server_close(self):
        self.shutdown_event.set()
        super().server_close()

    def parse_request(self, api, path, headers, body):
        """Return a ProviderRequest with token counts. Raises ApiError if the provider would reject it."""
        if not _has_valid_key(api, headers):
            raise ApiError("key")
        request = api.parse_request(path, body)
        prefix_tokens = list(itertools.accumulate(map(count_tokens, request.blocks)))
        request.input_tokens = prefix_tokens[-1]
        reserved_tokens = body.get("max_tokens", 0) if api is openai_chat else 0
        if request.input_tokens + reserved_tokens > self.context_window:
            raise ApiError("overflow")
        self._apply_prompt_cache(request, prefix_tokens)
        return request

    def _apply_prompt_cache(self, request, prefix_tokens):
        """Set the cache read and write token counts of `request`, and add its prefixes to the cache."""
        digests = list(itertools.accumulate(request.blocks, compute_digest, initial=request.model))[1:]
        if request.cache_breakpoints is None:
            lookup_indexes = write_indexes = range(len(digests))
        else:
            write_indexes = request.cache_breakpoints
            lookup_indexes = [
                index
                for index in range(len(digests))
                if any(0 <= write_index - index < CACHE_LOOKBACK_BLOCKS for write_index in write_indexes)
            ]
        hit_tokens = [prefix_tokens[index] for index in lookup_indexes if digests[index] in self._cached_prefixes]
        request.cached_tokens = max(hit_tokens, default=0)
        stored_indexes = [index for index in write_indexes if prefix_tokens[index] >= MIN_CACHED_TOKENS]
        new_tokens = [prefix_tokens[index] - request.cached_tokens for index in stored_indexes]
        request.cache_write_tokens = max(new_tokens, default=0)
        self._cached_prefixes.update(digests[index] for index in stored_indexes)

    def build_reply(self, script_reply):
        """Return a MockReply for text, a tool call, a list of both, or a TruncatedReply."""
        if isinstance(script_reply, TruncatedReply):
            reply = self.build_reply(script_reply.reply)
            reply.is_truncated = True
            if reply.calls:
                last_call = reply.calls[-1]
                reply.calls[-1] = last_call | {"arguments": last_call["arguments"][: script_reply.argument_length]}
            return reply
        parts = script_reply if isinstance(script_reply, list) else [script_reply]
        text = "".join(part for part in parts if isinstance(part, str))
        calls = [part for part in parts if isinstance(part, dict)]
        return MockReply(text, calls, compute_digest(next(self._reply_counter))[:16])


class _ProviderRequestHandler(QuietRequestHandler):
    def do_GET(self):
        get_responses = self.server.get_responses
        if self.path in get_responses:
            self._send_json(200, get_responses[self.path], {})
        elif self.path.endswith("/models") and not get_responses:
            self._send_model_list()
        else:
            self._send_json(404, {}, {})

    def _send_model_list(self):
        """Respond with an empty body if the API key is valid, which is what `shipfold doctor` checks."""
        if "v1beta" in self.path:
            api = gemini
        elif "anthropic-version" in self.headers:
            api = anthropic
        else:
            api = openai_chat
        if _has_valid_key(api, self.headers):
            self._send_json(200, {}, {})
        else:
            self._send_json(*api.build_error_response(ApiError("key"), 0))

    def do_POST(self):
        server = self.server
        path = self.path.partition("?")[0]
        body = self.read_json_body()
        api = next((api for suffix, api in APIS_BY_PATH_SUFFIX.items() if path.endswith(suffix)), None)
        if api is None:
            self._send_json(404, {}, {})
            return
        try:
            request = server.parse_request(api, path, self.headers, body)
        except ApiError as error:
            server.validation_errors.append(error.message or error.kind)
            self._send_json(*api.build_error_response(error, 0))
            return
        if request.has_search_tool and not request.body["tools"]:
            self._send_reply(api, request, SEARCH_ANSWER)
        else:
            server.requests.append(request)
            self._send_reply(api, request, server.script(request))

    def _send_reply(self, api, request, script_reply):
        if isinstance(script_reply, int):
            script_reply = ErrorResponse(script_reply)
        if isinstance(script_reply, ErrorResponse):
            error = ApiError(script_reply.kind)
            self._send_json(*api.build_error_response(error, script_reply.retry_after_seconds))
            return
        is_incomplete = isinstance(script_reply, ClosedStream)
        reply = self.server.build_reply(script_reply.reply if is_incomplete else script_reply)
        events = list(api.stream_reply(request, reply))
        if is_incomplete:
            del events[-api.FINAL_EVENT_COUNT :]
        self.send_text(200, "text/event-stream", _format_server_sent_events(events), {})
        if isinstance(script_reply, StalledStream):
            self.server.shutdown_event.wait()

    def _send_json(self, status, body, headers):
        self.send_text(status, "application/json", json.dumps(body, indent=2), headers)


def _has_valid_key(api, headers):
    values = [headers.get(name, "") for name in ("x-api-key", "x-goog-api-key", "authorization")]
    return any(value.endswith(API_KEYS[api.KEY_VARIABLE]) for value in values)


def _format_server_sent_events(events):
    lines = []
    for sequence_number, event in enumerate(events):
        if isinstance(event, dict) and "type" in event:
            lines.append(f"event: {event['type']}\n")
            if event["type"].startswith("response."):
                event = event | {"sequence_number": sequence_number}
        lines.append(f"data: {event if isinstance(event, str) else json.dumps(event)}\n\n")
    return "".join(lines)
