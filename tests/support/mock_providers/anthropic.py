"""Anthropic's Messages API. A thinking signature is valid only for its model and the blocks that precede it."""

import json
import re

from tests.support.mock_providers import protocol
from tests.support.mock_providers.protocol import (
    compute_digest,
    extract_text,
    reject_unknown_fields,
    require_valid,
    split_in_half,
)

KEY_VARIABLE = "ANTHROPIC_API_KEY"
FINAL_EVENT_COUNT = 2
FIELDS_BY_BLOCK_TYPE = {
    "text": "type text cache_control citations",
    "image": "type source cache_control",
    "thinking": "type thinking signature",
    "redacted_thinking": "type data",
    "tool_use": "type id name input cache_control caller",
    "tool_result": "type tool_use_id content is_error cache_control",
}
ERRORS = {
    "key": (401, "authentication_error", "invalid x-api-key"),
    "credit": (400, "invalid_request_error", "Your credit balance is too low to access the Anthropic API."),
    "overflow": (400, "invalid_request_error", "prompt is too long: 210000 tokens > 200000 maximum"),
    "invalid": (400, "invalid_request_error", ""),
    404: (404, "not_found_error", "model: not found"),
    429: (429, "rate_limit_error", "This request would exceed your organization's limit."),
    529: (529, "overloaded_error", "Overloaded"),
}


def build_error_response(error, retry_after_seconds):
    """Return the status, body and headers for the ApiError `error`."""
    status, error_type, message = ERRORS.get(error.kind, (error.kind, "api_error", "Internal server error"))
    body = {"type": "error", "error": {"type": error_type, "message": error.message or message}}
    return status, body, {"retry-after": str(retry_after_seconds)}


def _to_blocks(content):
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _strip_cache_control(block):
    stripped_block = {key: value for key, value in block.items() if key != "cache_control"}
    if "content" in block:
        stripped_block["content"] = [_strip_cache_control(child) for child in _to_blocks(block["content"])]
    return stripped_block


def _validate_options(body):
    reject_unknown_fields(
        body,
        "model messages system tools tool_choice max_tokens stream thinking output_config metadata "
        "context_management cache_control",
        "the request",
    )
    require_valid(0 < body.get("max_tokens", 0) <= 128_000, "max_tokens is out of range")
    require_valid(body.get("thinking", {}).get("type") != "enabled", "thinking.type.enabled is not supported")
    tool_choice = body.get("tool_choice", {}).get("type", "auto")
    require_valid(tool_choice in ("auto", "none"), "a forced tool is not supported")


def parse_request(path, body):
    """Return `body` as a ProviderRequest. Raises ApiError if it is invalid."""
    _validate_options(body)
    require_valid(body["messages"][-1]["role"] != "assistant", "the conversation must end with a user message")
    tools = [tool for tool in body.get("tools", ()) if "input_schema" in tool]
    for tool in tools:
        protocol.validate_tool(tool["name"], tool["input_schema"])
    system_blocks = _to_blocks(body.get("system", []))
    blocks = [*body.get("tools", ()), *system_blocks]
    messages = []
    pending_call_ids = []
    all_call_ids = []
    for message in body["messages"]:
        content = _parse_content(message)
        if message["role"] == "assistant":
            require_valid(
                not pending_call_ids, "tool_use ids were found without tool_result blocks immediately after"
            )
            messages.append(_convert_assistant_message(body["model"], blocks, content))
            pending_call_ids = [call["id"] for call in messages[-1]["tool_calls"]]
            all_call_ids += pending_call_ids
            require_valid(len(set(all_call_ids)) == len(all_call_ids), "tool_use ids must be unique")
        else:
            messages += _convert_user_message(content, pending_call_ids)
            pending_call_ids = []
        blocks += content
    breakpoints = [index for index, block in enumerate(blocks) if '"cache_control"' in json.dumps(block)]
    require_valid(len(breakpoints) <= 4, "a maximum of 4 blocks with cache_control may be provided")
    return protocol.build_request(
        "anthropic",
        body,
        body["model"],
        extract_text(system_blocks),
        messages,
        [{"name": tool["name"], "parameters": tool["input_schema"]} for tool in tools],
        blocks=[_strip_cache_control(block) for block in blocks],
        cache_breakpoints=breakpoints,
        has_search_tool=any(tool.get("type", "").startswith("web_search") for tool in body.get("tools", ())),
    )


def _parse_content(message):
    """Return the validated content blocks of `message`."""
    reject_unknown_fields(message, "role content", "a message")
    content = _to_blocks(message["content"])
    require_valid(content, "a message must have content")
    for block in content:
        require_valid(block["type"] in FIELDS_BY_BLOCK_TYPE, f"unknown block {block['type']}")
        reject_unknown_fields(block, FIELDS_BY_BLOCK_TYPE[block["type"]], block["type"])
        require_valid(block["type"] != "text" or block["text"].strip(), "text blocks must not be blank")
    return content


