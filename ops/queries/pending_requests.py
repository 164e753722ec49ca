"""Finds run requests that are stored but that no planner has processed."""

from collections.abc import AsyncIterator

from shipfold.actors.runtime.rejections import find_rejection
from shipfold.bus.connection import Bus
from shipfold.events import subjects
from shipfold.events.errors import InvalidInputError
from shipfold.events.project import get_requested_run_id


class RequestPendingError(InvalidInputError):
    """The run id refers to a request that no planner has processed. `data` is the payload of the request."""

    def __init__(self, run_id: str, sequence: int, data: bytes) -> None:
        super().__init__(
            f"no planner has processed the request {run_id} yet: `shipfold up` starts the actors, "
            f"and `shipfold cancel {run_id}` cancels the request"
        )
        self.run_id = run_id
        self.sequence = sequence
        self.data = data


async def iterate_pending_requests(
    bus: Bus, id_prefix: str, after_sequence: int = 0
) -> AsyncIterator[RequestPendingError]:
    """Yield each unrejected request after `after_sequence` whose run id starts with `id_prefix`, newest first.

    The caller must exclude the requests whose runs have started.
    """
    for entry in reversed(await bus.log.read_messages(subjects.PROJECT_REQUESTED_SUBJECT, after_sequence)):
        data = await bus.log.resolve_payload(entry.data, entry.headers)
        run_id = get_requested_run_id(data, entry.sequence)
        if run_id.startswith(id_prefix) and not await find_rejection(bus.log, run_id, entry.sequence):
            yield RequestPendingError(run_id, entry.sequence, data)
