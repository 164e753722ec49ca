"""OpenAI's Responses API, for an account without storage, so that clients must resend encrypted reasoning."""

from tests.support.mock_providers import openai_chat, protocol
from tests.support.mock_providers.protocol import (
    compute_digest,
    extract_text,
    reject_unknown_fields,
    require_valid,
    split_in_half,
)

KEY_VARIABLE = openai_chat.KEY_VARIABLE
FINAL_EVENT_COUNT = 1
FIELDS_BY_ITEM_TYPE = {
    "message": "type role content id status phase",
    "reasoning": "type id summary encrypted_content content status",
    "function_call": "type id call_id name namespace arguments status",
    "function_call_output": "type id call_id output status",
}
NAMESPACE_SEPARATOR = "--"  # Scripts see a namespaced tool as NAMESPACE--NAME.

build_error_response = openai_chat.build_error_response


def parse_request(path, body):
    """Return `body` as a ProviderRequest. Raises ApiError if it is invalid."""
    reject_unknown_fields(
        body,
        "model input instructions tools tool_choice parallel_tool_calls max_output_tokens stream store include "
        "reasoning prompt_cache_key text client_metadata",
        "the request",
    )
    require_valid(len(body.get("prompt_cache_key", "")) <= 64, "prompt_cache_key is too long")
    tools = _parse_tools(body.get("tools", ()))
    system_text, messages = _convert_input(body["model"], body["input"])
    return protocol.build_request(
        "responses",
        body,
        body["model"],
        (body.get("instructions") or "") + system_text,
        messages,
        tools,
        blocks=[body.get("tools"), body.get("instructions"), *body["input"]],
        has_search_tool=any(tool["type"].startswith("web_search") for tool in body.get("tools", ())),
    )


def _parse_tools(entries):
    """Return the validated function tools in `entries`, including those in namespaces."""
    tools = [entry for entry in entries if entry["type"] == "function"]
    for entry in entries:
        if entry["type"] == "namespace":
            tools += [
                tool | {"name": entry["name"] + NAMESPACE_SEPARATOR + tool["name"]} for tool in entry["tools"]
            ]
    for tool in tools:
        protocol.validate_tool(tool["name"], tool["parameters"])
        require_valid(tool.get("strict") is False, "unless strict is false, every argument becomes required")
    return tools


def _convert_input(model, items):
    """Validate `items`. Return the text of their system messages, and the other items as chat messages."""
    system_text = ""
    messages = []
    pending_call_ids = []
    for item in items:
        item_type = item.get("type", "message")
        require_valid(item_type in FIELDS_BY_ITEM_TYPE, f"unknown item {item_type}")
        reject_unknown_fields(item, FIELDS_BY_ITEM_TYPE[item_type], item_type)
        if item_type in ("reasoning", "function_call") or item.get("role") == "assistant":
            if messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": "", "tool_calls": [], "is_signed": False})
            _merge_assistant_item(model, item, messages[-1])
            if item_type == "function_call":
                pending_call_ids.append(item["call_id"])
        elif item_type == "function_call_output":
            require_valid(item["call_id"] in pending_call_ids, "no tool call found for a function call output")
            pending_call_ids.remove(item["call_id"])
            messages.append({"role": "tool", "content": extract_text(item["output"])})
        elif item["role"] == "user":
            messages.append({"role": "user", "content": extract_text(item["content"])})
        else:
            system_text += extract_text(item["content"])
    require_valid(not pending_call_ids, "no tool output found for a function call")
    for message in messages:
        require_valid(
            message["content"] or message.get("tool_calls") != [], "a reasoning item needs a following item"
        )
    return system_text, messages


