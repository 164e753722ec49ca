"""A real TaskContext on a real bus, without a running actor, for tests that call workspaces and tools directly."""

from contextlib import asynccontextmanager
from functools import partial

import psutil

from shipfold.actors import planner
from shipfold.actors.llm.registry import ModelRegistry
from shipfold.actors.runtime.run_cache import open_journal, open_run_log
from shipfold.actors.runtime.task_context import TaskContext
from shipfold.actors.workspace.setup import run_agent_setup
from shipfold.actors.workspace.workspace import open_workspace
from shipfold.ops import bootstrap
from shipfold.ops.commands.run import command
from shipfold.ops.runs import request_builder
from shipfold.ops.runs.create import build_start_event
from tests.support.scripted_model import GATE, ScriptedModel


@asynccontextmanager
async def open_task_context(environment, *arguments, gate=GATE):
    """Start a run as `shipfold run` would with the additional `arguments`, and yield its first task's context."""
    options = command.make_context(
        "run", [*environment.prepare_run_arguments(ScriptedModel("a"), gate), *arguments]
    ).params
    run_id, request = await request_builder.build_request(options, bootstrap.generate_private_pool_name())
    async with bootstrap.open_bus() as bus:
        host = bootstrap.create_host()
        run_log = open_run_log(bus.log, run_id)
        await planner.start_run(bus, partial(build_start_event, bus, host), run_id, request)
        await run_log.apply_new_events()
        task_request = next(iter(run_log.state.tasks.values())).request
        yield TaskContext(
            bus, host, ModelRegistry(), run_log, open_journal(bus.log, run_id, task_request.task_id), task_request
        )


@asynccontextmanager
async def open_ready_workspace(context, commit="", purpose="agent"):
    """Yield a workspace of `commit` (by default the base) in which setup has succeeded."""
    async with open_workspace(context, commit or context.run.start_event.base, purpose) as workspace:
        assert await run_agent_setup(context.run, workspace) == ""
        yield workspace


async def get_command_output(workspace, command):
    """Run `command`, assert that it succeeds, and return its stripped output."""
    result = await workspace.run_command(command, 200)
    assert result.exit_status == 0, result.output
    return result.output.strip()


async def snapshot_after_command(context, command, commit=""):
    """Run `command` in a workspace of `commit` (by default the base), and return the snapshot commit."""
    async with open_workspace(context, commit or context.run.start_event.base) as workspace:
        await get_command_output(workspace, command)
        return await workspace.create_snapshot()


def find_processes(argument):
    """Return the processes whose command line includes `argument`."""
    return [process for process in psutil.process_iter(["cmdline"]) if argument in (process.info["cmdline"] or ())]
