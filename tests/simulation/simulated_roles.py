"""Simulated models, workspaces and gates. Agent tasks run through the real agent loop.

A task's result depends only on the seed and the task id, so it is the same whichever worker finishes the task.
"""

import random
from contextlib import asynccontextmanager, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import anyio
import msgspec
from msgspec.structs import replace

from shipfold.actors.agent import loop
from shipfold.actors.agent.tools.base import Tool
from shipfold.actors.llm.protocol import TransientModelError
from shipfold.actors.llm.registry import ModelRegistry
from shipfold.events.errors import HaltError, TransientError
from shipfold.events.journal import ConversationOpened, EffectCompleted, EffectIntended, ModelReplied, ToolCall
from shipfold.events.results import (
    BlockedResult,
    BuildResult,
    CheckResult,
    DeliveryResult,
    DiagnosisResult,
    JudgeResult,
    MergeResult,
    PlannerResult,
)
from shipfold.events.value_objects import Finding, Question, Spend
from tests.support.decider import DeciderHarness, make_item

MAX_CALL_COST = Spend(0.1, 200, 100, call_count=1)
CALL_COST = Spend(0.04, 100, 20, call_count=1)
AGENT_STAGE_KINDS = ("write", "plan", "build", "judge", "diagnose")
SNAPSHOT_PREFIX = "files:"


class FinishArguments(msgspec.Struct):
    """No arguments."""


class AppendArguments(msgspec.Struct):
    """Append text to the workspace. The command is not idempotent."""

    text: str


class SimulatedWorkspace:
    """A workspace whose content is a single string, which is also its tree id."""

    def __init__(self, content):
        self.content = content
        self.scanner = SimpleNamespace(secret_paths=set(), describe_omitted_files=list)

    async def start_services(self):
        return ""

    async def write_tree(self):
        return self.content

    async def create_snapshot(self):
        return SNAPSHOT_PREFIX + self.content


class SimulatedProvider:
    """A model that calls `run` once per command of the task, and then calls `finish`."""

    model = "simulated"
    supports_web_search = False

    def __init__(self, roles, connection):
        self._roles = roles
        self._connection = connection

    async def get_context_window(self):
        return 1_000_000

    async def estimate_max_cost(self, request):
        return MAX_CALL_COST

    async def generate_reply(self, request):
        server = self._connection.server
        await self._connection.wait_until_runnable()
        if server.should_inject_fault("wrong key", 0.2):
            raise HaltError("the API key was rejected")
        self._roles.invariants.record_model_call(request.task_id, request.turn_number, CALL_COST.usd)
        await _simulate_work(server)
        await self._connection.inject_process_fault("in a call")
        if server.should_inject_fault("no reply"):
            raise TransientModelError("the stream ended early", is_billed=True)
        call_id = str(request.turn_number)
        if request.turn_number <= self._roles.get_command_count(request.task_id):
            tool_call = ToolCall(call_id, "run", f'{{"text": "{request.turn_number}"}}')
        else:
            tool_call = ToolCall(call_id, "finish", "{}")
        return ModelReplied(self.model, {"role": "assistant"}, CALL_COST, (tool_call,))


async def _simulate_work(server):
    await anyio.sleep(server.rng.uniform(0.05, 1.5))


def _get_snapshot_content(context):
    return context.transcript.snapshot.removeprefix(SNAPSHOT_PREFIX)


@asynccontextmanager
async def _open_workspace(context, *_, **__):
    yield SimulatedWorkspace(_get_snapshot_content(context))


async def _run_agent_setup(*_, **__):
    return ""


async def _build_initial_prompt(context, *_, **__):
    return ConversationOpened("system", context.task.id)


def _create_builtin_tools(context, workspace, *_, **__):
    connection = context.bus.log

    async def append_text(arguments):
        workspace.content += arguments.text
        await _simulate_work(connection.server)
        await connection.inject_process_fault("in a command")
        return "done"

    return SimpleNamespace(list_tools=lambda: [Tool("run", AppendArguments, append_text, "acts")])


@contextmanager
def patch_agent_loop():
    """Replace the agent loop's workspace, setup, tools and prompt with simulated versions."""
    with (
        patch.object(loop, "open_workspace", _open_workspace),
        patch.object(loop, "run_agent_setup", _run_agent_setup),
        patch.object(loop, "BuiltinTools", _create_builtin_tools),
        patch.object(loop, "build_initial_prompt", _build_initial_prompt),
    ):
        yield


