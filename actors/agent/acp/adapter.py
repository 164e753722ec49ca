"""Adapts an external agent to the turn loop, which then applies the same limits and checks as for a model."""

import base64
import json
import logging
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from pathlib import Path

import anyio
from anyio.abc import TaskGroup
from msgspec.structs import replace

from shipfold.actors.agent import turn_policy
from shipfold.actors.agent.acp.mcp_server import MCP_SERVER_NAME, McpToolCall, serve_mcp_tools
from shipfold.actors.agent.acp.process import get_agent_home, launch_agent, remove_agent_home
from shipfold.actors.agent.acp.session import AcpSession, ExternalAgentError, PromptResult, SessionUpdate
from shipfold.actors.agent.acp.turn_assembler import AgentToolCall, TurnAssembler
from shipfold.actors.agent.model_call import ModelUnavailableError, get_last_model
from shipfold.actors.agent.model_selection import get_task_effort
from shipfold.actors.concurrency import unwrap_exception_group
from shipfold.actors.llm.protocol import ToolSchema
from shipfold.actors.llm.response_parser import build_call_id
from shipfold.actors.runtime.task_context import TaskContext
from shipfold.actors.secrets.free_text import redact_json
from shipfold.actors.workspace.workspace import Workspace
from shipfold.events.errors import HaltError, TransientError
from shipfold.events.journal import (
    AgentMessageSent,
    ConversationOpened,
    EffectCompleted,
    ModelCalled,
    ModelFailed,
    ModelReplied,
    ToolCall,
    ToolResult,
    ToolsReturned,
)
from shipfold.events.limits import ATTEMPTS_BEFORE_FALLBACK, MAX_USAGE_LIMIT_WAIT_DAYS, USAGE_LIMIT_POLL_SECONDS
from shipfold.events.value_objects import Spend
from shipfold.projections.formatting import format_duration

logger = logging.getLogger(__name__)

_SESSION_EFFECT = "agent session"  # Stored in journals. Its detail is the model id and the session id.
_TOOL_INSTRUCTIONS = (
    "Read files, edit files and run commands with your own tools. {tool_names} are tools of the MCP server "
    "`{server_name}`, and may have its name as a prefix. The project is in {root}."
)
_RESTRICTED_NETWORK_INSTRUCTIONS = (
    " Your sandbox has its own loopback interface, and can connect only to package registries and to hosts that "
    "the user has allowed. If the task needs another address, name it: the user can add it to sandbox.hosts."
)
_CONTINUE_MESSAGE = "You were interrupted. Continue the task."
_RESULT_ACCEPTED_MESSAGE = "Accepted. The task is over: stop now, and make no further calls."
_SECRET_IN_CALL_MESSAGE = (
    "Not executed: the arguments contain the value of a secret. Call the tool again without that value."
)
_USAGE_LIMIT_MESSAGE = "{model} has reached its usage limit"
_MAX_USAGE_LIMIT_WAIT_SECONDS = MAX_USAGE_LIMIT_WAIT_DAYS * 86_400
_SHUTDOWN_TIMEOUT_SECONDS = 30
_CANCEL_TIMEOUT_SECONDS = 3
_QUEUE_CAPACITY = 256
_UNPRICED_CALL = Spend(call_count=1, unpriced_call_count=1)
_FINISH_REASON_BY_STOP_REASON = {"max_tokens": "length", "refusal": "content_filter"}

type _AgentMessage = SessionUpdate | McpToolCall | PromptResult


