"""Executes one task: claims it, calls the role's handler, and appends the result or a halt to the run."""

import logging
from collections.abc import Awaitable, Callable
from functools import partial

import anyio

from shipfold.actors.concurrency import run_until, unwrap_exception_group
from shipfold.actors.runtime.halts import build_halt_event, decide_halt
from shipfold.actors.runtime.task_context import TaskContext
from shipfold.actors.secrets.free_text import redact_fields
from shipfold.bus.queues import QueueMessage
from shipfold.events import limits
from shipfold.events.errors import (
    BusUnavailableError,
    ClaimLostError,
    HaltError,
    TransientError,
    UnsupportedFormatError,
    WrongHostError,
)
from shipfold.events.journal import TaskClaimed, TaskResultRecorded, TaskRetryScheduled
from shipfold.events.results import BlockedResult, TaskResult
from shipfold.events.run import HaltRequested, RunEvent, TaskFinished
from shipfold.projections.scheduler import budget
from shipfold.projections.state.run import RunState
from shipfold.projections.state.transcript import Transcript

logger = logging.getLogger(__name__)

# Redeliveries at 5 s intervals, after the fast ones, before a task that this host cannot execute halts its run.
_MAX_REDELIVERIES_FOR_REPOSITORY_HOST = 720  # One hour.
_MAX_REDELIVERIES_FOR_MISSING_SETTINGS = 3  # Enough for a host that has the settings to restart.

type TaskHandler = Callable[[TaskContext], Awaitable[TaskResult]]


async def claim_and_execute(
    context: TaskContext, task_handler: TaskHandler, worker_id: str, message: QueueMessage
) -> None:
    """Execute the task of `context`, unless its journal already has a result, and append the outcome to the run.

    Raises ClaimLostError if another worker took over the task, and TransientError or WrongHostError if `message`
    must be redelivered.
    """
    request = context.request
    halt = None
    try:
        _check_host(context, message)
        await _claim_task(context, worker_id)
        if context.transcript.result is None:
            await run_until(_call_handler(context, task_handler), until=_wait_until_inactive(context))
    except ClaimLostError:
        if context.run.is_task_active(request):
            raise
    except (TransientError, WrongHostError, UnsupportedFormatError) as error:
        _log_task_status(context, f"is deferred: {str(error)!r}")
        raise
    except Exception as error:
        halt = redact_fields(context.redactor, build_halt_event(error))

    if result := context.transcript.result:
        finish_event = await context.run_log.append_with_retry(
            partial(_decide_finish, context, result), request.id
        )
        if finish_event:
            _log_task_status(context, "finished")
            return
    if context.claim_id:
        await context.update_run(partial(_decide_budget_release, context))
    if halt:
        _log_task_status(context, f"halts the run: {halt.reason!r}")
        confirm_claim = context.confirm_claim if context.claim_id else None
        await context.run_log.append_with_retry(partial(_decide_failure, context, halt), request.id, confirm_claim)


def _check_host(context: TaskContext, message: QueueMessage) -> None:
    """Raise WrongHostError if only another host can execute the task, or HaltError after too many redeliveries."""

    def can_redeliver(max_redeliveries: int) -> bool:
        max_deliveries = limits.MAX_REQUEST_REDELIVERIES + max_redeliveries
        return not message.is_private and message.delivery_count < max_deliveries

    if error_message := context.host.check_settings(context.run, context.stage):
        if can_redeliver(_MAX_REDELIVERIES_FOR_MISSING_SETTINGS):
            raise WrongHostError(error_message)
        raise HaltError(error_message)

    start_event = context.run.start_event
    needs_repository = context.stage.kind == "deliver" and not context.stage.is_merge
    if needs_repository and start_event.host not in ("", context.host.id):
        if can_redeliver(_MAX_REDELIVERIES_FOR_REPOSITORY_HOST):
            raise WrongHostError(start_event.repo)
        raise HaltError(
            f"the repository {start_event.repo} is on another host, where no verifier claimed the delivery task: "
            f"resume on that host, or import the commits into a local clone with `shipfold fetch {context.run.id}`"
        )


async def _claim_task(context: TaskContext, worker_id: str) -> None:
    """Append `task.claimed`, unless the task has a result. Raises ClaimLostError if a later epoch claimed it."""
    claim = TaskClaimed(worker_id, context.host.id, context.request.epoch)

    def decide_claim(transcript: Transcript) -> TaskClaimed | None:
        if transcript.claim and transcript.claim.epoch > claim.epoch:
            raise ClaimLostError(context.request.task_id)
        return None if transcript.result else claim

    # The journal is not read first: a new task's is empty, and for any other the append conflicts and reads it.
    if stored_claim := await context.journal.append_with_retry(decide_claim, context.request.id):
        context.claim_id = stored_claim.id
        _log_task_status(context, "claimed")


async def _call_handler(context: TaskContext, task_handler: TaskHandler) -> None:
    """Call `task_handler` and append its result, or its transient error, to the journal."""
    task_id = context.request.task_id
    if context.transcript.claims_without_progress > limits.MAX_CLAIMS_WITHOUT_PROGRESS:
        raise HaltError(
            f"{limits.MAX_CLAIMS_WITHOUT_PROGRESS} consecutive workers terminated without progress on {task_id}"
        )
    try:
        with unwrap_exception_group():
            result = await task_handler(context)
    except BusUnavailableError:
        raise
    except (TransientError, OSError) as error:
        await context.append_journal_event(TaskRetryScheduled(str(error)))
        error_count = context.transcript.transient_error_count
        if error_count >= limits.MAX_TRANSIENT_ERRORS:
            raise HaltError(f"{task_id} had {limits.MAX_TRANSIENT_ERRORS} transient errors: {error}") from error
        backoff_seconds = min(2**error_count / 4, limits.MAX_BACKOFF_SECONDS)
        raise TransientError(str(error), backoff_seconds) from error
    await context.append_journal_event(TaskResultRecorded(result))


async def _wait_until_inactive(context: TaskContext) -> None:
    """Return when the run no longer needs the task.

    Raises ClaimLostError if another worker claims the task, so that a long command does not run twice.
    """
    while context.run.is_task_active(context.request):
        with anyio.move_on_after(limits.HEARTBEAT_INTERVAL_SECONDS) as timeout_scope:
            await context.run_log.wait_until(lambda run: not run.is_task_active(context.request))
        if timeout_scope.cancelled_caught:
            await context.confirm_claim()


def _decide_finish(context: TaskContext, result: TaskResult, run: RunState) -> TaskFinished | None:
    if not run.is_task_active(context.request):
        return None
    return TaskFinished(context.request.task_id, result, context.transcript.spend, context.transcript.models)


def _decide_budget_release(context: TaskContext, run: RunState) -> RunEvent | None:
    if context.request.task_id not in run.open_tasks or run.epoch != context.request.epoch:
        return None
    return budget.release_unused_budget(context.task, context.transcript.spend)


def _decide_failure(context: TaskContext, halt: HaltRequested, run: RunState) -> RunEvent | None:
    if context.stage.destination == "partial":
        # The run is already halting, and waits for this task to finish.
        return _decide_finish(context, BlockedResult(summary=halt.reason), run)
    return decide_halt(halt, run) if run.is_task_active(context.request) else None


def _log_task_status(context: TaskContext, status: str) -> None:
    logger.info("run=%s task=%s %s", context.run.id, context.request.task_id, context.redactor.redact_text(status))
