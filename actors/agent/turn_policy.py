"""The policy between an agent's turns: task limits, reminders, steers, and compaction of the conversation."""

from itertools import dropwhile

from shipfold.actors.agent.messages import estimate_input_tokens
from shipfold.actors.agent.model_call import get_context_window, get_last_model, list_replies
from shipfold.actors.host_config import AGENT_MODEL_PREFIX
from shipfold.actors.llm.protocol import ContextOverflowError
from shipfold.actors.llm.response_parser import TRUNCATED_REPLY_MESSAGE
from shipfold.actors.runtime.task_context import TaskContext
from shipfold.actors.sandbox.command import truncate_middle
from shipfold.events import limits
from shipfold.events.journal import (
    AgentMessageSent,
    CompactionReason,
    ConversationOpened,
    ModelReplied,
    ToolResult,
)
from shipfold.events.results import BlockedResult
from shipfold.events.settings import Settings
from shipfold.projections.state.transcript import Transcript

WORKSPACE_RESTORED_MESSAGE = (
    "This task has moved to a new workspace. All your edits were restored, and setup has run again. "
    "Other files that git ignores, the contents of $TMPDIR and background processes were not restored."
)
RESULT_REJECTED_PREFIX = "Not accepted. Fix these errors, then call the tool again:"

_TURN_WARNING_THRESHOLD = 5
_MIN_TURNS_BEFORE_COMPACTION = 3  # Compacting a shorter conversation frees no space.
_MAX_NOTE_CHARACTERS = 16_000
_MAX_QUOTED_REPLY_CHARACTERS = 300
_COMPACTION_EXPLANATIONS: dict[CompactionReason, str] = {
    "full": "It became too long.",
    "overflow": "It exceeded your context window: request less output at a time.",
    "stuck": "It made no progress: take a different approach.",
    "lost": "It was interrupted.",
}
_NO_TOOL_CALL_REMINDER = (
    "Nobody reads a reply without a tool call. Use a tool, or end the task by calling `finish` or `blocked`."
)
_REPEATED_CALLS_REMINDER = (
    "Your last turns only repeated earlier calls. Try a different approach, or call `blocked` with the reason."
)
_TURN_LIMIT_REMINDER = (
    f"You have {_TURN_WARNING_THRESHOLD} turns left. Call `finish` or `blocked` no later than the last one."
)
_NOTES_REQUEST = (
    "The context window is nearly full, so the conversation will restart with the same task. Reply without a tool "
    "call, with the notes you will need: what is done, what you have learned, what failed, and the next steps."
)


def build_blocked_result(context: TaskContext, reason: str) -> BlockedResult:
    """Return a blocked result. In a build stage it includes the last snapshot, so that work can continue there."""
    return BlockedResult(summary=reason, head=context.transcript.snapshot if context.stage.kind == "build" else "")


def was_reported(transcript: Transcript, text: str) -> bool:
    """Return whether `text` is in a tool result that the model received before its last reply."""
    entries = reversed(transcript.entries)
    received_entries = dropwhile(lambda entry: not isinstance(entry, ModelReplied), entries)
    return any(isinstance(entry, ToolResult) and text in entry.text for entry in received_entries)


