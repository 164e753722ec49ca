"""Spans, measurements and trace ids. Ids and times derive from events, so every process builds the same spans."""

import hashlib
import re
from dataclasses import dataclass, field, replace
from typing import Literal

from shipfold.events.run import RunStarted
from shipfold.events.value_objects import Spend

type Attributes = dict[str, str | int | float | bool | tuple[str, ...]]
type MetricName = Literal["tokens", "cost", "call_time", "task_time", "queue_wait", "retries"]

MAX_ERROR_CHARACTERS = 500
_TRACEPARENT_PATTERN = re.compile(
    r"(?!ff)[0-9a-f]{2}-(?!0{32})(?P<trace_id>[0-9a-f]{32})-(?!0{16})(?P<span_id>[0-9a-f]{16})-[0-9a-f]{2}(-.*)?"
)
_TRACE_ID_BYTES = 16
_SPAN_ID_BYTES = 8


@dataclass(frozen=True)
class Span:
    """A span, with Unix timestamps. A nonempty `error` marks it as failed."""

    id: int
    parent_id: int | None
    name: str
    start_time: float
    end_time: float = 0.0
    attributes: Attributes = field(default_factory=dict)
    error: str = ""
    is_client: bool = False  # Whether it represents a request to another service.


@dataclass(frozen=True)
class Measurement:
    """A value to record in the histogram or counter `metric`."""

    metric: MetricName
    value: float
    attributes: Attributes


type Signal = Span | Measurement


@dataclass(frozen=True)
class TraceIds:
    """Derives the trace id and span ids of the run that `start_event` started."""

    start_event: RunStarted

    @property
    def trace_id(self) -> int:
        """The trace id in the request's `traceparent` header if valid, otherwise a hash of the run's identity."""
        match = self._match_traceparent()
        return int(match["trace_id"], 16) if match else self._derive_id(_TRACE_ID_BYTES)

    @property
    def caller_span_id(self) -> int | None:
        """The span id in the request's `traceparent` header, or None if that is missing or invalid."""
        match = self._match_traceparent()
        return int(match["span_id"], 16) if match else None

    def derive_span_id(self, *key_parts: object) -> int:
        """Return the id of the span that `key_parts` identifies within the run."""
        return self._derive_id(_SPAN_ID_BYTES, *key_parts)

    def derive_task_span_id(self, task_id: str, epoch: int) -> int:
        """Return the id of a task's span. It depends on `epoch`, because a halt ends the task's previous span."""
        return self.derive_span_id("task", task_id, epoch)

    def _match_traceparent(self) -> re.Match[str] | None:
        return _TRACEPARENT_PATTERN.fullmatch(self.start_event.traceparent.strip())

    def _derive_id(self, byte_count: int, *key_parts: object) -> int:
        key = "\0".join(map(str, (self.start_event.run_id, self.start_event.id, *key_parts)))
        return int.from_bytes(hashlib.sha256(key.encode()).digest()[:byte_count])


def mark_span_failed(span: Span, error_type: str, reason: str) -> Span:
    """Return `span` with `error_type` and the first line of `reason`. Later lines may quote code or output."""
    error = reason.strip().partition("\n")[0][:MAX_ERROR_CHARACTERS] or error_type
    return replace(span, error=error, attributes=span.attributes | {"error.type": error_type})


def build_retry_measurement(cause: str) -> Measurement:
    """Return an increment of the retry counter, labelled with `cause`."""
    return Measurement("retries", 1, {"shipfold.retry.cause": cause})


def build_spend_attributes(spend: Spend) -> Attributes:
    """Return the totals in `spend` for a task or run span, omitting the cost if any call is unpriced.

    These spans do not use `gen_ai.usage`, because viewers sum that attribute over all spans.
    """
    cost_attributes: Attributes = {} if spend.unpriced_call_count else {"shipfold.cost.usd": spend.usd}
    return cost_attributes | {"shipfold.tokens": spend.tokens, "shipfold.calls": spend.call_count}
