"""Sends notifications of a run's stops and announcements to the user's command or webhook."""

import logging
import os
import secrets
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from html import escape
from http.client import HTTPException
from pathlib import Path
from typing import get_args
from urllib.error import URLError

import anyio
import msgspec

from shipfold.actors.concurrency import unwrap_exception_group
from shipfold.actors.delivery_config import NotificationSettings, StopState
from shipfold.actors.host_config import Host
from shipfold.actors.runtime.run_cache import open_run_log
from shipfold.bus.connection import Bus
from shipfold.bus.history import History, create_list_history
from shipfold.bus.queues import WorkQueue
from shipfold.events import subjects
from shipfold.events.errors import ShipfoldError
from shipfold.events.journal import EffectCompleted, EffectIntended, JournalEvent
from shipfold.events.limits import MAX_NOTIFY_ATTEMPTS, NOTIFY_TIMEOUT_SECONDS
from shipfold.events.value_objects import compute_digest
from shipfold.ops.terminal import get_first_line, print_progress
from shipfold.projections.markup import strip_control_characters
from shipfold.projections.reports.status import RunStatus, get_status
from shipfold.projections.state.run import RunState

logger = logging.getLogger(__name__)

JOURNAL_NAME = "notices"
MAX_EVENT_AGE_SECONDS = 6 * 3600  # An older event is obsolete, and causes no notification.
_MAX_SUMMARY_LENGTH = 300
_STOP_FILTERS = tuple(subjects.get_event_type_filter(f"run.{state}") for state in get_args(StopState))
_ANNOUNCEMENT_FILTER = subjects.get_event_type_filter("step.announced")

type Notification = dict[str, object]
type Sender = Callable[[Notification], Awaitable[SendFailure | None]]


@dataclass(frozen=True)
class SendFailure:
    """A failed attempt to send a notification."""

    message: str
    is_retryable: bool  # The notification is known not to have been delivered.


@asynccontextmanager
async def serve_notifications(bus: Bus, host: Host, run_id: str = "") -> AsyncIterator[None]:
    """Send notifications for all runs until the context exits, or only for the announcements of `run_id`."""
    if run_id and not _get_senders(host.load_settings(run_id).notify):
        yield
        return
    if run_id:
        queue_name = f"notices-{secrets.token_hex(6)}"
        subject_filters = [_ANNOUNCEMENT_FILTER.replace("*", run_id)]
    else:
        queue_name = f"notices-{host.id}"
        subject_filters = [_ANNOUNCEMENT_FILTER, *_STOP_FILTERS]
    with unwrap_exception_group():
        async with (
            bus.queues.open_queue(queue_name, *subject_filters, is_private=bool(run_id)) as queue,
            anyio.create_task_group() as task_group,
        ):
            task_group.start_soon(_consume_queue, bus, host, queue)
            yield
            task_group.cancel_scope.cancel()


async def send_pending_notifications(bus: Bus, host: Host, run_id: str) -> None:
    """Send the notifications of `run_id` that no process has sent. Each is delivered at most once."""
    settings = host.load_settings(run_id).notify
    senders = _get_senders(settings)
    if not senders:
        return
    run_log = open_run_log(bus.log, run_id)
    journal = create_list_history(bus.log, subjects.get_journal_address(run_id, JOURNAL_NAME))
    await run_log.apply_new_events()
    await journal.apply_new_events()
    for notification in _list_notifications(run_log.state, settings):
        for channel, sender in senders.items():
            should_retry = True
            while should_retry:
                should_retry = await _attempt_send(journal, channel, sender, notification)


async def _consume_queue(bus: Bus, host: Host, queue: WorkQueue) -> None:
    """Send the pending notifications of the run of each message in `queue`, until cancelled."""
    while True:
        message = await queue.receive_message()
        try:
            await send_pending_notifications(bus, host, subjects.parse_run_id(message.subject))
        except Exception as error:  # A failed notification must not stop an actor.
            is_unexpected = not isinstance(error, ShipfoldError)
            logger.warning("failed to send a notification: %s", error, exc_info=is_unexpected)
        await message.ack()


async def _attempt_send(
    journal: History[JournalEvent, list[JournalEvent]], channel: str, sender: Sender, notification: Notification
) -> bool:
    """Make one attempt to send `notification`, if `journal` allows it. Return whether to retry.

    The attempt is shielded from cancellation, because an interrupted attempt is never repeated.
    """
    notification_id = str(notification["id"])
    effect = f"{channel} {notification_id}"

    def decide_attempt(events: list[JournalEvent]) -> EffectIntended | None:
        # Only retryable failures are recorded as completed. Any other attempt may have been delivered.
        attempt_count = sum(isinstance(event, EffectIntended) and event.effect == effect for event in events)
        failure_count = sum(isinstance(event, EffectCompleted) and event.effect == effect for event in events)
        if failure_count == attempt_count and attempt_count < MAX_NOTIFY_ATTEMPTS:
            return EffectIntended(effect)
        return None

    with anyio.move_on_after(2 * NOTIFY_TIMEOUT_SECONDS, shield=True):
        if not await journal.append_with_retry(decide_attempt, notification_id):
            return False
        failure = await sender(notification)
        if failure is None:
            return False
        print_progress(f"shipfold: notify.{channel} failed: {failure.message}")
        if failure.is_retryable:
            failure_event = EffectCompleted(effect, failure.message)
            await journal.append_with_retry(lambda _: failure_event, notification_id)
        return failure.is_retryable
    return False


