"""Queries an OpenAI-compatible server for a model's context window, which depends on its launch options."""

from contextlib import suppress
from typing import Any

import httpx

_TIMEOUT_SECONDS = 10


async def query_context_window(base_url: str, model_name: str, api_key: str) -> int | None:
    """Return the context window of `model_name` in tokens, or None if the server does not report it.

    llama.cpp, vLLM and OpenRouter report it in their model lists. Ollama reports it only for a loaded model.
    """
    headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
    base_url = base_url.rstrip("/")
    with suppress(httpx.HTTPError, httpx.InvalidURL, ValueError, LookupError, TypeError, AttributeError):
        async with httpx.AsyncClient(headers=headers, timeout=_TIMEOUT_SECONDS) as client:
            response = await client.get(f"{base_url}/models")
            entry = _get_model_entry(response.json()["data"], "id", model_name)
            if entry.get("owned_by") == "library":  # Ollama
                response = await client.get(f"{base_url.removesuffix('/v1')}/api/ps")
                return int(_get_model_entry(response.json()["models"], "name", model_name)["context_length"])
            return int(entry.get("max_model_len") or entry.get("context_length") or entry["meta"]["n_ctx"])
    return None


def _get_model_entry(entries: list[dict[str, Any]], name_key: str, model_name: str) -> dict[str, Any]:
    """Return the entry for `model_name`. Raises LookupError if there is none."""
    matches = [entry for entry in entries if entry[name_key] in (model_name, f"{model_name}:latest")]
    if not matches:  # llama.cpp serves its single model under any name.
        matches = [entry for entry in entries if entry.get("owned_by") == "llamacpp"]
    return matches[0]
