"""Converts a task's journal to spans for model calls, tool calls, transient errors and worker takeovers."""

from dataclasses import replace

import msgspec

from shipfold.events import journal as ev
from shipfold.projections.state.identifiers import TaskId
from shipfold.projections.traces.run_trace import RunTrace
from shipfold.projections.traces.spans import (
    Attributes,
    Measurement,
    Signal,
    Span,
    build_retry_measurement,
    mark_span_failed,
)

MAX_CONTENT_CHARACTERS = 32_000  # Per message, because collectors reject very large requests.
# The provider names of the OpenTelemetry semantic conventions, by litellm name, where the two differ.
PROVIDER_NAMES = {
    "gemini": "gcp.gemini",
    "vertex_ai": "gcp.vertex_ai",
    "bedrock": "aws.bedrock",
    "azure": "azure.ai.openai",
    "mistral": "mistral_ai",
    "xai": "x_ai",
}

type JsonObject = dict[str, object]


class TaskTrace:
    """The tracing state of the task `task_id`.

    If `capture_content` is true, a model call's span includes the reply and the messages added since the
    previous call, and a tool call's span includes its arguments and result.
    """

    def __init__(self, run_trace: RunTrace, task_id: str, *, capture_content: bool) -> None:
        self._run_trace = run_trace
        self._task_id = task_id
        self._capture_content = capture_content
        self._claim: ev.TaskClaimed | None = None
        self._previous_event: ev.JournalEvent | None = None
        self._in_flight_call: ev.ModelCalled | None = None
        self._pending_tool_calls: list[ev.ToolCall] = []
        self._new_system_prompt = ""
        self._new_messages: list[JsonObject] = []

    def apply_event(self, event: ev.JournalEvent) -> list[Signal]:
        """Apply `event`, and return the signals that it completes."""
        signals: list[Signal] = []
        match event:
            case ev.TaskClaimed():
                signals = self._trace_claim(event)
            case ev.TaskRetryScheduled():
                span = self._build_span(event.id, "setback", event.time, event.time)
                signals = [mark_span_failed(span, "setback", event.reason), build_retry_measurement("setback")]
            case ev.ConversationOpened():
                self._new_system_prompt = event.system_prompt
                self._new_messages = [_build_message("user", _build_text_part(event.prompt + event.notes))]
                self._pending_tool_calls = []
            case ev.AgentMessageSent():
                self._new_messages.append(_build_message("user", _build_text_part(event.text)))
            case ev.ModelCalled():
                signals = self._abort_in_flight_call(event.time, "unanswered", "no reply was recorded")
                self._in_flight_call = event
            case ev.ModelFailed():
                signals = self._abort_in_flight_call(event.time, "model_failed", event.reason)
                signals.append(build_retry_measurement("model"))
            case ev.ModelReplied() if self._in_flight_call:
                signals = self._trace_reply(self._in_flight_call, event)
            case ev.ToolsReturned():
                signals = [self._trace_tool_result(event, index) for index in range(len(event.results))]
        previous_event = self._previous_event
        if isinstance(previous_event, ev.ModelFailed) and previous_event.retry_time:
            signals.append(self._build_span(previous_event.id, "usage limit", previous_event.time, event.time))
        self._previous_event = event
        return signals

    def _build_span(
        self, key: str, name: str, start_time: float, end_time: float, extra_attributes: Attributes | None = None
    ) -> Span:
        """Return a child of the task's span, with an id derived from `key`."""
        trace_ids = self._run_trace.trace_ids
        attributes = {"shipfold.task": self._task_id} | (extra_attributes or {})
        if self._claim:
            attributes["shipfold.worker"] = self._claim.worker
        parent_id = trace_ids.derive_task_span_id(self._task_id, self._claim.epoch if self._claim else 0)
        return Span(trace_ids.derive_span_id(key), parent_id, name, start_time, end_time, attributes)

    def _trace_claim(self, claim: ev.TaskClaimed) -> list[Signal]:
        """Return the queue wait of an epoch's first claim, and a takeover span if `claim` replaces a worker."""
        previous_claim = self._claim
        previous_event = self._previous_event
        signals = self._abort_in_flight_call(
            claim.time, "unanswered", "the worker stopped before the reply arrived"
        )
        self._claim = claim
        if previous_claim is None or previous_claim.epoch != claim.epoch:
            request_time = self._run_trace.request_times.get((self._task_id, claim.epoch), claim.time)
            stage_name = TaskId(self._task_id).step.stage_name
            role = self._run_trace.run.workflow_index.stages[stage_name].assigned_role
            signals.append(Measurement("queue_wait", max(0.0, claim.time - request_time), {"shipfold.role": role}))
        if previous_claim and previous_event and not isinstance(previous_event, ev.TaskRetryScheduled):
            attributes: Attributes = {
                "shipfold.takeover.from": previous_claim.worker,
                "shipfold.takeover.to": claim.worker,
            }
            signals.append(self._build_span(claim.id, "takeover", previous_event.time, claim.time, attributes))
            signals.append(build_retry_measurement("takeover"))
        return signals

    def _end_model_call(self, call: ev.ModelCalled, end_time: float, reply_attributes: Attributes) -> Span:
        """Clear the in-flight call and return the span of `call`."""
        self._in_flight_call = None
        attributes = _build_model_attributes(call.model) | {"shipfold.turn": call.turn} | reply_attributes
        span = self._build_span(call.id, f"chat {call.model}", call.time, end_time, attributes)
        return replace(span, is_client=True)

    def _abort_in_flight_call(self, end_time: float, error_type: str, reason: str) -> list[Signal]:
        """Return a failed span for the in-flight model call, or an empty list if there is none."""
        if not self._in_flight_call:
            return []
        return [mark_span_failed(self._end_model_call(self._in_flight_call, end_time, {}), error_type, reason)]

    def _trace_reply(self, call: ev.ModelCalled, reply: ev.ModelReplied) -> list[Signal]:
        """Return the span of `call`, and measurements of its duration, tokens and cost."""
        spend = reply.spend
        model_attributes = _build_model_attributes(call.model)
        attributes: Attributes = {
            "gen_ai.response.model": reply.model,
            "gen_ai.response.finish_reasons": (reply.finish_reason,),
        }
        # An external agent's turn is journaled after its tools have run, and may report neither tokens nor cost.
        end_time = min(reply.time, call.time + spend.seconds) if spend.seconds else reply.time
        measurements = []
        if spend.call_count:
            measurements.append(Measurement("call_time", end_time - call.time, model_attributes))
        if spend.tokens:
            for token_type, token_count in (("input", spend.input_tokens), ("output", spend.output_tokens)):
                attributes[f"gen_ai.usage.{token_type}_tokens"] = token_count
                token_attributes = model_attributes | {"gen_ai.token.type": token_type}
                measurements.append(Measurement("tokens", token_count, token_attributes))
            attributes["gen_ai.usage.cache_read.input_tokens"] = spend.cached_tokens
        if spend.usd or spend.call_count > spend.unpriced_call_count:
            attributes["shipfold.cost.usd"] = spend.usd
            measurements.append(Measurement("cost", spend.usd, model_attributes))
        if self._capture_content:
            attributes |= self._build_content_attributes(reply)
        if not reply.is_auxiliary:
            self._new_system_prompt = ""
            self._new_messages = []
            self._pending_tool_calls = list(reply.tool_calls)
        return [self._end_model_call(call, end_time, attributes), *measurements]

    def _build_content_attributes(self, reply: ev.ModelReplied) -> Attributes:
        """Return `reply` and the input added since the previous call, as JSON-encoded `gen_ai.*` attributes."""
        reply_text = reply.message.get("content")
        parts = [_build_text_part(reply_text)] if isinstance(reply_text, str) and reply_text else []
        for tool_call in reply.tool_calls:
            arguments = tool_call.arguments[:MAX_CONTENT_CHARACTERS]
            parts.append({"type": "tool_call", "id": tool_call.id, "name": tool_call.name, "arguments": arguments})
        system_parts = [_build_text_part(self._new_system_prompt)] if self._new_system_prompt else []
        content = {
            "gen_ai.system_instructions": system_parts,
            "gen_ai.input.messages": self._new_messages,
            "gen_ai.output.messages": [
                _build_message("assistant", *parts) | {"finish_reason": reply.finish_reason}
            ],
        }
        return {name: msgspec.json.encode(value).decode() for name, value in content.items() if value}

    def _trace_tool_result(self, event: ev.ToolsReturned, index: int) -> Span:
        """Return the span of `event.results[index]`, which is the result of the oldest pending tool call."""
        result = event.results[index]
        arguments = self._pending_tool_calls.pop(0).arguments if self._pending_tool_calls else ""
        attributes: Attributes = {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": result.name,
            "gen_ai.tool.type": "function",
            "gen_ai.tool.call.id": result.call_id,
        }
        if self._capture_content:
            output = result.text[:MAX_CONTENT_CHARACTERS]
            attributes["gen_ai.tool.call.arguments"] = arguments[:MAX_CONTENT_CHARACTERS]
            attributes["gen_ai.tool.call.result"] = output
            response_part: JsonObject = {"type": "tool_call_response", "id": result.call_id, "response": output}
            self._new_messages.append(_build_message("tool", response_part))
        name = f"execute_tool {result.name}"
        span = self._build_span(f"{event.id}/{index}", name, event.time - result.seconds, event.time, attributes)
        if not result.is_error:
            return span
        return mark_span_failed(span, "tool_error", result.text if self._capture_content else "")


def _build_model_attributes(model: str) -> Attributes:
    """Return the provider and model name of `model`, which is `provider/name`, `agent:name` or a bare name."""
    provider, _, model_name = model.partition(":" if model.startswith("agent:") else "/")
    return {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": PROVIDER_NAMES.get(provider, provider),
        "gen_ai.request.model": model_name or model,
    }


def _build_text_part(text: str) -> JsonObject:
    return {"type": "text", "content": text[:MAX_CONTENT_CHARACTERS]}


def _build_message(role: str, *parts: JsonObject) -> JsonObject:
    return {"role": role, "parts": parts}