class ExternalAgentAdapter:
    """Runs an external agent one turn at a time.

    All messages from the agent go through one queue, so only the turn loop's task writes to the journal.
    """

    def __init__(
        self,
        context: TaskContext,
        workspace: Workspace,
        model: str,
        agent_home: Path,
        task_group: TaskGroup,
        *,
        is_last_candidate: bool,
    ) -> None:
        self._context = context
        self._workspace = workspace
        self._model = model
        self._agent_home = agent_home
        self._task_group = task_group
        self._is_last_candidate = is_last_candidate
        self._sender, self._receiver = anyio.create_memory_object_stream[_AgentMessage](_QUEUE_CAPACITY)
        self._assembler = TurnAssembler()
        self._session_prompt: ConversationOpened | None = None  # Identifies the agent's current conversation.
        self._unsent_messages: list[str] = []
        self._forwarded_entry_count = len(context.transcript.entries)
        self._pending_call: tuple[str, McpToolCall] | None = None  # With its id in the journal.
        self._is_prompt_active = False
        self._last_prompt = ""
        self._has_reply_to_prompt = False
        self._usage_limit_wait_seconds = 0.0  # The total since the last tool call.
        self._turn_start_time = time.monotonic()

    async def start_agent(self, exit_stack: AsyncExitStack, schemas: list[ToolSchema]) -> None:
        """Start the MCP server for `schemas` and the agent process, both owned by `exit_stack`.

        The task's previous session is loaded if possible. Otherwise the conversation restarts from a summary.
        """
        exit_stack.enter_context(self._sender)
        exit_stack.enter_context(self._receiver)
        self._mcp_server_config, self._mcp_port = await exit_stack.enter_async_context(
            serve_mcp_tools(schemas, self._sender.send)
        )
        self._tool_instructions = self._format_tool_instructions(schemas)
        if await self._resume_session(exit_stack):
            return
        remove_agent_home(self._agent_home)
        if get_last_model(self._context.transcript):
            await turn_policy.restart_conversation(self._context, "lost")
        await self._start_process(exit_stack)

    def _format_tool_instructions(self, schemas: list[ToolSchema]) -> str:
        tool_names = ", ".join(f"`{schema['function']['name']}`" for schema in schemas)
        instructions = _TOOL_INSTRUCTIONS.format(
            tool_names=tool_names, server_name=MCP_SERVER_NAME, root=self._workspace.root
        )
        sandbox_settings = self._context.host_settings.sandbox
        if sandbox_settings.enabled and sandbox_settings.network == "restricted":
            instructions += _RESTRICTED_NETWORK_INSTRUCTIONS
        return instructions

    async def _resume_session(self, exit_stack: AsyncExitStack) -> bool:
        """Start the agent with the session recorded in the journal, and return whether that succeeded."""
        transcript = self._context.transcript
        session_model, _, session_id = transcript.completed_effects.get(_SESSION_EFFECT, "").rpartition("\n")
        is_current = session_model == self._model == get_last_model(transcript)
        # A session that loads may still be rejected by the provider, so it is abandoned after a second error.
        if not is_current or not self._agent_home.exists() or transcript.transient_error_count >= 2:
            return False
        async with AsyncExitStack() as attempt_stack:
            with suppress(ExternalAgentError):
                await self._start_process(attempt_stack)
                if self._session.supports_loading:
                    await self._open_conversation(session_id)
                    self._unsent_messages = [
                        turn_policy.WORKSPACE_RESTORED_MESSAGE,
                        self._tool_instructions,
                        _CONTINUE_MESSAGE,
                    ]
                    await exit_stack.enter_async_context(attempt_stack.pop_all())
                    return True
        return False

    async def _start_process(self, exit_stack: AsyncExitStack) -> None:
        """Launch the agent and connect to it. Raises ModelUnavailableError if this host cannot run it."""
        host_settings = self._context.host_settings
        try:
            command = await exit_stack.enter_async_context(
                launch_agent(self._model, host_settings, self._workspace, self._agent_home, self._mcp_port)
            )
        except HaltError as error:
            raise ModelUnavailableError(str(error), error.resume_flags) from error
        self._session = await exit_stack.enter_async_context(aclosing(AcpSession(command, self._sender.send)))
        await self._session.initialize_connection()

    async def _open_conversation(self, session_id: str = "") -> None:
        effort = get_task_effort(self._context.run.settings, self._context.task)
        await self._session.open_conversation(
            str(self._workspace.root), self._mcp_server_config, effort, session_id
        )
        self._session_prompt = self._context.transcript.initial_prompt

    async def run_turn(self) -> None:
        """Append the agent's next turn to the journal. At the task's time limit, the turn ends incomplete."""
        await self._context.reserve_budget(Spend(call_count=1))
        await self._complete_pending_call()
        await self._queue_new_messages()
        await self._record_call_start()
        remaining_seconds = self._get_remaining_seconds()
        while True:
            if not self._is_prompt_active:
                await self._start_prompt()
            message = None
            with anyio.move_on_after(remaining_seconds - (time.monotonic() - self._turn_start_time)):
                message = await self._receiver.receive()
            if isinstance(message, PromptResult):
                self._end_prompt(message)
                # A prompt is cancelled to deliver unsent messages, and some agents then report an error.
                if message.error and (message.error.is_rate_limited or not self._unsent_messages):
                    await self._handle_agent_error(message.error)
                    remaining_seconds = self._get_remaining_seconds()
                elif not self._unsent_messages:
                    stop_reason = str(message.response.get("stopReason"))
                    await self._record_turn(finish_reason=_FINISH_REASON_BY_STOP_REASON.get(stop_reason, "stop"))
                    return
            elif message is None or isinstance(message, McpToolCall):
                await self._record_turn(message)
                return
            elif self._assembler.apply_update(message):
                await self._record_turn()
                return

    def _get_remaining_seconds(self) -> float:
        return self._context.run.settings.task_minutes * 60 - self._context.transcript.spend.seconds

    async def _record_call_start(self) -> None:
        turn_number = self._context.transcript.turn_count + 1
        await self._context.append_journal_event(ModelCalled(self._model, turn_number, _UNPRICED_CALL))

    async def _complete_pending_call(self) -> None:
        """Respond to the MCP call of the previous turn with the result that the loop journaled for it."""
        if self._pending_call is None:
            return
        call_id, mcp_call = self._pending_call
        self._pending_call = None
        for entry in reversed(self._context.transcript.entries):
            if isinstance(entry, ToolResult) and entry.call_id == call_id:
                images = [await self._context.bus.blobs.read_blob(blob_name) for blob_name in entry.images]
                encoded_images = tuple(base64.b64encode(image).decode() for image in images)
                mcp_call.set_result(entry.text, is_error=entry.is_error, images=encoded_images)
                return
        mcp_call.set_result("Stop.", is_error=True)  # The conversation has been restarted since the call.

    async def _queue_new_messages(self) -> None:
        """Queue the messages journaled since the last turn, and cancel an active prompt to deliver them."""
        transcript = self._context.transcript
        initial_prompt = transcript.initial_prompt
        assert initial_prompt
        if self._session_prompt is not initial_prompt:
            self._unsent_messages = [
                initial_prompt.system_prompt,
                self._tool_instructions,
                initial_prompt.prompt,
                initial_prompt.notes,
            ]
            self._forwarded_entry_count = 0
        new_entries = transcript.entries[self._forwarded_entry_count :]
        self._unsent_messages += [entry.text for entry in new_entries if isinstance(entry, AgentMessageSent)]
        self._forwarded_entry_count = len(transcript.entries)
        if self._is_prompt_active and self._unsent_messages:
            await self._session.cancel_prompt()

    async def _start_prompt(self) -> None:
        """Send the unsent messages in a background task, in a new session if the conversation was restarted."""
        context = self._context
        await self._wait_for_cooldown()
        if self._session_prompt is not context.transcript.initial_prompt:
            await self._open_conversation()
            await self._record_remaining_spend()
            self._assembler = TurnAssembler()
            await context.append_journal_event(
                EffectCompleted(_SESSION_EFFECT, f"{self._model}\n{self._session.id}")
            )
        if context.transcript.in_flight_call is None:
            await self._record_call_start()
        self._last_prompt = "\n\n".join(filter(None, self._unsent_messages)) or _CONTINUE_MESSAGE
        self._unsent_messages = []
        self._is_prompt_active = True
        self._has_reply_to_prompt = False
        self._task_group.start_soon(self._run_prompt, self._last_prompt)

    async def _wait_for_cooldown(self) -> None:
        """Wait until the agent's usage limit resets. The wait does not count toward the task's time limit."""
        context = self._context
        wait_start_time = time.monotonic()
        cooldown_seconds = context.models.get_cooldown_seconds(self._model)
        if context.transcript.in_flight_call and cooldown_seconds > 0:  # Another task reached the limit.
            reason = _USAGE_LIMIT_MESSAGE.format(model=self._model)
            await context.append_journal_event(
                ModelFailed(reason, billed=False, retry_time=time.time() + cooldown_seconds)
            )
        await context.models.wait_until_available(self._model)
        self._turn_start_time += time.monotonic() - wait_start_time

    async def _run_prompt(self, text: str) -> None:
        await self._sender.send(await self._session.send_prompt(text))

    def _end_prompt(self, result: PromptResult) -> None:
        self._is_prompt_active = False
        self._assembler.end_prompt(result.response)

    async def _record_turn(self, mcp_call: McpToolCall | None = None, finish_reason: str = "stop") -> None:
        """Journal the assembled turn as a reply and its tool results. `mcp_call` is left for the loop to run."""
        context = self._context
        text, agent_calls = self._assembler.take_turn()
        spend, repriced_call_count = self._assembler.take_spend(call_count=1)
        self._redact_agent_calls(agent_calls)
        snapshot = await self._workspace.create_snapshot()
        calls = self._build_tool_calls(agent_calls, mcp_call)
        if snapshot and (mcp_call or not agent_calls):
            # Before the reply, so that a crash cannot leave a `finish` call without its files.
            await context.append_journal_event(ToolsReturned((), snapshot))
            snapshot = ""

        end_time = time.monotonic()
        turn_seconds = end_time - self._turn_start_time
        self._turn_start_time = end_time
        results = _build_tool_results(calls, agent_calls, turn_seconds)
        spend = replace(spend, seconds=max(0.0, turn_seconds - sum(result.seconds for result in results)))
        message = {"role": "assistant", "content": context.redactor.redact_text(text)}
        await context.append_journal_event(
            ModelReplied(
                self._model, message, spend, calls, finish_reason, repriced_call_count=repriced_call_count
            )
        )
        if results:
            await context.append_journal_event(ToolsReturned(results, snapshot))

        self._pending_call = (calls[-1].id, mcp_call) if mcp_call else None
        self._has_reply_to_prompt = True
        if calls:
            self._usage_limit_wait_seconds = 0

    def _redact_agent_calls(self, agent_calls: list[AgentToolCall]) -> None:
        """Redact `agent_calls` in place, including their arguments: they have run, and are never replayed."""
        redactor = self._context.redactor
        for agent_call in agent_calls:
            if agent_call.name == "agent_edit":
                redactor.exempt_project_text(agent_call.arguments, only_guessable=True)
            agent_call.fields = redact_json(redactor, agent_call.fields)

    def _build_tool_calls(
        self, agent_calls: list[AgentToolCall], mcp_call: McpToolCall | None
    ) -> tuple[ToolCall, ...]:
        """Return the journal form of `agent_calls` and `mcp_call`. The latter is invalid if it has a secret."""
        task_id = self._context.task.id
        turn_number = self._context.transcript.turn_count + 1
        calls = [
            ToolCall(build_call_id(task_id, turn_number, index), agent_call.name, agent_call.arguments)
            for index, agent_call in enumerate(agent_calls)
        ]
        if mcp_call:
            arguments = redact_json(self._context.redactor, mcp_call.arguments)
            validation_error = "" if arguments == mcp_call.arguments else _SECRET_IN_CALL_MESSAGE
            call_id = build_call_id(task_id, turn_number, len(calls))
            calls.append(ToolCall(call_id, mcp_call.name, json.dumps(arguments), validation_error))
        return tuple(calls)

    async def _handle_agent_error(self, error: ExternalAgentError) -> None:
        """Journal the failed prompt and the files that it changed.

        Returns only for a usage limit that the task will wait for. Otherwise raises `error` for a failed login,
        ModelUnavailableError to select the next fallback, or TransientError to retry the task.
        """
        context = self._context
        self._assembler.take_turn()  # Discarded: it has at most the error's text and unfinished calls.
        if snapshot := await self._workspace.create_snapshot():
            await context.append_journal_event(ToolsReturned((), snapshot))
        if error.is_rate_limited and not error.is_authentication_error:
            await self._handle_usage_limit(error)
            return
        await context.append_journal_event(ModelFailed(f"{self._model}: {error}", billed=False))
        if error.is_authentication_error:
            raise error
        reason = f"{self._model} failed: {error}"
        if (
            not self._is_last_candidate
            and context.transcript.transient_error_count >= ATTEMPTS_BEFORE_FALLBACK - 1
        ):
            raise ModelUnavailableError(reason)
        raise TransientError(reason)

    async def _handle_usage_limit(self, error: ExternalAgentError) -> None:
        """Start the agent's cooldown. Raises ModelUnavailableError for a fallback or an excessive wait."""
        context = self._context
        wait_seconds = max(error.retry_after_seconds or USAGE_LIMIT_POLL_SECONDS, 1)
        reason = f"{_USAGE_LIMIT_MESSAGE.format(model=self._model)}. Agent message: {error}"
        if wait_seconds < _MAX_USAGE_LIMIT_WAIT_SECONDS:
            context.models.start_cooldown(self._model, wait_seconds)
        self._usage_limit_wait_seconds += wait_seconds
        should_wait = self._is_last_candidate and self._usage_limit_wait_seconds <= _MAX_USAGE_LIMIT_WAIT_SECONDS
        retry_time = time.time() + wait_seconds if should_wait else 0
        await context.append_journal_event(ModelFailed(reason, billed=False, retry_time=retry_time))
        if not should_wait:
            raise ModelUnavailableError(reason)
        logger.warning("%s pauses for %s: %s", context.task.id, format_duration(wait_seconds), reason)
        if not self._has_reply_to_prompt:
            self._unsent_messages.insert(0, self._last_prompt)

    async def stop_agent(self) -> None:
        """Wait for the active prompt to end, since some agents report their cost only then, and journal it."""
        timeout_seconds = _CANCEL_TIMEOUT_SECONDS
        if self._pending_call:
            _, mcp_call = self._pending_call
            mcp_call.set_result(_RESULT_ACCEPTED_MESSAGE)
            timeout_seconds = _SHUTDOWN_TIMEOUT_SECONDS
        elif self._is_prompt_active:
            await self._session.cancel_prompt()
        with anyio.move_on_after(timeout_seconds):
            while self._is_prompt_active:
                message = await self._receiver.receive()
                if isinstance(message, PromptResult):
                    self._end_prompt(message)
                elif isinstance(message, McpToolCall):
                    message.set_result(_RESULT_ACCEPTED_MESSAGE)
                    await self._session.cancel_prompt()
                elif self._assembler.apply_update(message):
                    await self._session.cancel_prompt()
        await self._record_remaining_spend()

    async def _record_remaining_spend(self) -> None:
        """Journal the spend reported since the last turn, as an auxiliary reply."""
        context = self._context
        spend, repriced_call_count = self._assembler.take_spend(call_count=0)
        if spend == Spend() and not repriced_call_count:
            return
        if context.transcript.in_flight_call is None:
            await context.append_journal_event(ModelCalled(self._model, context.transcript.turn_count, Spend()))
        await context.append_journal_event(
            ModelReplied(self._model, {}, spend, is_auxiliary=True, repriced_call_count=repriced_call_count)
        )


