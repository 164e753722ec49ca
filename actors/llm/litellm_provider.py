"""Calls models through litellm. Importing this module takes seconds, so only `registry` does, in a thread."""

import gc
import os
import warnings
from typing import Any

import anyio

from shipfold.actors.host_config import EndpointSettings
from shipfold.actors.llm import pricing
from shipfold.actors.llm.protocol import Message, ModelRequest, TransientModelError
from shipfold.actors.llm.provider_config import find_provider_config, read_api_key
from shipfold.actors.llm.response_parser import append_sources, parse_tool_calls
from shipfold.events.errors import HaltError
from shipfold.events.journal import ModelReplied
from shipfold.events.limits import MAX_CONTEXT_TOKENS, MAX_REPLY_TOKENS, MAX_SEARCH_QUERIES, OLLAMA_CONTEXT_TOKENS
from shipfold.events.value_objects import Spend, compute_digest

# Without these variables, importing litellm downloads its tables and loads any .env file that it finds.
os.environ.setdefault("LITELLM_OFFLINE_MODE", "true")
os.environ["LITELLM_MODE"] = "PRODUCTION"

import litellm
import openai

from shipfold.actors.llm.context_window import query_context_window
from shipfold.actors.llm.error_mapping import map_provider_error

gc.freeze()  # litellm's 300,000 objects are never freed, and each full collection would traverse them.
litellm.suppress_debug_info = True
warnings.filterwarnings("ignore", module="pydantic")  # They concern litellm's types, and would reach the terminal.

_CACHE_BREAKPOINT = {"cache_control": {"type": "ephemeral"}}
_CLAUDE_PROVIDERS = ("anthropic", "bedrock", "vertex_ai", "openrouter", "azure_ai")
_OPENAI_COMPATIBLE_PROVIDERS = ("openai", "hosted_vllm", "lm_studio", "openrouter", "litellm_proxy")
_SEARCH_TOOLS: dict[str, dict[str, Any]] = {
    "anthropic": {"type": "web_search_20250305", "name": "web_search", "max_uses": MAX_SEARCH_QUERIES},
    "openai": {"type": "web_search"},
    "gemini": {"googleSearch": {}},
}
_STREAM_CLOSE_TIMEOUT_SECONDS = 5