async def prepare_next_turn(context: TaskContext, *, is_restored: bool) -> BlockedResult | None:
    """Journal the messages for the next turn, or return a blocked result if the task must end.

    `is_restored` means that the workspace was recreated from a snapshot since the last turn.
    """
    transcript = context.transcript
    if reason := _describe_reached_limit(transcript, context.run.settings) or _describe_repair_limit(context):
        return build_blocked_result(context, reason)

    last_entry = transcript.entries[-1] if transcript.entries else None
    has_requested_notes = any(
        isinstance(entry, AgentMessageSent) and entry.reason == "notes" for entry in transcript.entries
    )
    if transcript.idle_turn_count >= 2 * limits.MAX_IDLE_TURNS:
        if transcript.restart_count:
            return build_blocked_result(context, _describe_lack_of_progress(list_replies(transcript)[-1]))
        await restart_conversation(context, "stuck")
    elif has_requested_notes and isinstance(last_entry, ModelReplied | ToolResult):
        await restart_conversation(context, "full")
    elif isinstance(last_entry, ModelReplied):
        reminder = TRUNCATED_REPLY_MESSAGE if last_entry.finish_reason == "length" else _NO_TOOL_CALL_REMINDER
        await context.append_journal_event(AgentMessageSent(reminder, "nudge"))
    elif isinstance(last_entry, ToolResult):
        await _send_message_after_tool_results(context)

    if is_restored and any(isinstance(entry, ToolResult) and entry.name == "run" for entry in transcript.entries):
        await context.append_journal_event(AgentMessageSent(WORKSPACE_RESTORED_MESSAGE, "restored"))
    for steer in context.run.steers[context.transcript.steer_count :]:
        await context.append_journal_event(AgentMessageSent(f"The user says: {steer}", "steer"))
    return None


async def _send_message_after_tool_results(context: TaskContext) -> None:
    """Journal a request for notes or a reminder, if one applies."""
    transcript = context.transcript
    if await _needs_compaction(context):
        await context.append_journal_event(AgentMessageSent(_NOTES_REQUEST, "notes"))
    elif transcript.idle_turn_count == limits.MAX_IDLE_TURNS:
        await context.append_journal_event(AgentMessageSent(_REPEATED_CALLS_REMINDER, "nudge"))
    elif _get_turn_limit(context) - transcript.turn_count == _TURN_WARNING_THRESHOLD:
        await context.append_journal_event(AgentMessageSent(_TURN_LIMIT_REMINDER, "nudge"))


def _get_turn_limit(context: TaskContext) -> int:
    turns = context.run.settings.turns
    return min(turns, limits.MAX_GATE_REPAIR_TURNS) if context.stage.write_options.repairs_gates else turns


def _describe_repair_limit(context: TaskContext) -> str | None:
    """Return the reason for ending a task that repairs gates and has used its own budget, or else None."""
    if not context.stage.write_options.repairs_gates:
        return None
    if context.transcript.turn_count >= limits.MAX_GATE_REPAIR_TURNS:
        return f"the task reached its cap of {limits.MAX_GATE_REPAIR_TURNS} turns"
    if context.transcript.spend.usd >= limits.MAX_GATE_REPAIR_USD:
        return f"the task reached its cap of ${limits.MAX_GATE_REPAIR_USD:g}"
    return None


def _describe_reached_limit(transcript: Transcript, settings: Settings) -> str | None:
    """Return the reason for ending a task that has reached its turn or time limit, or None if it has not."""
    if transcript.turn_count >= settings.turns:
        limit = f"{settings.turns} turns"
        setting_name = "turns"
    elif transcript.spend.seconds > settings.task_minutes * 60:
        limit = f"{settings.task_minutes:g} minutes"
        setting_name = "task_minutes"
    else:
        return None
    reason = f"the task reached its cap of {limit} without a result; the setting {setting_name} raises it"
    for entry in reversed(transcript.entries):
        if isinstance(entry, ToolResult) and entry.text.startswith(RESULT_REJECTED_PREFIX):
            errors = entry.text.removeprefix(RESULT_REJECTED_PREFIX)
            return f"{reason}. Its last result was rejected:{truncate_middle(errors, 1000)}"
    return reason