def _build_tool_results(
    calls: tuple[ToolCall, ...], agent_calls: list[AgentToolCall], turn_seconds: float
) -> tuple[ToolResult, ...]:
    """Return the results of `agent_calls`. Calls can overlap, so their durations are scaled to `turn_seconds`."""
    total_call_seconds = sum(agent_call.seconds for agent_call in agent_calls)
    scale = min(1.0, turn_seconds / (total_call_seconds or 1))
    return tuple(
        ToolResult(
            call.id,
            call.name,
            agent_call.output,
            is_error=agent_call.fields["status"] == "failed",
            seconds=agent_call.seconds * scale,
        )
        for call, agent_call in zip(calls, agent_calls, strict=False)
    )


@asynccontextmanager
async def open_external_agent(
    context: TaskContext, workspace: Workspace, model: str, schemas: list[ToolSchema], *, is_last_candidate: bool
) -> AsyncIterator[ExternalAgentAdapter]:
    """Run the external agent `model` in `workspace`, with the tools in `schemas` served over MCP.

    Raises ModelUnavailableError if it cannot start or log in or, unless `is_last_candidate`, is rate-limited.
    """
    if not is_last_candidate and context.models.get_cooldown_seconds(model) > 0:
        raise ModelUnavailableError(_USAGE_LIMIT_MESSAGE.format(model=model))
    agent_home = get_agent_home(context.run_directory, context.task.id, model)
    try:
        with unwrap_exception_group():
            async with anyio.create_task_group() as task_group, AsyncExitStack() as exit_stack:
                adapter = ExternalAgentAdapter(
                    context, workspace, model, agent_home, task_group, is_last_candidate=is_last_candidate
                )
                await adapter.start_agent(exit_stack, schemas)
                yield adapter
                await adapter.stop_agent()
                task_group.cancel_scope.cancel()
    except ExternalAgentError as error:
        remove_agent_home(agent_home)
        problem = (
            "is not logged in: log in with its own CLI" if error.is_authentication_error else "could not start"
        )
        raise ModelUnavailableError(f"{model} {problem}. Agent message: {error}") from error
    remove_agent_home(agent_home)
