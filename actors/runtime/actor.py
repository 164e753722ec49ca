"""The loop of every role: receive a message, execute its task, append the run's pending events, acknowledge.

Each step is skipped if the log shows that it is complete, so a redelivery finishes the work of a crashed process.
"""

import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial

import anyio
import anyio.abc

from shipfold.actors.concurrency import run_until
from shipfold.actors.host_config import Host
from shipfold.actors.llm.registry import ModelRegistry
from shipfold.actors.runtime.halts import build_halt_event, decide_halt
from shipfold.actors.runtime.run_cache import RunCache, RunLog, append_pending_events, open_journal
from shipfold.actors.runtime.task_context import TaskContext
from shipfold.actors.runtime.task_execution import TaskHandler, claim_and_execute
from shipfold.bus.connection import Bus
from shipfold.bus.queues import QueueMessage
from shipfold.events import limits, subjects
from shipfold.events.errors import (
    BusUnavailableError,
    ClaimLostError,
    InvalidInputError,
    ShipfoldError,
    TransientError,
    UnsupportedFormatError,
    WrongHostError,
)

logger = logging.getLogger(__name__)

REDELIVERY_DELAY_SECONDS = 5
_FAST_REDELIVERY_DELAY_SECONDS = 0.2


@dataclass
class Actor:
    """Handles the task requests of one role."""

    task_handler: TaskHandler
    worker_id: str  # Identifies this process in `task.claimed` events.
    bus: Bus
    host: Host
    models: ModelRegistry
    run_cache: RunCache
    _active_sequences: set[int] = field(default_factory=set)

    async def handle_message(self, message: QueueMessage) -> None:
        """Process `message`, then acknowledge it or schedule its redelivery."""
        if message.sequence in self._active_sequences:
            return  # The acknowledgement timed out, but this process is still executing the task.
        self._active_sequences.add(message.sequence)
        try:
            await self._process_message(message)
            await message.ack()
        except ClaimLostError:
            pass  # The worker with the newer claim acknowledges the message.
        except Exception as error:
            if _is_fatal(error, message):
                raise
            await _schedule_redelivery(message, error)
        finally:
            self._active_sequences.remove(message.sequence)

    async def _process_message(self, message: QueueMessage) -> None:
        try:
            run_id = subjects.validate_token(subjects.parse_run_id(message.subject))
            event_id = subjects.get_run_address(run_id).decode_event(message.data).id
        except ValueError, InvalidInputError:
            return  # The run's history records it as an invalid message.

        async with self.run_cache.follow_run(run_id) as run_log:
            if run_log.version < message.sequence or message.delivery_count > 1:
                await run_log.apply_new_events()
            # Any client can publish a message that resembles a request, so the history's copy is used.
            request = next((request for request in run_log.state.task_requests if request.id == event_id), None)
            if request and run_log.state.is_task_active(request):
                journal = open_journal(self.bus.log, run_log.state.id, request.task_id)
                context = TaskContext(self.bus, self.host, self.models, run_log, journal, request)
                await claim_and_execute(context, self.task_handler, self.worker_id, message)
            await _advance_run(run_log, event_id)


async def _advance_run(run_log: RunLog, cause_id: str) -> None:
    """Append the run's pending events. An unexpected exception in the scheduler halts the run."""
    try:
        await append_pending_events(run_log, cause_id)
    except ShipfoldError:
        raise
    except Exception as error:
        await run_log.append_with_retry(partial(decide_halt, build_halt_event(error)), cause_id)
        await append_pending_events(run_log, cause_id)


def _is_fatal(error: Exception, message: QueueMessage) -> bool:
    """Return whether `error` must stop this process.

    A private queue's process serves a single run while a user waits, so it reports errors instead of retrying.
    """
    match error:
        case UnsupportedFormatError():
            return True
        case BusUnavailableError():
            return message.is_private
        case WrongHostError() | TransientError():
            return False
        case _:
            return message.is_private


async def _schedule_redelivery(message: QueueMessage, error: Exception) -> None:
    match error:
        case WrongHostError() if message.delivery_count < limits.MAX_REQUEST_REDELIVERIES:
            await message.nak(_FAST_REDELIVERY_DELAY_SECONDS)
        case WrongHostError():
            await message.nak(REDELIVERY_DELAY_SECONDS)
        case TransientError():
            await message.nak(error.retry_after_seconds or REDELIVERY_DELAY_SECONDS)
        case _:
            logger.error("run=%s %s", subjects.parse_run_id(message.subject), build_halt_event(error).reason)
            await message.nak(limits.MAX_BACKOFF_SECONDS)


async def consume_queue(
    bus: Bus,
    queue_name: str,
    subject_filter: str,
    handle_message: Callable[[QueueMessage], Awaitable[None]],
    *,
    is_private: bool = False,
    task_status: anyio.abc.TaskStatus[None] = anyio.TASK_STATUS_IGNORED,
) -> None:
    """Call `handle_message` concurrently for each message of a queue, with heartbeats, until cancelled."""
    capacity = anyio.Semaphore(limits.MAX_TASKS_PER_ROLE)
    active_messages: dict[int, QueueMessage] = {}

    async def handle_with_heartbeats(message: QueueMessage) -> None:
        active_messages[id(message)] = message
        await run_until(handle_message(message), until=message.send_heartbeats())
        del active_messages[id(message)]
        capacity.release()

    try:
        async with (
            bus.queues.open_queue(queue_name, subject_filter, is_private=is_private) as queue,
            anyio.create_task_group() as task_group,
        ):
            task_status.started()
            while True:
                await capacity.acquire()
                task_group.start_soon(handle_with_heartbeats, await queue.receive_message())
    finally:
        # The queue is closed by now, so these are redelivered to another consumer.
        with anyio.CancelScope(shield=True):
            for message in active_messages.values():
                await message.nak()
