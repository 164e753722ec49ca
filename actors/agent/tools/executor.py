"""Executes the tool calls of a reply, and journals their results with a snapshot of the workspace."""

import time
from itertools import groupby

import anyio
import msgspec

from shipfold.actors.agent.tools.base import Tool, ToolOutput
from shipfold.actors.runtime.task_context import TaskContext
from shipfold.actors.workspace.workspace import Workspace
from shipfold.events.errors import InvalidInputError
from shipfold.events.journal import EffectIntended, ToolCall, ToolResult, ToolsReturned

# The errors that invalid arguments cause. They are returned to the model.
_ARGUMENT_ERRORS = (
    InvalidInputError,
    FileExistsError,
    FileNotFoundError,
    IsADirectoryError,
    NotADirectoryError,
    PermissionError,
    ValueError,
)
_CALL_EFFECT_PREFIX = "tool call "  # Stored in journals, followed by the call's id.
_INTERRUPTED_MESSAGE = (
    "Error: The worker was interrupted during this call, which was not repeated. It may have taken effect, except "
    "on the project's files: check before you repeat it."
)


async def execute_tool_calls(
    context: TaskContext, workspace: Workspace, tools: dict[str, Tool], calls: list[ToolCall]
) -> None:
    """Execute `calls` in order, with consecutive read-only calls running concurrently.

    Results are journaled right after each call with the effect `acts`, so a crash repeats none that completed.
    """
    results: list[ToolResult] = []
    needs_snapshot = False

    async def flush_results() -> None:
        nonlocal needs_snapshot
        snapshot = await workspace.create_snapshot() if needs_snapshot else ""
        await context.append_journal_event(ToolsReturned(tuple(results), snapshot))
        results.clear()
        needs_snapshot = False

    for effect, group in groupby(calls, lambda call: tools[call.name].effect if call.name in tools else "reads"):
        if effect == "reads":
            results += await _execute_concurrently(tools, list(group))
            continue
        for call in group:
            results.append(await _execute_with_intent(context, tools, call))
            needs_snapshot = True
            if effect == "acts":
                await flush_results()
    if results:
        await flush_results()


async def _execute_with_intent(context: TaskContext, tools: dict[str, Tool], call: ToolCall) -> ToolResult:
    """Return the result of `call`. If its tool is not repeatable, journal its start, and start it at most once."""
    if not tools[call.name].is_repeatable:
        effect = _CALL_EFFECT_PREFIX + call.id
        if effect in context.transcript.intended_effects:
            return ToolResult(call.id, call.name, _INTERRUPTED_MESSAGE, is_error=True)
        await context.append_journal_event(EffectIntended(effect, call.name))
    return await _execute_call(tools, call)


async def _execute_concurrently(tools: dict[str, Tool], calls: list[ToolCall]) -> list[ToolResult]:
    """Return the results of `calls`, in the order of `calls`."""
    results_by_index: dict[int, ToolResult] = {}

    async def store_result(index: int, call: ToolCall) -> None:
        results_by_index[index] = await _execute_call(tools, call)

    async with anyio.create_task_group() as task_group:
        for index, call in enumerate(calls):
            task_group.start_soon(store_result, index, call)
    return [results_by_index[index] for index in range(len(calls))]


async def _execute_call(tools: dict[str, Tool], call: ToolCall) -> ToolResult:
    """Return the result of `call`, which is an error result if its name or arguments are invalid."""
    start_time = time.monotonic()
    try:
        if call.validation_error or call.name not in tools:
            raise InvalidInputError(call.validation_error or f"There is no tool called {call.name}.")
        tool = tools[call.name]
        output = await tool.handler(msgspec.json.decode(call.arguments, type=tool.argument_type, strict=False))
    except _ARGUMENT_ERRORS as error:
        seconds = time.monotonic() - start_time
        return ToolResult(call.id, call.name, f"Error: {error}", is_error=True, seconds=seconds)
    if isinstance(output, str):
        output = ToolOutput(output)
    text = output.text.encode(errors="replace").decode()  # Lone surrogates cannot be encoded as JSON.
    return ToolResult(call.id, call.name, text, images=output.images, seconds=time.monotonic() - start_time)
