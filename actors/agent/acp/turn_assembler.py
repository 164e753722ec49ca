"""Groups an external agent's session updates into turns, so that its journal has the same form as a model's."""

import json
import re
import time
from dataclasses import dataclass, field
from typing import Any

import msgspec
from msgspec import Struct

from shipfold.actors.agent.acp.mcp_server import MCP_SERVER_NAME
from shipfold.actors.sandbox.command import truncate_middle
from shipfold.events.limits import MAX_READ_CHARACTERS
from shipfold.events.value_objects import Spend

# The titles that agents give to calls of shipfold's tools. Those are journaled when the MCP request arrives.
_MCP_CALL_TITLE = re.compile(
    rf"(Tool: )?(mcp[\W_]+)?{MCP_SERVER_NAME}[_./]+\w+|\w+ \({MCP_SERVER_NAME} MCP Server\)"
)


class _ReportedCost(Struct):
    amount: float
    currency: str


class _ReportedUsage(Struct, rename="camel"):
    total_tokens: int
    output_tokens: int | None = None
    cached_read_tokens: int | None = None

    def to_spend(self) -> Spend:
        output_tokens = max(0, self.output_tokens or 0)
        input_tokens = max(0, self.total_tokens - output_tokens)
        return Spend(0, input_tokens, output_tokens, self.cached_read_tokens or 0)


@dataclass
class AgentToolCall:
    """A call of one of the agent's built-in tools. `fields` is the union of the updates for it."""

    fields: dict[str, Any] = field(default_factory=dict)
    start_time: float = field(default_factory=time.monotonic)
    seconds: float = 0.0

    @property
    def is_finished(self) -> bool:
        return self.fields.get("status") in ("completed", "failed")

    @property
    def name(self) -> str:
        return "agent_" + re.sub(r"[^a-z_]", "", str(self.fields.get("kind", "other")))[:20]

    @property
    def arguments(self) -> str:
        """The title and input as a JSON object, truncated to about `MAX_READ_CHARACTERS`."""
        text = json.dumps({"title": self.fields.get("title", ""), "input": self.fields.get("rawInput")})
        if len(text) <= MAX_READ_CHARACTERS:
            return text
        return json.dumps({"input": truncate_middle(text, MAX_READ_CHARACTERS)})

    @property
    def output(self) -> str:
        text = _extract_text(self.fields.get("content"))
        if not text:
            raw_output = self.fields.get("rawOutput", "")
            text = raw_output if isinstance(raw_output, str) else json.dumps(raw_output)
        return truncate_middle(text)


class TurnAssembler:
    """Accumulates the text, tool calls and usage of one conversation until they are taken for the journal."""

    def __init__(self) -> None:
        self._text = ""
        self._calls: dict[str, AgentToolCall] = {}
        self._mcp_call_ids: set[str] = set()
        self._reported_usd: float | None = None  # The conversation's total, if reported since `take_spend`.
        self._reported_tokens = Spend()
        self._has_cumulative_usage = False
        self._recorded_spend = Spend()
        self._unpriced_call_count = 0

    def apply_update(self, update: dict[str, Any]) -> bool:
        """Apply `update` and return whether it completes a turn. Concurrent tool calls form one turn."""
        match update.get("sessionUpdate"):
            case "agent_message_chunk" if len(self._text) < MAX_READ_CHARACTERS:
                self._text += _extract_text(update.get("content"))[:MAX_READ_CHARACTERS]
            case "tool_call" | "tool_call_update":
                return self._apply_tool_update(str(update.get("toolCallId")), update)
            case "usage_update":
                cost = _parse_struct(update.get("cost"), _ReportedCost)
                if cost and cost.currency == "USD":
                    self._reported_usd = max(cost.amount, self._recorded_spend.usd)
                if usage := _parse_struct(update.get("cumulativeUsage"), _ReportedUsage):
                    self._reported_tokens = usage.to_spend()
                    self._has_cumulative_usage = True
        return False

    def _apply_tool_update(self, call_id: str, update: dict[str, Any]) -> bool:
        if call_id in self._mcp_call_ids or _MCP_CALL_TITLE.match(str(update.get("title"))):
            self._mcp_call_ids.add(call_id)
            self._calls.pop(call_id, None)
            return False
        is_new_call = call_id not in self._calls
        call = self._calls.setdefault(call_id, AgentToolCall())
        call.fields |= {key: value for key, value in update.items() if value is not None}
        call.seconds = time.monotonic() - call.start_time
        finished_flags = [open_call.is_finished for open_call in self._calls.values()]
        # A new call also ends the turn, so that a call that never finishes does not delay the others.
        return all(finished_flags) or (is_new_call and any(finished_flags))

    def end_prompt(self, response: dict[str, Any]) -> None:
        """Mark unfinished calls as failed, and add the usage in the `session/prompt` result `response`."""
        for call in self._calls.values():
            if not call.is_finished:
                call.fields["status"] = "failed"
        usage = _parse_struct(response.get("usage"), _ReportedUsage)
        if usage and not self._has_cumulative_usage:
            self._reported_tokens += usage.to_spend()

    def take_turn(self) -> tuple[str, list[AgentToolCall]]:
        """Remove and return the accumulated text and the finished tool calls."""
        text = self._text
        finished_calls = [call for call in self._calls.values() if call.is_finished]
        self._text = ""
        self._calls = {call_id: call for call_id, call in self._calls.items() if not call.is_finished}
        return text, finished_calls

    def take_spend(self, call_count: int) -> tuple[Spend, int]:
        """Return the spend since the last call of this method, and how many earlier unpriced calls it covers."""
        if self._reported_usd is None:
            usd = 0.0
            unpriced_call_count = call_count
            repriced_call_count = 0
        else:
            usd = self._reported_usd - self._recorded_spend.usd
            unpriced_call_count = 0
            repriced_call_count = self._unpriced_call_count
        spend = Spend(
            usd,
            input_tokens=max(0, self._reported_tokens.input_tokens - self._recorded_spend.input_tokens),
            output_tokens=max(0, self._reported_tokens.output_tokens - self._recorded_spend.output_tokens),
            cached_tokens=max(0, self._reported_tokens.cached_tokens - self._recorded_spend.cached_tokens),
            call_count=call_count,
            unpriced_call_count=unpriced_call_count,
        )
        self._unpriced_call_count += unpriced_call_count - repriced_call_count
        self._recorded_spend += spend
        self._reported_usd = None
        return spend, repriced_call_count


def _extract_text(content: Any) -> str:
    """Return the text of an ACP content block or a list of them. A diff is reduced to its path."""
    match content:
        case {"text": str(text)}:
            return text
        case {"type": "diff", "path": str(path)}:
            return f"Changed {path}."
        case {"content": nested_content}:
            return _extract_text(nested_content)
        case list():
            return "\n".join(filter(None, map(_extract_text, content)))
    return ""


def _parse_struct[T](value: Any, struct_type: type[T]) -> T | None:
    """Return `value` as a `struct_type`, or None if it does not match."""
    try:
        return msgspec.convert(value, struct_type)
    except msgspec.ValidationError:
        return None
