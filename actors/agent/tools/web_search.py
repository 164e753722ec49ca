"""The `web_search` tool, which runs a provider's search in a separate model call.

In the main conversation, the search results would have to be resent in a format that only that provider accepts.
"""

from contextlib import suppress
from dataclasses import replace
from typing import Annotated

from msgspec import Meta, Struct

from shipfold.actors.agent.model_call import (
    ModelUnavailableError,
    build_request,
    call_with_fallback,
    list_candidate_models,
)
from shipfold.actors.agent.tools.base import Tool
from shipfold.actors.llm.protocol import ContextOverflowError, ModelRequest, Provider
from shipfold.actors.runtime.task_context import TaskContext
from shipfold.events.errors import HaltError, InvalidInputError
from shipfold.events.limits import ATTEMPTS_BEFORE_FALLBACK

_SYSTEM_PROMPT = (
    "Search the web to answer the question. Report the facts that you found, with versions, dates and the URL "
    "of each source. State what you could not find."
)


class WebSearchArguments(Struct):
    """Search the web. Returns a short answer and the URLs of its sources."""

    query: Annotated[str, Meta(min_length=1, max_length=2000, description="A complete question.")]


async def build_search_tools(context: TaskContext) -> list[Tool]:
    """Return `web_search` if the stage sets `web`, the host allows network access and a task model can search."""
    if not context.stage.web or not context.host_settings.sandbox.network:
        return []
    search_models = []
    for model in list_candidate_models(context.run.settings, context.task, context.transcript):
        with suppress(HaltError):  # The turn's own model call reports the error.
            provider = await context.models.get_provider(model, context.host_settings)
            if provider.supports_web_search:
                search_models.append(model)
    if not search_models:
        return []

    async def search_web(arguments: WebSearchArguments) -> str:
        async def create_request(_: Provider) -> ModelRequest:
            messages = [
                {"role": "system", "content": _SYSTEM_PROMPT},
                {"role": "user", "content": arguments.query},
            ]
            request = build_request(
                context, messages, tools=[], input_tokens=len(_SYSTEM_PROMPT + arguments.query)
            )
            return replace(request, effort="", is_web_search=True)

        try:
            reply = await call_with_fallback(context, search_models, create_request, ATTEMPTS_BEFORE_FALLBACK)
        except (ModelUnavailableError, ContextOverflowError) as error:
            raise InvalidInputError(f"The search failed: {error}") from error
        return str(reply.message["content"])

    return [Tool("web_search", WebSearchArguments, search_web, "acts")]
