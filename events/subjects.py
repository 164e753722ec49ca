"""The NATS subjects of each history, and the subject filters that each role consumes."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

from shipfold.events import codec
from shipfold.events.base import Event
from shipfold.events.errors import InvalidInputError
from shipfold.events.host import HostEvent, ResourcesReleased
from shipfold.events.journal import JournalEvent
from shipfold.events.project import TOKEN_PATTERN, ProjectEvent
from shipfold.events.run import RunEvent, TaskRequested
from shipfold.events.value_objects import Role

PROJECT_REQUESTED_SUBJECT = "project.requested"
PROJECT_REJECTED_SUBJECT = "project.rejected"
ALL_EVENTS_FILTER = "shipfold.>"
REQUEST_QUEUE_NAME = "intake"


@dataclass(frozen=True)
class HistoryAddress[E: Event]:
    """The subjects of one history. All writers check the expected sequence against the same `subject_filter`."""

    subject_filter: str
    get_subject: Callable[[E], str]
    event_union: object

    def decode_event(self, data: bytes) -> E:
        return cast(E, codec.decode_event(data, self.event_union))


def validate_token(text: str) -> str:
    """Return `text` if it is valid as one token of a subject. Raises InvalidInputError otherwise."""
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_/#-]{0,300}", text):
        raise InvalidInputError(f"{text!r} is not a valid id: use letters, digits, - and _")
    return text


def validate_pool_name(text: str) -> str:
    """Return `text` if it is a valid pool name. Raises InvalidInputError otherwise."""
    if not re.fullmatch(TOKEN_PATTERN, text):
        raise InvalidInputError(f"{text!r} is not a valid pool name: use up to 64 letters, digits, - and _")
    return text


def get_run_address(run_id: str) -> HistoryAddress[RunEvent]:
    """Return the address of a run's history. A task request's subject ends with its pool and role."""
    prefix = f"shipfold.run.{validate_token(run_id)}"

    def get_subject(event: RunEvent) -> str:
        if isinstance(event, TaskRequested):
            return f"{prefix}.{event.type}.{validate_token(event.pool)}.{event.role}"
        return f"{prefix}.{event.type}"

    return HistoryAddress(f"{prefix}.>", get_subject, RunEvent)


def get_journal_address(run_id: str, task_id: str) -> HistoryAddress[JournalEvent]:
    subject = f"shipfold.journal.{validate_token(run_id)}.{validate_token(task_id)}"
    return HistoryAddress(subject, lambda _: subject, JournalEvent)


def get_journal_filter(run_id: str) -> str:
    """Return the subject filter that matches all journals of the run `run_id`."""
    return f"shipfold.journal.{validate_token(run_id)}.*"


def get_export_cursor_subject(run_id: str) -> str:
    """Return the subject on which the trace exporter stores its cursor for the run `run_id`."""
    return f"shipfold.traced.{validate_token(run_id)}"


def get_rejection_address(run_id: str) -> HistoryAddress[ProjectEvent]:
    subject = f"shipfold.rejected.{validate_token(run_id)}"
    return HistoryAddress(subject, lambda _: subject, ProjectEvent)


def get_host_address(host_id: str) -> HistoryAddress[HostEvent]:
    """Return the address of a host's history. A release that leaves no active claim has a separate subject."""
    prefix = f"shipfold.host.{validate_token(host_id)}"

    def get_subject(event: HostEvent) -> str:
        if isinstance(event, ResourcesReleased) and event.is_host_idle:
            return get_host_idle_subject(host_id)
        return f"{prefix}.busy"

    return HistoryAddress(f"{prefix}.*", get_subject, HostEvent)


def get_host_idle_subject(host_id: str) -> str:
    return f"shipfold.host.{validate_token(host_id)}.idle"


def get_task_request_filter(pool: str, role: Role) -> str:
    return f"shipfold.run.*.task.requested.{validate_token(pool)}.{role}"


def get_queue_name(pool: str, role: Role) -> str:
    return f"{role}-{validate_pool_name(pool)}"


def get_event_type_filter(event_type: str) -> str:
    """Return the subject filter that matches `event_type` in all runs."""
    return f"shipfold.run.*.{event_type}"


def parse_run_id(subject: str) -> str:
    return subject.split(".")[2]
