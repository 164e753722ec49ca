"""Runs the actors of one or more roles in this process."""

import os
import socket
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from functools import partial

import anyio

from shipfold.actors import implementer, planner, postmortem, reviewer, verifier
from shipfold.actors.concurrency import unwrap_exception_group
from shipfold.actors.gates.package_gates import find_extended_gates
from shipfold.actors.git.cli import check_git_version
from shipfold.actors.host_config import Host
from shipfold.actors.llm.registry import ModelRegistry
from shipfold.actors.runtime.actor import Actor, consume_queue
from shipfold.actors.runtime.resource_allocator import ResourceAllocator
from shipfold.actors.runtime.run_cache import RunCache
from shipfold.actors.runtime.task_context import TaskContext
from shipfold.actors.runtime.task_execution import TaskHandler
from shipfold.bus.connection import Bus
from shipfold.events import subjects
from shipfold.events.results import TaskResult
from shipfold.events.value_objects import Role
from shipfold.projections.scheduler import budget
from shipfold.projections.state.host_resources import list_required_resources

TASK_HANDLERS: dict[Role, TaskHandler] = {
    "planner": planner.execute_task,
    "implementer": implementer.execute_task,
    "verifier": verifier.execute_task,
    "reviewer": reviewer.execute_task,
    "postmortem": postmortem.execute_task,
}


@asynccontextmanager
async def serve_roles(
    bus: Bus, host: Host, roles: Iterable[Role], pool: str, run_factory: planner.RunFactory | None
) -> AsyncIterator[None]:
    """Execute the tasks of `roles` in `pool` until the block exits.

    If `run_factory` is None, the pool is private and its planner accepts no run requests. Raise
    InvalidInputError if git is missing or too old.
    """
    await check_git_version()
    worker_id = f"{socket.gethostname()}:{os.getpid()}"
    models = ModelRegistry()
    allocator = ResourceAllocator(bus.log, host.id)
    consume_tasks = partial(consume_queue, bus, is_private=run_factory is None)
    with unwrap_exception_group():
        async with anyio.create_task_group() as task_group:
            run_cache = RunCache(bus.log, task_group)
            task_group.start_soon(allocator.retry_pending_releases)
            for role in roles:
                task_handler = partial(_execute_with_resources, allocator, partial(_execute_role_task, role))
                actor = Actor(task_handler, worker_id, bus, host, models, run_cache)
                queue_name = subjects.get_queue_name(pool, role)
                subject_filter = subjects.get_task_request_filter(pool, role)
                await task_group.start(consume_tasks, queue_name, subject_filter, actor.handle_message)
                if role == "planner" and run_factory:
                    await task_group.start(
                        consume_queue,
                        bus,
                        subjects.REQUEST_QUEUE_NAME,
                        subjects.PROJECT_REQUESTED_SUBJECT,
                        partial(planner.handle_run_request, bus, run_factory),
                    )
            yield
            task_group.cancel_scope.cancel()


async def _execute_role_task(role: Role, context: TaskContext) -> TaskResult:
    """Call the handler of `role`, with the gates of every package that the task's head commit has changed."""
    context.extended_gates = await find_extended_gates(context, context.request.head)
    return await TASK_HANDLERS[role](context)


async def _execute_with_resources(
    allocator: ResourceAllocator, task_handler: TaskHandler, context: TaskContext
) -> TaskResult:
    """Acquire the task's ports and named resources, load its secrets, and call `task_handler`."""

    async def release_budget() -> None:
        # The current holder of a resource may itself be waiting for this task's allocation.
        if event := budget.release_unused_budget(context.task, context.transcript.spend):
            await context.append_run_event(event)

    resource_names = list_required_resources(context.run, context.task)
    async with allocator.acquire_resources(
        context.run.id, context.task.id, resource_names, release_budget
    ) as ports:
        context.ports = ports
        await context.load_secrets()
        return await task_handler(context)