def _merge_assistant_item(model, item, message):
    """Validate the reasoning, function call or text `item`, and add it to the assistant `message`."""
    match item.get("type"):
        case "reasoning":
            require_valid(item.get("id"), "a reasoning item needs its id")
            expected_content = compute_digest(model, item["id"])
            require_valid(item.get("encrypted_content") == expected_content, "cannot verify the reasoning")
            message["is_signed"] = True
        case "function_call":
            require_valid(0 < len(item["call_id"]) <= 64, "call_id must have 1 to 64 characters")
            require_valid(item.get("id", "fc").startswith("fc"), "a function call's id must begin with fc")
            require_valid("id" not in item or message["is_signed"], "a function call lacks its reasoning item")
            protocol.validate_tool_name(item["name"])
            message["tool_calls"].append(
                protocol.build_tool_call(item["name"], item["arguments"], item["call_id"])
            )
        case _:
            message["content"] += extract_text(item["content"])


def _build_output_items(request, reply):
    reasoning = {"type": "reasoning", "id": f"rs_{reply.id}", "summary": []}
    if "reasoning.encrypted_content" in request.raw_body.get("include", ()):
        reasoning["encrypted_content"] = compute_digest(request.model, reasoning["id"])
    items = [reasoning]
    annotations = []
    if request.has_search_tool:
        action = {"type": "search", "query": "answer"}
        items.append({"type": "web_search_call", "id": f"ws_{reply.id}", "status": "completed", "action": action})
        url = protocol.SEARCH_SOURCE_URL
        reply.text += f" ([Answer]({url}))"  # The API also cites sources inline.
        annotations.append(
            {"type": "url_citation", "url": url, "title": "Answer", "start_index": 0, "end_index": 3}
        )
    if reply.text:
        message = {"type": "message", "id": f"msg_{reply.id}", "role": "assistant", "status": "completed"}
        items.append(
            message | {"content": [{"type": "output_text", "text": reply.text, "annotations": annotations}]}
        )
    for index, call in enumerate(reply.calls):
        item = {
            "type": "function_call",
            "status": "completed",
            "id": f"fc_{reply.id}{index}",
            "call_id": f"call_x{reply.id}{index}",
            **call,
        }
        if NAMESPACE_SEPARATOR in call["name"]:
            item["namespace"], item["name"] = call["name"].split(NAMESPACE_SEPARATOR)
        items.append(item)
    return items


def _stream_item(index, item):
    """Yield the events that add the output `item`, stream its content and complete it."""
    position = {"output_index": index, "item_id": item["id"]}
    empty_fields = {key: value for key, value in (("content", []), ("arguments", "")) if key in item}
    yield {"type": "response.output_item.added", "output_index": index, "item": item | empty_fields}
    if item["type"] == "message":
        [content] = item["content"]
        position["content_index"] = 0
        for half in split_in_half(content["text"]):
            yield {"type": "response.output_text.delta", "delta": half} | position
        for annotation in content["annotations"]:
            event = {
                "type": "response.output_text.annotation.added",
                "annotation_index": 0,
                "annotation": annotation,
            }
            yield event | position
    elif item["type"] == "function_call":
        for half in split_in_half(item["arguments"]):
            yield {"type": "response.function_call_arguments.delta", "delta": half} | position
    yield {"type": "response.output_item.done", "output_index": index, "item": item}


def stream_reply(request, reply):
    """Yield the server-sent events for `reply`."""
    items = _build_output_items(request, reply)
    response = {
        "id": f"resp_{reply.id}",
        "object": "response",
        "created_at": 1,
        "model": request.model,
        "output": [],
    }
    yield {"type": "response.created", "response": response | {"status": "in_progress"}}
    for index, item in enumerate(items):
        yield from _stream_item(index, item)
    status = "incomplete" if reply.is_truncated else "completed"
    final_fields = {
        "status": status,
        "output": items,
        "usage": {
            "input_tokens": request.input_tokens,
            "input_tokens_details": {"cached_tokens": request.cached_tokens},
            "output_tokens": reply.output_tokens,
            "output_tokens_details": {"reasoning_tokens": protocol.REASONING_TOKENS},
            "total_tokens": request.input_tokens + reply.output_tokens,
        },
        "incomplete_details": {"reason": "max_output_tokens"} if reply.is_truncated else None,
    }
    yield {"type": f"response.{status}", "response": response | final_fields}