def _get_senders(settings: NotificationSettings) -> dict[str, Sender]:
    """Return a sender for each configured channel, by channel name."""
    senders: dict[str, Sender] = {}
    if settings.command:
        senders["command"] = partial(_send_to_command, settings.command)
    if settings.webhook:
        senders["webhook"] = partial(_send_to_webhook, settings.webhook)
    return senders


def _list_notifications(run: RunState, settings: NotificationSettings) -> list[Notification]:
    """Return the notifications for the recent announcements and stop of `run` that `settings` enable."""
    status = get_status(run)
    cutoff_time = time.time() - MAX_EVENT_AGE_SECONDS
    notifications = []
    for announcement in run.announcements:
        if "progress" in settings.triggers and announcement.time > cutoff_time:
            summary = get_first_line(announcement.text, _MAX_SUMMARY_LENGTH)
            notification = _build_notification(status, announcement.id, "progress", summary)
            notifications.append(notification | {"reason": announcement.text, "next": None})
    if run.stop_event and run.state in settings.triggers and run.stop_event.time > cutoff_time:
        if run.state == "waiting":
            # A run that is resumed without an answer stops again, which must not cause a second notification.
            notification_id = compute_digest(*(request.id for request in run.input_requests))
        else:
            notification_id = run.stop_event.id
        summary = get_first_line(status.reason or "", _MAX_SUMMARY_LENGTH)
        urls = [run.deployment_url, *(publication.pull_request for publication in run.publications)]
        notifications.append(
            _build_notification(status, notification_id, run.state, summary, *urls, status.next_command)
        )
    return notifications


def _build_notification(status: RunStatus, notification_id: str, state: str, *lines: str | None) -> Notification:
    """Return the JSON object of a notification. Its text is a heading followed by the non-empty `lines`."""
    heading = f"shipfold {status.run_id} {state}: {status.title}"
    return {
        "run": status.run_id,
        "state": state,
        "reason": status.reason,
        "repo": status.repo,
        "branch": status.branch,
        "commit": status.commit,
        "next": status.next_command,
        "cost": status.cost,
        "id": notification_id,
        "text": strip_control_characters("\n".join([heading, *filter(None, lines)])),
    }


async def _send_to_command(command: str, notification: Notification) -> SendFailure | None:
    """Run `command` with `notification` as JSON on stdin. Return None on success."""
    variables = {f"SHIPFOLD_{key.upper()}": str(notification[key]) for key in ("run", "state", "text")}
    # Stdin is a file, because writing to a pipe fails if the command does not read it.
    with anyio.move_on_after(NOTIFY_TIMEOUT_SECONDS), tempfile.TemporaryFile() as input_file:
        input_file.write(msgspec.json.encode(notification))
        input_file.seek(0)
        result = await anyio.run_process(
            ["bash", "-c", command],
            cwd=Path.home(),  # In the project directory, a relative path could resolve to an agent's file.
            stdin=input_file,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=os.environ | variables,
            check=False,
        )
        return SendFailure(f"exit status {result.returncode}", is_retryable=True) if result.returncode else None
    return SendFailure(f"timed out after {NOTIFY_TIMEOUT_SECONDS} s", is_retryable=False)


async def _send_to_webhook(url: str, notification: Notification) -> SendFailure | None:
    """POST `notification` to `url` as JSON. Return None on success."""
    # Chat services display `text`, and interpret <...> in it as a mention or a link.
    body = msgspec.json.encode(notification | {"text": escape(str(notification["text"]), quote=False)})
    with anyio.move_on_after(NOTIFY_TIMEOUT_SECONDS):
        return await anyio.to_thread.run_sync(_post_json, url, body, abandon_on_cancel=True)
    return SendFailure(f"timed out after {NOTIFY_TIMEOUT_SECONDS} s", is_retryable=False)


def _post_json(url: str, body: bytes) -> SendFailure | None:
    """POST `body` to `url`. The failure message never contains `url`, which is a secret."""
    request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
    try:
        with urllib.request.urlopen(request, timeout=NOTIFY_TIMEOUT_SECONDS / 2):
            return None
    except OSError as error:
        # URLError means that the request was not sent, or that the response has an error status.
        return SendFailure(str(error), is_retryable=isinstance(error, URLError))
    except (HTTPException, ValueError) as error:
        return SendFailure(type(error).__name__, is_retryable=False)