class SimulatedRoles:
    """The task handler of all five roles."""

    def __init__(self, seed, invariants):
        self.invariants = invariants
        self._seed = seed
        self._failure_probability = self._create_rng("flaws").choice((0, 0.05, 0.15, 0.4))

    def get_command_count(self, task_id):
        return self._create_rng(task_id, "commands").choice((0, 0, 0, 1, 1, 2))

    def create_model_registry(self, connection):
        async def get_provider(*_):
            return SimulatedProvider(self, connection)

        registry = ModelRegistry()
        registry.get_provider = get_provider
        return registry

    async def execute_task(self, context):
        connection = context.bus.log
        task_id = context.task.id
        if connection.server.should_inject_fault("setback"):
            raise TransientError("git failed")

        async def accept_result(_):
            expected_content = "".join(str(turn) for turn in range(1, self.get_command_count(task_id) + 1))
            self.invariants.check_workspace_content(task_id, _get_snapshot_content(context), expected_content)
            return self._generate_result(context)

        if context.stage.kind in AGENT_STAGE_KINDS:
            return await loop.run_agent(context, loop.FinishTool(FinishArguments, accept_result))
        await _simulate_work(connection.server)
        result = self._generate_result(context)
        if isinstance(result, DeliveryResult) and "branch" not in context.transcript.completed_effects:
            await context.append_journal_event(EffectIntended("branch"))
            await connection.inject_process_fault("in an effect")
            self.invariants.check_delivery_effect(context, connection.name)
            await context.append_journal_event(EffectCompleted("branch"))
        return result

    def _create_rng(self, *key_parts):
        return random.Random(repr((self._seed, *key_parts)))

    def _generate_result(self, context):
        """Return the task's passing or failing result, and register any commit in it with the checker."""
        task = context.task
        request = context.request
        rng = self._create_rng(task.id)
        harness = SimpleNamespace(run=context.run, items=_generate_items(task, rng))
        result = DeciderHarness.make_passing_result(harness, task)
        if hasattr(result, "choices"):
            choices = {name: rng.choice(values) for name, values in task.stage.choices.items()}
            result = replace(result, choices=choices)
        if rng.random() < self._failure_probability and task.stage.destination != "partial":
            result = _generate_failure(context, result, rng)
        match result:
            case PlannerResult() if rng.random() < 0.2:
                return replace(result, questions=(Question("Which?", ("this", "that"), "this"),))
            case DiagnosisResult() if task.stage.routes:
                return replace(result, route=rng.choice(task.stage.routes))
            case BuildResult():
                self.invariants.record_commit(result.head, request.head)
            case MergeResult():
                target_head = context.run.work_branches[request.merge_target].head
                self.invariants.record_commit(result.commit, request.head, target_head)
        return result


def _generate_items(task, rng):
    """Return up to three plan items with random dependencies, paths and tags."""
    item_count = rng.choice((1, 1, 2, 2, 3))
    item_ids = [f"{letter}{task.round}" for letter in "abc"[:item_count]]
    items = []
    for index, item_id in enumerate(item_ids):
        dependencies = [earlier_id for earlier_id in item_ids[:index] if rng.random() < 0.3]
        module_name = rng.choice((item_id, item_id, "shared"))
        tags = tuple(tag for tag in ("screen", "public", "docs") if rng.random() < 0.2)
        items.append(make_item(item_id, *dependencies, paths=(f"{module_name}.py",), tags=tags))
    return tuple(items)


def _generate_failure(context, passing_result, rng):
    """Return a failing result for the task's stage. For an agent stage, it may return `passing_result`."""
    if isinstance(passing_result, JudgeResult) and rng.random() < 0.8:
        finding = Finding("major", f"Fault {rng.randrange(3)}", "It fails.", "a.py", 1)
        verdict = rng.choice(("fix", "fix", "rework"))
        return replace(passing_result, verdict=verdict, findings=(finding,), closed_finding_ids=())
    if context.stage.kind in AGENT_STAGE_KINDS:
        return BlockedResult(summary="it cannot be done") if rng.random() < 0.4 else passing_result
    return CheckResult(
        False, context.request.head, passed_gate_count=rng.randrange(3), failure_count=rng.randrange(1, 4)
    )
