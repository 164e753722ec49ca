"""The turn loop of every role: call the model, journal its reply, execute its tool calls, journal their results.

Each iteration depends only on the journal, so a new worker continues from the turn at which another one crashed.
"""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from typing import Any

import msgspec

from shipfold.actors.agent import turn_policy
from shipfold.actors.agent.acp.adapter import open_external_agent
from shipfold.actors.agent.messages import MessageBuilder
from shipfold.actors.agent.model_call import ModelUnavailableError, call_model, get_last_model
from shipfold.actors.agent.model_selection import get_task_models
from shipfold.actors.agent.prompt_builder import build_initial_prompt
from shipfold.actors.agent.spec_size import check_spec_size
from shipfold.actors.agent.tool_schema import build_tool_schema
from shipfold.actors.agent.tools.base import Tool
from shipfold.actors.agent.tools.builtin import BuiltinTools
from shipfold.actors.agent.tools.executor import execute_tool_calls
from shipfold.actors.agent.tools.web_fetch import build_fetch_tools
from shipfold.actors.agent.tools.web_search import build_search_tools
from shipfold.actors.host_config import AGENT_MODEL_PREFIX
from shipfold.actors.llm.protocol import ContextOverflowError, ToolSchema
from shipfold.actors.runtime.task_context import TaskContext
from shipfold.actors.workspace.setup import run_agent_setup
from shipfold.actors.workspace.workspace import Workspace, open_workspace
from shipfold.events.errors import HaltError
from shipfold.events.journal import ToolCall, ToolResult, ToolsReturned
from shipfold.events.results import BaseResult, BlockedResult
lazy from shipfold.actors.agent.mcp.toolset import open_mcp_tools

_FINISH_TOOL_NAME = "finish"
_BLOCKED_TOOL_NAME = "blocked"
_MAX_REPORTED_ERRORS = 40


@dataclass(frozen=True)
class FinishTool[R: BaseResult]:
    """The tool that ends a task. `accept` returns the task's result, or validation errors for the model."""

    argument_type: type[Any]
    accept: Callable[[Any], Awaitable[R | BlockedResult | list[str]]]


class BlockedArguments(msgspec.Struct):
    """End the task without a result, because it cannot be done honestly. That is far better than a fake result."""

    reason: str


async def run_agent[R: BaseResult](
    context: TaskContext,
    finish_tool: FinishTool[R],
    *,
    commit: str = "",
    prompt_variables: dict[str, Any] | None = None,
    build_extra_tools: Callable[[Workspace], Sequence[Tool]] = lambda _: (),
) -> R | BlockedResult:
    """Run the task's agent in a workspace until `finish_tool` accepts a result or the task is blocked.

    `commit` defaults to the head of the task's request. `prompt_variables` are passed to the task prompt's
    template. Raises HaltError if no model or external agent is available.
    """
    commit = commit or context.request.head
    transcript = context.transcript
    is_restored = bool(transcript.entries)
    if transcript.initial_prompt is None:
        await check_spec_size(context.run, context.task, context.models, context.host_settings)
    async with open_workspace(context, transcript.snapshot or commit, visible_head=commit) as workspace:
        setup_error = await run_agent_setup(context.run, workspace)
        service_error = await workspace.start_services()
        if transcript.initial_prompt is None:
            variables = {"setup_error": setup_error, "service_error": service_error} | (prompt_variables or {})
            await context.append_journal_event(await build_initial_prompt(context, commit, variables))

        web_tools = [*build_fetch_tools(context), *await build_search_tools(context)]
        builtin_tools = BuiltinTools(context, workspace).list_tools()
        tools = {tool.name: tool for tool in (*builtin_tools, *build_extra_tools(workspace), *web_tools)}
        builtin_names = frozenset(tool.name for tool in builtin_tools)
        async with (
            open_mcp_tools(context, workspace) if context.host_settings.mcp else nullcontext(()) as mcp_tools
        ):
            tools |= {tool.name: tool for tool in mcp_tools}
            loop = _TurnLoop(context, workspace, tools, builtin_names, finish_tool)
            return await loop.execute_pending_calls() or await loop.run_with_fallback(is_restored=is_restored)


