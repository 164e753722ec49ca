"""Calls a task's model: reserves budget, journals the call, and retries or falls back without using a round."""

import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

from msgspec.structs import replace

from shipfold.actors.agent.messages import MessageBuilder, estimate_input_tokens
from shipfold.actors.agent.model_selection import get_task_effort, get_task_models
from shipfold.actors.host_config import AGENT_MODEL_PREFIX
from shipfold.actors.llm.protocol import (
    ContextOverflowError,
    Message,
    ModelRequest,
    Provider,
    RequestRejectedError,
    ToolSchema,
    TransientModelError,
)
from shipfold.actors.llm.registry import ModelRegistry
from shipfold.actors.runtime.task_context import TaskContext
from shipfold.events.errors import HaltError
from shipfold.events.journal import ModelCalled, ModelFailed, ModelReplied
from shipfold.events.limits import (
    ATTEMPTS_BEFORE_FALLBACK,
    FALLBACK_THRESHOLD_SECONDS,
    MAX_BILLED_ATTEMPTS,
    MAX_CONTEXT_TOKENS,
    MAX_MODEL_ATTEMPTS,
)
from shipfold.events.settings import Settings
from shipfold.projections.state.run import TaskState
from shipfold.projections.state.transcript import Transcript

logger = logging.getLogger(__name__)

type RequestFactory = Callable[[Provider], Awaitable[ModelRequest]]


class ModelUnavailableError(HaltError):
    """None of the models that were tried can serve the task. The run halts unless another fallback can."""


def list_candidate_models(settings: Settings, task: TaskState, transcript: Transcript) -> list[str]:
    """Return the models of `task` other than external agents, in order of preference.

    The model that replied last comes first because it has the conversation cached, unless the run was resumed.
    """
    models = [model for model in get_task_models(settings, task) if not model.startswith(AGENT_MODEL_PREFIX)]
    if transcript.replied_in_epoch:
        last_model = get_last_model(transcript)
        models.sort(key=lambda model: model != last_model)
    return models


def list_replies(transcript: Transcript) -> list[ModelReplied]:
    """Return the replies in the current conversation."""
    return [entry for entry in transcript.entries if isinstance(entry, ModelReplied)]


def get_last_model(transcript: Transcript) -> str:
    """Return the model of the last reply in the current conversation, or an empty string if it has none."""
    replies = list_replies(transcript)
    return replies[-1].model if replies else ""


async def get_context_window(context: TaskContext) -> int:
    """Return the context window, in tokens, of the task's first model that this host can call."""
    for model in list_candidate_models(context.run.settings, context.task, context.transcript):
        with suppress(HaltError):
            provider = await context.models.get_provider(model, context.host_settings)
            return await provider.get_context_window()
    return MAX_CONTEXT_TOKENS


def build_request(
    context: TaskContext, messages: list[Message], tools: list[ToolSchema], input_tokens: int
) -> ModelRequest:
    """Return a request for the task's next turn."""
    return ModelRequest(
        effort=get_task_effort(context.run.settings, context.task),
        run_id=context.run.id,
        task_id=context.task.id,
        turn_number=context.transcript.turn_count + 1,
        messages=messages,
        tools=tools,
        input_tokens=input_tokens,
        host_settings=context.host_settings,
    )


async def call_model(context: TaskContext, message_builder: MessageBuilder, tools: list[ToolSchema]) -> None:
    """Append the conversation's next reply to the journal. Raises ContextOverflowError or HaltError."""

    async def create_request(provider: Provider) -> ModelRequest:
        context_window = await provider.get_context_window()
        messages = await message_builder.build_messages(context.transcript, provider.model, context_window)
        return build_request(context, messages, tools, estimate_input_tokens(context.transcript, tools))

    models = list_candidate_models(context.run.settings, context.task, context.transcript)
    await call_with_fallback(context, models, create_request)


