"""Gemini's generateContent API."""

import base64
import json
import re

from tests.support.mock_providers import protocol
from tests.support.mock_providers.protocol import extract_text, reject_unknown_fields, require_valid

KEY_VARIABLE = "GEMINI_API_KEY"
FINAL_EVENT_COUNT = 1
PLACEHOLDER_SIGNATURE = "skip_thought_signature_validator"  # Documented for calls that Gemini did not generate.
RPC_TYPE_PREFIX = "type.googleapis.com/google.rpc."
ERRORS = {
    "key": (400, "INVALID_ARGUMENT", "API key not valid. Please pass a valid API key."),
    "credit": (429, "RESOURCE_EXHAUSTED", "You exceeded your current quota, please check your plan and billing."),
    "overflow": (
        400,
        "INVALID_ARGUMENT",
        "The input token count (1200000) exceeds the maximum number of tokens allowed (1048576).",
    ),
    "invalid": (400, "INVALID_ARGUMENT", ""),
    404: (404, "NOT_FOUND", "The model is not found for API version v1beta."),
    429: (429, "RESOURCE_EXHAUSTED", "You exceeded your current quota, please check your plan and billing."),
}


def build_error_response(error, retry_after_seconds):
    """Return the status, body and headers for the ApiError `error`. The retry delay is in the body."""
    status, status_name, message = ERRORS.get(
        error.kind, (error.kind, "INTERNAL", "An internal error has occurred.")
    )
    details = [{"@type": RPC_TYPE_PREFIX + "RetryInfo", "retryDelay": f"{retry_after_seconds}s"}]
    if status == 429:
        period = "Day" if error.kind == "credit" else "Minute"
        violation = {"quotaId": f"GenerateRequestsPer{period}PerProjectPerModel"}
        details.append({"@type": RPC_TYPE_PREFIX + "QuotaFailure", "violations": [violation]})
    if error.kind == "key":
        details = [{"@type": RPC_TYPE_PREFIX + "ErrorInfo", "reason": "API_KEY_INVALID"}]
    body = {"code": status, "message": error.message or message, "status": status_name, "details": details}
    return status, {"error": body}, {}


def _to_camel_case_keys(fields):
    """Return `fields` with camelCase keys. The API also accepts its field names in snake_case."""
    return {re.sub(r"_(.)", lambda match: match[1].upper(), key): value for key, value in fields.items()}


def _validate_schema(node):
    reject_unknown_fields(
        node, "type description enum required items properties format nullable minimum maximum", "a schema"
    )
    node_type = node.get("type", "").lower()
    properties = node.get("properties", {})
    require_valid(node_type, "a schema needs a type")
    require_valid(node_type != "array" or "items" in node, "an array needs items")
    require_valid(node_type != "object" or properties, "an object's properties should be non-empty")
    if "enum" in node:
        require_valid(node_type == "string" and all(node["enum"]), "enum values must be non-empty strings")
    require_valid(set(node.get("required", ())) <= properties.keys(), "a required property is not defined")
    for child in properties.values():
        _validate_schema(child)
    if "items" in node:
        _validate_schema(node["items"])


def _build_signature(model):
    """Return the thought signature of `model`. Like a real one, it contains `+`, `/` and `=`."""
    return base64.b64encode(b"\xfb\xff" + protocol.compute_digest(model).encode() * 4).decode()


def parse_request(path, raw_body):
    """Return `raw_body` as a ProviderRequest. Raises ApiError if it is invalid."""
    body = _to_camel_case_keys(raw_body)
    model = re.search(r"models/([^:]+):", path)[1]
    reject_unknown_fields(
        body, "contents systemInstruction tools toolConfig generationConfig safetySettings", "the request"
    )
    tool_groups = [_to_camel_case_keys(group) for group in body.get("tools", ())]
    declarations = [declaration for group in tool_groups for declaration in group.get("functionDeclarations", ())]
    for declaration in declarations:
        protocol.validate_tool_name(declaration["name"])
        if "parameters" in declaration:
            _validate_schema(declaration["parameters"])
    system_prompt = extract_text(body.get("systemInstruction", {}).get("parts"))
    return protocol.build_request(
        "gemini",
        raw_body,
        model,
        system_prompt,
        _convert_contents(model, body["contents"]),
        [{"parameters": declaration.get("parametersJsonSchema")} | declaration for declaration in declarations],
        blocks=[tool_groups, system_prompt, *(part for content in body["contents"] for part in content["parts"])],
        has_search_tool=any("googleSearch" in group for group in tool_groups),
    )


