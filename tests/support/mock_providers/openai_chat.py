"""OpenAI's Chat Completions API, which local servers also implement."""

from tests.support.mock_providers import protocol
from tests.support.mock_providers.protocol import reject_unknown_fields, require_valid, split_in_half

KEY_VARIABLE = "OPENAI_API_KEY"
FINAL_EVENT_COUNT = 3
FIELDS_BY_ROLE = {
    "system": "role content name",
    "user": "role content name",
    "assistant": "role content name tool_calls refusal",
    "tool": "role content tool_call_id",
}
ERRORS = {
    "key": (401, "invalid_request_error", "invalid_api_key", "Incorrect API key provided."),
    "credit": (429, "insufficient_quota", "insufficient_quota", "You exceeded your current quota."),
    "overflow": (
        400,
        "invalid_request_error",
        "context_length_exceeded",
        "Your input exceeds the context window of this model. Please adjust your input and try again.",
    ),
    "invalid": (400, "invalid_request_error", None, ""),
    404: (404, "invalid_request_error", "model_not_found", "The model does not exist."),
    429: (429, "tokens", "rate_limit_exceeded", "Rate limit reached."),
}


def build_error_response(error, retry_after_seconds):
    """Return the status, body and headers for the ApiError `error`."""
    status, error_type, code, message = ERRORS.get(error.kind, (error.kind, "server_error", None, "Server error."))
    body = {"error": {"message": error.message or message, "type": error_type, "param": None, "code": code}}
    return status, body, {"retry-after": str(retry_after_seconds)}


def parse_request(path, body):
    """Return `body` as a ProviderRequest. Raises ApiError if it is invalid."""
    reject_unknown_fields(
        body,
        "model messages tools tool_choice max_tokens max_completion_tokens stream stream_options "
        "reasoning_effort prompt_cache_key",
        "the request",
    )
    tools = [tool["function"] for tool in body.get("tools", ())]
    require_valid(body.get("tools") != [], "tools must not be empty")
    for tool in tools:
        protocol.validate_tool(tool["name"], tool["parameters"])
    _validate_messages(body["messages"])
    system_message, *messages = (
        message | {"content": protocol.extract_text(message.get("content"))} for message in body["messages"]
    )
    return protocol.build_request(
        "chat", body, body["model"], system_message["content"], messages, tools, blocks=[tools, *body["messages"]]
    )


def _validate_messages(messages):
    pending_call_ids = []
    for message in messages:
        reject_unknown_fields(message, FIELDS_BY_ROLE[message["role"]], "a message")
        if message["role"] == "tool":
            call_id = message["tool_call_id"]
            require_valid(call_id in pending_call_ids, "a tool message must answer a preceding tool call")
            require_valid("image_url" not in str(message["content"]), "only user messages may contain images")
            pending_call_ids.remove(call_id)
            continue
        require_valid(not pending_call_ids, "tool_calls must be followed by tool messages")
        require_valid(message.get("content") is not None or message.get("tool_calls"), "content must be a string")
        require_valid(message.get("tool_calls") != [], "tool_calls must not be empty")
        for call in message.get("tool_calls") or ():
            reject_unknown_fields(call, "id type function", "a tool call")
            require_valid(0 < len(call["id"]) <= 40, "a tool call's id must have 1 to 40 characters")
            protocol.validate_tool_name(call["function"]["name"])
            pending_call_ids.append(call["id"])
    require_valid(not pending_call_ids, "tool_calls must be followed by tool messages")


def stream_reply(request, reply):
    """Yield the server-sent events for `reply`."""
    deltas = [{"role": "assistant"}, *({"content": half} for half in split_in_half(reply.text) if half)]
    for index, call in enumerate(reply.calls):
        call_header = protocol.build_tool_call(call["name"], "", f"call_x{reply.id}{index}")
        deltas.append({"tool_calls": [{"index": index} | call_header]})
        for half in split_in_half(call["arguments"]):
            deltas.append({"tool_calls": [{"index": index, "function": {"arguments": half}}]})
    envelope = {
        "id": f"chatcmpl-{reply.id}",
        "object": "chat.completion.chunk",
        "created": 1,
        "model": request.model,
    }
    for delta in deltas:
        yield envelope | {"choices": [{"index": 0, "delta": delta}]}

    finish_reason = "tool_calls" if reply.calls else "stop"
    if reply.is_truncated:
        finish_reason = "length"
    yield envelope | {"choices": [{"index": 0, "delta": {}, "finish_reason": finish_reason}]}
    usage = {
        "prompt_tokens": request.input_tokens,
        "completion_tokens": reply.output_tokens,
        "total_tokens": request.input_tokens + reply.output_tokens,
        "prompt_tokens_details": {"cached_tokens": request.cached_tokens},
    }
    yield envelope | {"choices": [], "usage": usage if request.raw_body.get("stream_options") else None}
    yield "[DONE]"