async def call_with_fallback(
    context: TaskContext,
    models: Sequence[str],
    create_request: RequestFactory,
    max_attempts: int = MAX_MODEL_ATTEMPTS,
) -> ModelReplied:
    """Return the first reply from any of `models`, calling each at most `max_attempts` times.

    Raises ContextOverflowError, or ModelUnavailableError once every model has failed permanently.
    """
    registry = context.models
    failure_counts = Counter[str]()
    billed_failure_counts = Counter[str]()
    permanent_errors: dict[str, HaltError] = {}
    while candidates := [model for model in models if model not in permanent_errors]:
        model = min(candidates, key=lambda name: _get_fallback_priority(registry, name, failure_counts[name]))
        outcome = await _attempt_call(context, model, create_request)
        if isinstance(outcome, ModelReplied):
            registry.responsive_models.add(model)
            for error in permanent_errors.values():
                registry.warn_once(f"falling back to {model}: {error}")
            return outcome
        if isinstance(outcome, HaltError):
            permanent_errors[model] = outcome
            continue

        failure_counts[model] += 1
        if outcome.is_billed:
            billed_failure_counts[model] += 1
        # An endpoint that has never responded is more likely misconfigured than temporarily down.
        has_responded = outcome.is_reachable or model in registry.responsive_models
        attempt_limit = max_attempts if has_responded else ATTEMPTS_BEFORE_FALLBACK
        if failure_counts[model] >= attempt_limit or billed_failure_counts[model] >= MAX_BILLED_ATTEMPTS:
            permanent_errors[model] = HaltError(f"no reply after {failure_counts[model]} attempts. {outcome}")
            continue
        delay_seconds = registry.apply_backoff(model, failure_counts[model], outcome.retry_after_seconds)
        if delay_seconds > FALLBACK_THRESHOLD_SECONDS / 3:
            logger.warning("%s: %s; backing off for %.0f s", context.task.id, outcome, delay_seconds)
    errors = list(permanent_errors.values())
    raise ModelUnavailableError("\n".join(map(str, errors)), errors[0].resume_flags)


def _get_fallback_priority(registry: ModelRegistry, model: str, failure_count: int) -> tuple[float, int]:
    """Return a sort key that moves `model` behind its fallbacks after a long cooldown or repeated failures."""
    cooldown_seconds = registry.get_cooldown_seconds(model)
    if cooldown_seconds <= FALLBACK_THRESHOLD_SECONDS:
        cooldown_seconds = 0
    return cooldown_seconds, failure_count // ATTEMPTS_BEFORE_FALLBACK


async def _attempt_call(
    context: TaskContext, model: str, create_request: RequestFactory
) -> ModelReplied | TransientModelError | HaltError:
    """Call `model` once and journal the outcome.

    An error specific to `model` is returned. ContextOverflowError and an exhausted budget's HaltError are raised.
    """
    try:
        provider = await context.models.get_provider(model, context.host_settings)
    except HaltError as error:
        return error
    request = await create_request(provider)
    max_cost = await provider.estimate_max_cost(request)
    await context.models.wait_until_available(provider.model)
    await context.reserve_budget(max_cost)
    await context.append_journal_event(ModelCalled(provider.model, request.turn_number, max_cost))
    start_time = time.monotonic()
    try:
        reply = await provider.generate_reply(request)
    except (TransientModelError, ContextOverflowError, HaltError) as error:
        # The cause may be a stale signature or an unsupported image, so the history is resent without either.
        strips_metadata = (
            isinstance(error, RequestRejectedError)
            and not request.is_web_search
            and context.transcript.can_strip_metadata
        )
        is_billed = isinstance(error, TransientModelError) and error.is_billed
        await context.append_journal_event(ModelFailed(str(error), is_billed, strips_metadata))
        if isinstance(error, ContextOverflowError):
            raise
        if strips_metadata:
            return TransientModelError(str(error), is_billed=False, retry_after_seconds=0)
        return error
    reply = replace(reply, spend=replace(reply.spend, seconds=time.monotonic() - start_time))
    await context.append_journal_event(reply)
    return reply