def _convert_contents(model, contents):
    """Validate `contents` and return them as chat messages."""
    messages = []
    pending_call_names = []
    for content in contents:
        parts = [_to_camel_case_keys(part) for part in content["parts"]]
        require_valid(parts, "contents.parts must not be empty")
        for part in parts:
            reject_unknown_fields(
                part, "text thought thoughtSignature functionCall functionResponse inlineData", "a part"
            )
        text = extract_text([part for part in parts if not part.get("thought")])
        results = [part["functionResponse"] for part in parts if "functionResponse" in part]
        result_names = [result["name"] for result in results]
        require_valid(result_names == pending_call_names, "there must be as many function responses as calls")
        messages += [{"role": "tool", "content": _extract_result_text(result["response"])} for result in results]
        call_parts = [part for part in parts if "functionCall" in part]
        pending_call_names = [part["functionCall"]["name"] for part in call_parts]
        if content.get("role") == "model":
            messages.append(_convert_model_content(model, text, call_parts))
        elif text:
            messages.append({"role": "user", "content": text})
    require_valid(not pending_call_names, "there must be as many function responses as calls")
    return messages


def _convert_model_content(model, text, call_parts):
    """Return an assistant message, after verifying the signature on the first of `call_parts`."""
    signature = call_parts[0].get("thoughtSignature") if call_parts else PLACEHOLDER_SIGNATURE
    is_signed = signature == _build_signature(model)
    placeholders = (PLACEHOLDER_SIGNATURE, base64.b64encode(PLACEHOLDER_SIGNATURE.encode()).decode())
    require_valid(
        is_signed or signature in placeholders, "a function call's thought_signature is missing or corrupt"
    )
    calls = [part["functionCall"] for part in call_parts]
    tool_calls = [protocol.build_tool_call(call["name"], json.dumps(call["args"])) for call in calls]
    return {"role": "assistant", "content": text, "tool_calls": tool_calls, "is_signed": is_signed}


def _extract_result_text(response):
    return response.get("content") or response.get("output") or json.dumps(response)


def stream_reply(request, reply):
    """Yield the server-sent events for `reply`. A call is never split, so a truncated one is omitted."""
    part_groups = [[{"text": protocol.REASONING_TEXT, "thought": True}]]
    part_groups += [[{"text": half}] for half in protocol.split_in_half(reply.text) if half]
    if calls := reply.calls[:-1] if reply.is_truncated else reply.calls:
        call_parts = [
            {"functionCall": {"name": call["name"], "args": json.loads(call["arguments"])}} for call in calls
        ]
        call_parts[0]["thoughtSignature"] = _build_signature(request.model)
        part_groups.append(call_parts)
    envelope = {"modelVersion": request.model, "responseId": reply.id}
    for parts in part_groups:
        yield envelope | {"candidates": [{"index": 0, "content": {"role": "model", "parts": parts}}]}

    final_candidate = {
        "index": 0,
        "content": {"role": "model", "parts": [{"text": ""}]},
        "finishReason": "MAX_TOKENS" if reply.is_truncated else "STOP",
    }
    if request.has_search_tool:
        final_candidate["groundingMetadata"] = {
            "webSearchQueries": ["answer"],
            "groundingChunks": [{"web": {"uri": protocol.SEARCH_SOURCE_URL, "title": "Answer"}}],
            "groundingSupports": [{"segment": {"startIndex": 0, "endIndex": 3}, "groundingChunkIndices": [0]}],
        }
    usage = {
        "promptTokenCount": request.input_tokens,
        "cachedContentTokenCount": request.cached_tokens,
        "candidatesTokenCount": reply.output_tokens - protocol.REASONING_TOKENS,
        "thoughtsTokenCount": protocol.REASONING_TOKENS,
        "totalTokenCount": request.input_tokens + reply.output_tokens,
    }
    yield envelope | {"candidates": [final_candidate], "usageMetadata": usage}