def _convert_user_message(content, pending_call_ids):
    """Return the chat messages for `content`, which must begin with the results for `pending_call_ids`."""
    results = [block for block in content if block["type"] == "tool_result"]
    require_valid(content[: len(results)] == results, "tool_result blocks must come first")
    result_ids = [result["tool_use_id"] for result in results]
    require_valid(sorted(result_ids) == sorted(pending_call_ids), "results do not match tool_use")
    messages = [{"role": "tool", "content": extract_text(result.get("content"))} for result in results]
    if text := extract_text(content):
        messages.append({"role": "user", "content": text})
    return messages


def _convert_assistant_message(model, preceding_blocks, content):
    """Return `content` as a chat message, after verifying the signatures of its thinking blocks."""
    calls = [block for block in content if block["type"] == "tool_use"]
    thinking_blocks = [block for block in content if "thinking" in block["type"]]
    for call in calls:
        require_valid(re.fullmatch(r"[A-Za-z0-9_-]+", call["id"]), "tool_use.id does not match the pattern")
        require_valid(isinstance(call["input"], dict), "tool_use.input must be an object")
        protocol.validate_tool_name(call["name"])
    if thinking_blocks:
        expected_blocks = _build_thinking_blocks(
            model, [_strip_cache_control(block) for block in preceding_blocks]
        )
        require_valid(thinking_blocks == expected_blocks, "invalid signature in thinking")
        require_valid(content[:2] == thinking_blocks, "thinking blocks cannot be modified")
    tool_calls = [protocol.build_tool_call(call["name"], json.dumps(call["input"]), call["id"]) for call in calls]
    return {
        "role": "assistant",
        "content": extract_text(content),
        "tool_calls": tool_calls,
        "is_signed": bool(thinking_blocks),
    }


def _build_thinking_blocks(model, preceding_blocks):
    signature = compute_digest(model, preceding_blocks)
    return [
        {"type": "thinking", "thinking": protocol.REASONING_TEXT, "signature": signature},
        {"type": "redacted_thinking", "data": compute_digest("redacted", model)},
    ]


def _build_reply_blocks(request, reply):
    """Yield the initial value and the deltas of each content block of `reply`."""
    thinking, redacted_thinking = _build_thinking_blocks(request.model, request.blocks)
    thinking_deltas = [
        {"type": "thinking_delta", "thinking": half} for half in split_in_half(thinking["thinking"])
    ]
    thinking_deltas.append({"type": "signature_delta", "signature": thinking["signature"]})
    yield {"type": "thinking", "thinking": "", "signature": ""}, thinking_deltas
    yield redacted_thinking, []

    text_deltas = [{"type": "text_delta", "text": half} for half in split_in_half(reply.text)]
    if request.has_search_tool:
        search_call = {"type": "server_tool_use", "id": f"srvtoolu_{reply.id}", "name": "web_search", "input": {}}
        page = {"url": protocol.SEARCH_SOURCE_URL, "title": "Answer"}
        results = [page | {"type": "web_search_result", "encrypted_content": "opaque"}]
        citation = page | {"type": "web_search_result_location", "cited_text": "42", "encrypted_index": "opaque"}
        yield search_call, [{"type": "input_json_delta", "partial_json": '{"query": "answer"}'}]
        yield {"type": "web_search_tool_result", "tool_use_id": search_call["id"], "content": results}, []
        text_deltas.insert(0, {"type": "citations_delta", "citation": citation})
    if reply.text:
        yield {"type": "text", "text": ""}, text_deltas
    for index, call in enumerate(reply.calls):
        deltas = [{"type": "input_json_delta", "partial_json": half} for half in split_in_half(call["arguments"])]
        yield {"type": "tool_use", "id": f"toolu_{reply.id}{index}", "name": call["name"], "input": {}}, deltas


def stream_reply(request, reply):
    """Yield the server-sent events for `reply`."""
    usage = {
        "input_tokens": request.input_tokens - request.cached_tokens - request.cache_write_tokens,
        "cache_read_input_tokens": request.cached_tokens,
        "cache_creation_input_tokens": request.cache_write_tokens,
        "output_tokens": 1,
    }
    message = {"id": f"msg_{reply.id}", "type": "message", "role": "assistant", "model": request.model}
    yield {"type": "message_start", "message": message | {"content": [], "stop_reason": None, "usage": usage}}
    yield {"type": "ping"}
    for index, (block, deltas) in enumerate(_build_reply_blocks(request, reply)):
        yield {"type": "content_block_start", "index": index, "content_block": block}
        for delta in deltas:
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}

    stop_reason = "tool_use" if reply.calls else "end_turn"
    if reply.is_truncated:
        stop_reason = "max_tokens"
    final_usage = usage | {
        "output_tokens": reply.output_tokens,
        "server_tool_use": {"web_search_requests": int(request.has_search_tool)},
    }
    yield {
        "type": "message_delta",
        "delta": {"stop_reason": stop_reason, "stop_sequence": None},
        "usage": final_usage,
    }
    yield {"type": "message_stop"}
