"""The events of a task's journal: claims, model calls, tool results and external side effects."""

from typing import Any, Literal

from msgspec import field

from shipfold.events.base import Event, InvalidMessageSkipped, ValueObject
from shipfold.events.results import TaskResult
from shipfold.events.value_objects import Spend

CompactionReason = Literal["full", "overflow", "stuck", "lost"]


class ToolCall(ValueObject, frozen=True):
    """A tool invocation that a model requested."""

    id: str
    name: str
    arguments: str  # JSON text.
    validation_error: str = field(default="", name="fault")  # If set, the call must not be executed.


class ToolResult(ValueObject, frozen=True):
    """The output of one tool call."""

    call_id: str = field(name="call")
    name: str
    text: str
    is_error: bool = field(default=False, name="failed")
    images: tuple[str, ...] = ()  # Blob names.
    seconds: float = 0.0


class TaskClaimed(Event, frozen=True, tag="task.claimed"):
    """A worker claimed the task. This supersedes any earlier claim."""

    worker: str
    host: str
    epoch: int = 0


class TaskRetryScheduled(Event, frozen=True, tag="task.set_back"):
    """A transient error occurred. The task is retried after a backoff."""

    reason: str


class ConversationOpened(Event, frozen=True, tag="conversation.opened"):
    """Starts a conversation. It replaces any earlier conversation, of which only `notes` is retained."""

    system_prompt: str = field(name="system")
    prompt: str
    notes: str = ""
    reason: Literal["start", "full", "overflow", "stuck", "lost"] = field(default="start", name="why")


class AgentMessageSent(Event, frozen=True, tag="agent.told"):
    """Appends a user-role message to the conversation."""

    text: str
    reason: Literal["nudge", "steer", "restored", "notes"] = field(name="why")


class ModelCalled(Event, frozen=True, tag="model.called"):
    """Recorded before the request is sent. If no outcome is recorded, the call is charged at its maximum cost."""

    model: str
    turn: int
    max_cost: Spend = field(name="at_most")


class ModelReplied(Event, frozen=True, tag="model.replied"):
    """A model's response and its cost."""

    model: str
    message: dict[str, Any]  # Stored verbatim, because providers require their signatures back unmodified.
    spend: Spend
    tool_calls: tuple[ToolCall, ...] = field(default=(), name="calls")
    finish_reason: str = field(default="stop", name="finish")
    # Billed, but not a conversation turn: a web search, or an external agent's usage report.
    is_auxiliary: bool = field(default=False, name="aside")
    repriced_call_count: int = field(default=0, name="settles")  # Earlier unpriced calls that `spend` covers.


class ModelFailed(Event, frozen=True, tag="model.failed"):
    """A model call failed."""

    reason: str
    billed: bool  # False if the provider rejected the request without processing it.
    # If true, the existing messages are sent without reasoning blocks, signatures or images from now on.
    strips_provider_metadata: bool = field(default=False, name="sheds")
    retry_time: float = field(default=0.0, name="until")  # The Unix time at which a usage limit resets.


class ToolsReturned(Event, frozen=True, tag="tools.returned"):
    """The results of pending tool calls, in call order."""

    results: tuple[ToolResult, ...]
    snapshot: str = ""  # A commit id, if files changed.


class EffectIntended(Event, frozen=True, tag="effect.intended"):
    """Recorded before an external side effect starts."""

    effect: str
    detail: str = ""


class EffectCompleted(Event, frozen=True, tag="effect.done"):
    """Recorded after an external side effect completes, so that it is not repeated."""

    effect: str
    detail: str = ""


class TaskResultRecorded(Event, frozen=True, tag="task.concluded"):
    """The task's result, recorded before `task.finished` is appended to the run."""

    result: TaskResult


JournalEvent = (
    TaskClaimed
    | TaskRetryScheduled
    | ConversationOpened
    | AgentMessageSent
    | ModelCalled
    | ModelReplied
    | ModelFailed
    | ToolsReturned
    | EffectIntended
    | EffectCompleted
    | TaskResultRecorded
    | InvalidMessageSkipped
)