def _describe_lack_of_progress(last_reply: ModelReplied) -> str:
    """Return the reason for ending a task whose model made no progress even after a restart."""
    if last_reply.finish_reason == "content_filter":
        return f"the model {last_reply.model} declined the task repeatedly"
    if last_reply.finish_reason == "length":
        behavior = "repeatedly reached its output limit"
    elif any(call.validation_error for call in last_reply.tool_calls):
        behavior = "repeatedly sent malformed tool calls"
    elif last_reply.tool_calls:
        behavior = "only repeated earlier calls"
    else:
        behavior = "called no tool"
    reason = (
        f"the model {last_reply.model} {behavior}, even after a reminder and a restart; "
        "it may be too weak for this task"
    )
    # Some external agents report their errors as reply text.
    if reply_text := " ".join(str(last_reply.message.get("content") or "").split()):
        reason += f". Its last reply: {reply_text[:_MAX_QUOTED_REPLY_CHARACTERS]}"
    return reason


async def handle_context_overflow(context: TaskContext, error: ContextOverflowError) -> BlockedResult | None:
    """Compact the conversation, or return a blocked result if that cannot free enough space."""
    initial_prompt = context.transcript.initial_prompt
    assert initial_prompt
    reply_count = len(list_replies(context.transcript))
    if not reply_count or (initial_prompt.reason == "overflow" and reply_count < _MIN_TURNS_BEFORE_COMPACTION):
        reason = f"the task does not fit the model's context window, even without its history. {error}"
        return build_blocked_result(context, reason)
    await restart_conversation(context, "overflow")
    return None


async def _needs_compaction(context: TaskContext) -> bool:
    """Return whether the conversation is near its token limit. A long prompt raises it, if the model allows."""
    transcript = context.transcript
    assert transcript.initial_prompt
    if get_last_model(transcript).startswith(AGENT_MODEL_PREFIX):  # An external agent compacts its own context.
        return False
    prompt_tokens = len(transcript.initial_prompt.prompt) / 3
    max_tokens = min(0.75 * await get_context_window(context), limits.MAX_CONTEXT_TOKENS + prompt_tokens)
    has_enough_turns = len(list_replies(transcript)) >= _MIN_TURNS_BEFORE_COMPACTION
    return has_enough_turns and estimate_input_tokens(transcript) > max_tokens


async def restart_conversation(context: TaskContext, reason: CompactionReason) -> None:
    """Open a new conversation with the same prompts and a summary of the current one.

    The history is not edited instead, because providers reject a conversation whose prefix has changed.
    """
    transcript = context.transcript
    initial_prompt = transcript.initial_prompt
    assert initial_prompt
    max_characters = _MAX_NOTE_CHARACTERS
    if reason != "lost":
        max_characters = min(max_characters, await get_context_window(context) // 4)

    replies = list_replies(transcript)
    reply_texts = [str(reply.message["content"]) for reply in replies if reply.message.get("content")]
    if reason == "full" and not replies[-1].tool_calls:  # The last reply has the requested notes.
        earlier_notes = ""
        new_notes = "\n".join(reply_texts[-1:])
    else:
        earlier_notes = initial_prompt.notes
        new_notes = "\n".join(reply_texts[-3:])
    call_lines = [f"- {call.name} {call.arguments[:160]}" for reply in replies for call in reply.tool_calls]
    head = context.request.head
    changed_paths = await context.store.list_changed_paths(head, transcript.snapshot or head)

    sections = {
        "You began this task in an earlier conversation": (
            f"{_COMPACTION_EXPLANATIONS[reason]} Your changes to the files are preserved."
        ),
        "Earlier notes": truncate_middle(earlier_notes, max_characters // 3),
        "Your notes": truncate_middle(new_notes, max_characters),
        "Your last calls": "\n".join(call_lines[-20:])[-max_characters // 3 :],
        "Files that you have changed": truncate_middle("\n".join(changed_paths), max_characters // 2),
        "Messages from the user": "\n".join(context.run.steers[: transcript.steer_count]),
    }
    notes = "\n\n".join(f"# {title}\n{text}" for title, text in sections.items() if text)
    await context.append_journal_event(
        ConversationOpened(initial_prompt.system_prompt, initial_prompt.prompt, notes, reason)
    )
