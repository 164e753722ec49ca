"""Stores and finds the rejections of run requests that a planner refused or the user cancelled."""

from shipfold.bus.history import create_list_history
from shipfold.bus.log import EventLog
from shipfold.events import codec, subjects
from shipfold.events.project import ProjectEvent, ProjectRejected


async def find_rejection(
    log: EventLog, run_id: str, request_sequence: int | None = None
) -> ProjectRejected | None:
    """Return the latest rejection for `run_id`, restricted to one request if `request_sequence` is given."""
    events = await create_list_history(log, subjects.get_rejection_address(run_id)).apply_new_events()
    return _find_latest_rejection(events, request_sequence)


async def reject_request(log: EventLog, rejection: ProjectRejected) -> None:
    """Store `rejection`, unless its request is already rejected, and broadcast the stored event."""

    def decide_rejection(events: list[ProjectEvent]) -> ProjectRejected | None:
        return None if _find_latest_rejection(events, rejection.request_sequence) else rejection

    history = create_list_history(log, subjects.get_rejection_address(rejection.run_id))
    await history.append_with_retry(decide_rejection)
    stored_rejection = _find_latest_rejection(history.state, rejection.request_sequence) or rejection
    await log.broadcast_message(subjects.PROJECT_REJECTED_SUBJECT, codec.encode_event(stored_rejection))


def _find_latest_rejection(events: list[ProjectEvent], request_sequence: int | None) -> ProjectRejected | None:
    for event in reversed(events):
        if isinstance(event, ProjectRejected) and request_sequence in (None, event.request_sequence):
            return event
    return None