class LiteLLMProvider:
    """Implements `Provider` with streamed litellm calls. Raises HaltError if `model` cannot be called."""

    def __init__(self, model: str, endpoint: EndpointSettings) -> None:
        self.model = model
        self._endpoint = endpoint
        self._provider_name, model_path = _parse_model_id(model, endpoint)
        self._model_name = model_path.removeprefix("responses/")
        self._model_info = _get_model_info(self._provider_name, self._model_name)

        self._prices = self._model_info if self._model_info.get("output_cost_per_token") else {}
        if endpoint.prices:
            self._prices = pricing.build_price_entry(endpoint.prices)

        # OpenAI's reasoning models accept tools, and retain reasoning between turns, only in the Responses API.
        requires_responses_api = not endpoint.api_base and bool(self._model_info.get("supports_reasoning"))
        self._uses_responses_api = self._provider_name == "openai" and (
            model_path.startswith("responses/") or requires_responses_api
        )
        has_search_tool = self._uses_responses_api or self._provider_name in ("anthropic", "gemini")
        self.supports_web_search = has_search_tool and bool(self._model_info.get("supports_web_search"))

        self._context_window = endpoint.context_tokens
        if not self._context_window and self._provider_name == "ollama_chat":
            self._context_window = OLLAMA_CONTEXT_TOKENS
        self._has_replied = False
        self._queried_reply_states: set[bool] = set()  # The values of `_has_replied` at each window query.

    async def get_context_window(self) -> int:
        """Return the context window from the settings, the server or litellm's table, in that order.

        The server is queried again after its first reply, since some report it only for a loaded model.
        """
        base_url = self._endpoint.api_base
        has_replied = self._has_replied
        can_query = base_url and self._provider_name in _OPENAI_COMPATIBLE_PROVIDERS
        if can_query and not self._context_window and has_replied not in self._queried_reply_states:
            api_key = read_api_key(self._endpoint.key)
            self._context_window = await query_context_window(base_url, self._model_name, api_key) or 0
            self._queried_reply_states.add(has_replied)
        return self._context_window or int(self._model_info.get("max_input_tokens") or MAX_CONTEXT_TOKENS)

    async def estimate_max_cost(self, request: ModelRequest) -> Spend:
        output_tokens = await self._compute_max_reply_tokens(request)
        return pricing.estimate_max_cost(
            self._prices, request.input_tokens, output_tokens, is_web_search=request.is_web_search
        )

    async def generate_reply(self, request: ModelRequest) -> ModelReplied:
        chunks: list[Any] = []
        arguments = await self._build_call_arguments(request)
        timeout_seconds = request.host_settings.reply_seconds
        try:
            with anyio.fail_after(timeout_seconds):
                await _read_stream(await litellm.acompletion(**arguments), chunks)
        except TimeoutError as error:
            reason = f"{self.model} did not complete its reply within {timeout_seconds:g} s"
            raise TransientModelError(reason, is_billed=True) from error
        except openai.OpenAIError as error:
            raise map_provider_error(self.model, self._endpoint, error, has_partial_reply=bool(chunks)) from error
        self._has_replied = True
        return await anyio.to_thread.run_sync(self._assemble_reply, chunks, request)

    def _assemble_reply(self, chunks: list[Any], request: ModelRequest) -> ModelReplied:
        """Join `chunks` into a reply. Raises TransientModelError if they contain none."""
        response: Any = litellm.stream_chunk_builder(chunks, messages=request.messages)
        if response is None or not response.choices:
            raise TransientModelError(f"{self.model} sent an empty stream", is_billed=False)
        choice = response.choices[0]
        spend = self._compute_spend(response)
        message = choice.message.model_dump(mode="json", exclude_none=True)
        if request.is_web_search:
            return ModelReplied(self.model, append_sources(message), spend, is_auxiliary=True)
        calls = parse_tool_calls(message, request, is_truncated=choice.finish_reason == "length")
        return ModelReplied(self.model, message, spend, calls, choice.finish_reason)

    def _compute_spend(self, response: Any) -> Spend:
        """Return the tokens and cost of `response`, using the cost that OpenRouter reports if there is one."""
        usage = response.usage
        estimate = pricing.estimate_max_cost(self._prices, usage.prompt_tokens, usage.completion_tokens)
        usd = estimate.usd
        unpriced_call_count = estimate.unpriced_call_count
        if self._provider_name == "openrouter" and isinstance(getattr(usage, "cost", None), int | float):
            usd = usage.cost
            unpriced_call_count = 0
        elif self._prices and self._prices is self._model_info:
            response.model = self._model_name  # A server may reply with a model name that has no price.
            usd = litellm.completion_cost(
                response, model=self._model_name, custom_llm_provider=self._provider_name
            )
        return Spend(
            usd,
            estimate.input_tokens,
            estimate.output_tokens,
            cached_tokens=getattr(usage.prompt_tokens_details, "cached_tokens", 0) or 0,
            call_count=1,
            unpriced_call_count=unpriced_call_count,
        )

    async def _compute_max_reply_tokens(self, request: ModelRequest) -> int:
        """Return `max_tokens` for `request`. Some servers reject a call unless a reply of that size would fit."""
        context_window = await self.get_context_window()
        remaining_tokens = context_window - request.input_tokens
        reply_tokens = max(min(context_window // 4, remaining_tokens), context_window // 16)
        model_limit = self._model_info.get("max_output_tokens") or MAX_REPLY_TOKENS
        return int(min(MAX_REPLY_TOKENS, reply_tokens, model_limit))

    async def _build_call_arguments(self, request: ModelRequest) -> dict[str, Any]:
        """Return the keyword arguments of `litellm.acompletion` for `request`."""
        route = "responses/" if self._uses_responses_api else ""
        arguments: dict[str, Any] = {
            "model": f"{self._provider_name}/{route}{self._model_name}",
            "messages": request.messages,
            "tools": request.tools,
            "max_tokens": await self._compute_max_reply_tokens(request),
            "stream": True,
            "stream_options": {"include_usage": True},
            "max_retries": 0,
            "timeout": request.host_settings.silence_seconds,
            "drop_params": True,
        }
        if request.is_web_search:
            arguments["tools"] = [dict(_SEARCH_TOOLS[self._provider_name])]
        elif "claude" in self._model_name and self._provider_name in _CLAUDE_PROVIDERS:
            arguments["messages"] = _add_cache_breakpoints(request.messages)
        if request.effort:
            arguments["reasoning_effort"] = request.effort
        if self._uses_responses_api:
            arguments |= {"store": False, "include": ["reasoning.encrypted_content"]}
        if self._uses_responses_api or (self._provider_name == "openai" and not self._endpoint.api_base):
            arguments["prompt_cache_key"] = compute_digest(request.run_id, request.task_id)
        if self._provider_name == "ollama_chat":
            # Ollama's default is too small, and it truncates a longer prompt without an error.
            arguments["num_ctx"] = self._context_window
        if self._endpoint.api_base:
            arguments["api_base"] = self._endpoint.api_base
        if self._endpoint.key or find_provider_config(self.model):
            # Local servers need no key, but the client requires one.
            arguments["api_key"] = read_api_key(self._endpoint.key) or "none"
        return arguments


async def _read_stream(stream: Any, chunks: list[Any]) -> None:
    """Append the chunks of `stream` to `chunks`, which keeps a partial reply on an error, and close `stream`."""
    try:
        async for chunk in stream:
            chunks.append(chunk)
            # The usage chunk is the last. Reading past it only makes litellm copy the history for its logs.
            if getattr(chunk, "usage", None) and any(map(_has_finish_reason, chunks[-2:])):
                break
    finally:
        # A provider bills until the stream is closed.
        with anyio.move_on_after(_STREAM_CLOSE_TIMEOUT_SECONDS, shield=True):
            await stream.aclose()


def _has_finish_reason(chunk: Any) -> bool:
    return any(choice.finish_reason for choice in chunk.choices)


def _parse_model_id(model: str, endpoint: EndpointSettings) -> tuple[str, str]:
    """Return litellm's provider name and model name for `model`. Raises HaltError if it cannot be called."""
    if "://" in model:  # litellm would treat it as a server URL and send it an API key.
        raise HaltError(f"invalid model id {model}: pass a server URL with --api-base", "--model ID")
    provider_name, separator, model_name = model.partition("/")
    if config := find_provider_config(model):
        if not read_api_key(endpoint.key) and not endpoint.api_base:
            raise HaltError(f"the model {model} needs {endpoint.key}, which is not set")
        return config.provider, model_name if separator else model
    if provider_name == "ollama":  # Only its chat API supports tools.
        return "ollama_chat", model_name
    if provider_name in litellm.provider_list:
        return provider_name, model_name
    if not endpoint.api_base:
        raise HaltError(f"invalid model id {model}: litellm has no provider {provider_name}", "--model ID")
    return "openai", model


def _get_model_info(provider_name: str, model_name: str) -> dict[str, Any]:
    """Return a copy of the model's entry in litellm's table, or an empty dict if this provider has none."""
    entry = litellm.model_cost.get(f"{provider_name}/{model_name}") or litellm.model_cost.get(model_name) or {}
    return dict(entry) if str(entry.get("litellm_provider")).startswith(provider_name) else {}


def _add_cache_breakpoints(messages: list[Message]) -> list[Message]:
    """Return `messages` with breakpoints on both prompts and at the ends of this request and the previous one.

    The previous request's end needs one because a cache lookup covers only the 20 blocks before a breakpoint.
    """
    breakpoint_indexes = {0, 1, len(messages) - 1}
    reply_indexes = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    if reply_indexes:
        breakpoint_indexes.add(reply_indexes[-1] - 1)
    return [
        message | _CACHE_BREAKPOINT if index in breakpoint_indexes else message
        for index, message in enumerate(messages)
    ]
