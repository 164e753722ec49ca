"""Folds a task's journal into the conversation for the next model call, and the task's spend."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import assert_never

from msgspec.structs import replace

from shipfold.events import journal
from shipfold.events.base import InvalidMessageSkipped
from shipfold.events.results import TaskResult
from shipfold.events.value_objects import Spend, compute_digest

TranscriptEntry = journal.AgentMessageSent | journal.ModelReplied | journal.ToolResult
IMAGE_BYTES = 5000  # The length of a text that costs as many tokens as one screenshot.


@dataclass
class Transcript:
    """The result of folding a task's journal."""

    initial_prompt: journal.ConversationOpened | None = None
    entries: list[TranscriptEntry] = field(default_factory=list)  # Append-only until the next conversation.
    pending_tool_calls: list[journal.ToolCall] = field(default_factory=list)
    context_tokens: int = 0  # The provider's count in the latest reply.
    unsent_bytes: int = 0  # Added since the latest reply.
    stripped_entry_count: int = 0  # Leading entries that are sent without reasoning, signatures or images.
    replied_in_epoch: bool = False  # A model has replied since the run was last resumed.
    turn_count: int = 0
    idle_turn_count: int = 0  # Consecutive turns with no tool call, or only repeated calls.
    tool_call_fingerprints: set[str] = field(default_factory=set)
    restart_count: int = 0  # Conversations that were restarted because the agent was stuck.
    steer_count: int = 0
    snapshot: str = ""

    claim: journal.TaskClaimed | None = None
    claims_without_progress: int = 0
    transient_error_count: int = 0
    in_flight_call: journal.ModelCalled | None = None
    last_failure: journal.ModelFailed | None = None  # Cleared by the next call or claim.
    billed_spend: Spend = field(default_factory=Spend)
    models: dict[str, Spend] = field(default_factory=dict)  # `billed_spend`, broken down by model.
    intended_effects: dict[str, str] = field(default_factory=dict)
    completed_effects: dict[str, str] = field(default_factory=dict)
    result: TaskResult | None = None

    @property
    def spend(self) -> Spend:
        """The billed spend plus the maximum cost of the call in flight."""
        if self.in_flight_call:
            return self.billed_spend + self.in_flight_call.max_cost
        return self.billed_spend

    @property
    def can_strip_metadata(self) -> bool:
        return self.stripped_entry_count < len(self.entries)


def fold_journal_events(events: Iterable[journal.JournalEvent]) -> Transcript:
    """Return the state that results from applying `events` to an empty Transcript."""
    transcript = Transcript()
    for event in events:
        apply_journal_event(transcript, event)
    return transcript


def apply_journal_event(transcript: Transcript, event: journal.JournalEvent) -> None:
    """Apply `event` to `transcript`."""
    match event:
        case journal.TaskClaimed():
            _apply_claim(transcript, event)
        case journal.TaskRetryScheduled():
            transcript.transient_error_count += 1
        case journal.ConversationOpened():
            _open_conversation(transcript, event)
        case journal.AgentMessageSent():
            transcript.entries.append(event)
            transcript.unsent_bytes += _count_bytes(event.text)
            if event.reason == "steer":
                transcript.steer_count += 1
        case journal.ModelCalled():
            _charge_unanswered_call(transcript)
            transcript.in_flight_call = event
            transcript.last_failure = None
        case journal.ModelReplied() if event.is_auxiliary:
            # The tool result already includes the duration of this call.
            _charge_call(transcript, event.model, replace(_get_net_spend(event), seconds=0))
        case journal.ModelReplied():
            _apply_reply(transcript, event)
        case journal.ModelFailed():
            if event.billed:
                _charge_unanswered_call(transcript)
            transcript.in_flight_call = None
            transcript.last_failure = event
            if event.strips_provider_metadata:
                transcript.stripped_entry_count = len(transcript.entries)
        case journal.ToolsReturned():
            _apply_tool_results(transcript, event)
        case journal.EffectIntended():
            transcript.intended_effects[event.effect] = event.detail
        case journal.EffectCompleted():
            transcript.completed_effects[event.effect] = event.detail
        case journal.TaskResultRecorded():
            transcript.result = event.result
        case InvalidMessageSkipped():
            pass
        case _:
            assert_never(event)


def _apply_claim(transcript: Transcript, event: journal.TaskClaimed) -> None:
    if transcript.claim and transcript.claim.epoch != event.epoch:  # The user has resumed the run.
        transcript.claims_without_progress = 0
        transcript.transient_error_count = 0
        transcript.replied_in_epoch = False
    transcript.claim = event
    transcript.last_failure = None
    transcript.claims_without_progress += 1
    _charge_unanswered_call(transcript)


def _open_conversation(transcript: Transcript, event: journal.ConversationOpened) -> None:
    transcript.initial_prompt = event
    transcript.entries = []
    transcript.pending_tool_calls = []
    transcript.context_tokens = 0
    transcript.unsent_bytes = _count_bytes(event.system_prompt + event.prompt + event.notes)
    transcript.stripped_entry_count = 0
    transcript.idle_turn_count = 0
    transcript.tool_call_fingerprints.clear()
    if event.reason == "stuck":
        transcript.restart_count += 1


def _apply_reply(transcript: Transcript, reply: journal.ModelReplied) -> None:
    transcript.entries.append(reply)
    transcript.replied_in_epoch = True
    transcript.pending_tool_calls = list(reply.tool_calls)
    _charge_call(transcript, reply.model, _get_net_spend(reply))
    transcript.context_tokens = reply.spend.tokens
    transcript.unsent_bytes = 0
    transcript.turn_count += 1
    transcript.idle_turn_count += 1  # Reset by the result of a new tool call.
    transcript.claims_without_progress = 0
    transcript.transient_error_count = 0


def _apply_tool_results(transcript: Transcript, event: journal.ToolsReturned) -> None:
    """Match the results with the pending tool calls, in order. A result without a pending call is ignored."""
    transcript.snapshot = event.snapshot or transcript.snapshot
    for result in event.results[: len(transcript.pending_tool_calls)]:
        call = transcript.pending_tool_calls.pop(0)
        transcript.entries.append(result)
        transcript.unsent_bytes += _count_bytes(result.text) + IMAGE_BYTES * len(result.images)
        transcript.billed_spend += Spend(seconds=result.seconds)
        # The output is excluded, because timings in it would give a repeated command a new fingerprint.
        fingerprint = compute_digest(call.name, call.arguments, transcript.snapshot, *result.images)
        if fingerprint not in transcript.tool_call_fingerprints and not call.validation_error:
            transcript.tool_call_fingerprints.add(fingerprint)
            transcript.idle_turn_count = 0


def _count_bytes(text: str) -> int:
    return len(text.encode(errors="replace"))


def _get_net_spend(reply: journal.ModelReplied) -> Spend:
    """Return the spend of `reply`, with the earlier calls that it prices subtracted from the unpriced count."""
    return reply.spend + Spend(unpriced_call_count=-reply.repriced_call_count)


def _charge_call(transcript: Transcript, model: str, spend: Spend) -> None:
    transcript.billed_spend += spend
    transcript.models[model] = transcript.models.get(model, Spend()) + spend
    transcript.in_flight_call = None


def _charge_unanswered_call(transcript: Transcript) -> None:
    """Charge the call in flight, if there is one, at its maximum cost."""
    if call := transcript.in_flight_call:
        _charge_call(transcript, call.model, call.max_cost)