@dataclass(frozen=True)
class _TurnLoop[R: BaseResult]:
    context: TaskContext
    workspace: Workspace
    tools: dict[str, Tool]
    builtin_tool_names: frozenset[str]  # An external agent has its own equivalents of these.
    finish_tool: FinishTool[R]

    async def run_with_fallback(self, *, is_restored: bool) -> R | BlockedResult:
        """Run the task with the first available candidate. Raises HaltError if none is available.

        Each external agent is one candidate. All other models form one candidate, None, at the first one's index.
        """
        models = get_task_models(self.context.run.settings, self.context.task)
        agents = list(dict.fromkeys(model if model.startswith(AGENT_MODEL_PREFIX) else None for model in models))
        errors: list[ModelUnavailableError] = []
        for agent in agents:
            for earlier_error in errors:
                self.context.models.warn_once(f"using a fallback: {earlier_error}")
            try:
                if agent is None:
                    return await self._run_models(is_restored=is_restored)
                return await self._run_external_agent(agent, is_last_candidate=agent == agents[-1])
            except ModelUnavailableError as error:
                errors.append(error)
        raise HaltError("\n".join(map(str, errors)), errors[0].resume_flags)

    def _build_schemas(self, excluded_names: frozenset[str] = frozenset()) -> list[ToolSchema]:
        argument_types: dict[str, type] = {name: tool.argument_type for name, tool in self.tools.items()}
        argument_types[_FINISH_TOOL_NAME] = self.finish_tool.argument_type
        argument_types[_BLOCKED_TOOL_NAME] = BlockedArguments
        explicit_schemas = {name: tool.schema for name, tool in self.tools.items()}
        return [
            explicit_schemas.get(name) or build_tool_schema(name, argument_type)
            for name, argument_type in argument_types.items()
            if name not in excluded_names
        ]

    async def _run_models(self, *, is_restored: bool) -> R | BlockedResult:
        if get_last_model(self.context.transcript).startswith(AGENT_MODEL_PREFIX):
            await turn_policy.restart_conversation(self.context, "lost")
        run_turn = partial(call_model, self.context, MessageBuilder(self.context.bus.blobs), self._build_schemas())
        return await self._run_turns(run_turn, is_restored=is_restored)

    async def _run_external_agent(self, model: str, *, is_last_candidate: bool) -> R | BlockedResult:
        schemas = self._build_schemas(excluded_names=self.builtin_tool_names)
        async with open_external_agent(
            self.context, self.workspace, model, schemas, is_last_candidate=is_last_candidate
        ) as adapter:
            return await self._run_turns(adapter.run_turn, is_restored=False)

    async def _run_turns(self, run_turn: Callable[[], Awaitable[None]], *, is_restored: bool) -> R | BlockedResult:
        """Alternate between tool execution and `run_turn`, which journals a reply, until the task ends."""
        while True:
            if result := await self.execute_pending_calls():
                return result
            if blocked_result := await turn_policy.prepare_next_turn(self.context, is_restored=is_restored):
                return blocked_result
            is_restored = False
            try:
                await run_turn()
            except ContextOverflowError as error:
                if blocked_result := await turn_policy.handle_context_overflow(self.context, error):
                    return blocked_result

    async def execute_pending_calls(self) -> R | BlockedResult | None:
        """Execute the calls of the last reply in order. If one ends the task, stop and return its result."""
        final_tool_names = (_FINISH_TOOL_NAME, _BLOCKED_TOOL_NAME)
        while pending_calls := self.context.transcript.pending_tool_calls:
            if calls := list(takewhile(lambda call: call.name not in final_tool_names, pending_calls)):
                await execute_tool_calls(self.context, self.workspace, self.tools, calls)
                continue
            call = pending_calls[0]
            outcome = await self._evaluate_final_call(call)
            if not isinstance(outcome, list):
                return outcome
            text = "\n- ".join([turn_policy.RESULT_REJECTED_PREFIX, *outcome[:_MAX_REPORTED_ERRORS]])
            rejection = ToolResult(call.id, call.name, text, is_error=True)
            await self.context.append_journal_event(ToolsReturned((rejection,)))
        return None

    async def _evaluate_final_call(self, call: ToolCall) -> R | BlockedResult | list[str]:
        """Return the task's result for a `finish` or `blocked` call, or the errors for which it is rejected."""
        if call.validation_error:
            return [call.validation_error]
        argument_type = self.finish_tool.argument_type if call.name == _FINISH_TOOL_NAME else BlockedArguments
        try:
            arguments = msgspec.json.decode(call.arguments, type=argument_type, strict=False)
        except ValueError as error:
            return [str(error)]
        if isinstance(arguments, BlockedArguments):
            return turn_policy.build_blocked_result(self.context, arguments.reason)
        errors = await self._find_secret_errors() or self._list_unreported_files()
        return errors or await self.finish_tool.accept(arguments)

    async def _find_secret_errors(self) -> list[str]:
        """Return an error for each file that the task would commit, but that is omitted for having a secret."""
        stage = self.context.stage
        if stage.kind != "build" and not stage.write_options.required_files:
            return []
        await self.workspace.write_tree()
        scanner = self.workspace.scanner
        return [
            f"{path} cannot be committed: {scanner.omitted_files[path]}. Read that value from the environment "
            "at run time, use a different value, or remove the file."
            for path in sorted(scanner.secret_paths)
        ]

    def _list_unreported_files(self) -> list[str]:
        """Return a message for each file that the commit omits, unless any was reported to the implementer."""
        if self.context.stage.kind != "build":
            return []
        messages = self.workspace.scanner.describe_omitted_files()
        if any(turn_policy.was_reported(self.context.transcript, message) for message in messages):
            return []
        return messages
