"""Builds a run's status from its events, its journals, the work queues and this host's resource claims."""

from contextlib import suppress

from msgspec import Struct, field
from msgspec.structs import replace

from shipfold.bus.connection import Bus
from shipfold.events import subjects
from shipfold.events.errors import InvalidInputError
from shipfold.events.project import decode_request
from shipfold.events.run import LifecycleState
from shipfold.events.value_objects import ROLES
from shipfold.ops import bootstrap
from shipfold.ops.queries import run_lookup
from shipfold.ops.queries.live_run import LiveRun
from shipfold.ops.queries.pending_requests import RequestPendingError
from shipfold.projections.reports.status import RunStatus, get_status
from shipfold.projections.state.reservations import Reservation
lazy from shipfold.actors.runtime.resource_allocator import read_host_resources

_DEFAULT_POOL = "default"


class RequestStatus(Struct):
    """The subset of RunStatus that is known for a request whose run has not started."""

    run_id: str = field(name="run")
    state: LifecycleState
    reason: str | None
    repo: str
    branch: None = None
    commit: None = None
    unserved_roles: tuple[str, ...] = field(default=(), name="unserved")
    next_command: str | None = field(default=None, name="next")


async def find_unserved_roles(bus: Bus, pool: str) -> tuple[str, ...]:
    """Return the roles whose work queue in `pool` has no listener."""
    queue_names = {role: subjects.get_queue_name(pool, role) for role in ROLES}
    served_queues = await bus.queues.find_queues_with_listeners(queue_names.values())
    return tuple(role for role, queue_name in queue_names.items() if queue_name not in served_queues)


async def load_run_status(bus: Bus, id_prefix: str | None) -> RunStatus:
    """Return the status of the run that `run_lookup.resolve_run_id` selects."""
    return await build_live_status(bus, await run_lookup.load_live_run(bus, id_prefix))


async def build_live_status(bus: Bus, live_run: LiveRun) -> RunStatus:
    """Return the status of `live_run`. For a running run, include unserved roles, retries and resource claims."""
    run = live_run.run
    status = replace(get_status(run), reserved=live_run.reserved_spend)
    if status.state != "running":
        return status
    if unserved_roles := await find_unserved_roles(bus, run.pool):
        status = replace(status, unserved_roles=unserved_roles, next_command=f"shipfold resume {run.id}")
    else:
        status = replace(status, wait_reasons=status.wait_reasons | live_run.get_model_waits())
    return await _add_resource_claims(bus, status)


async def build_request_status(
    bus: Bus, request: RequestPendingError, *, is_cancelled: bool = False
) -> RequestStatus:
    """Return the status of `request`, which is pending or, if `is_cancelled`, has just been cancelled."""
    repo = ""
    pool = _DEFAULT_POOL
    with suppress(InvalidInputError):  # The planner reports an invalid request.
        decoded_request = decode_request(request.data)
        repo = decoded_request.repo
        pool = decoded_request.pool
    if is_cancelled:
        return RequestStatus(request.run_id, "cancelled", None, repo)
    status = RequestStatus(request.run_id, "running", "no planner has processed the request yet", repo)
    if unserved_roles := await find_unserved_roles(bus, pool):
        next_command = "shipfold up" if pool == _DEFAULT_POOL else f"shipfold up --pool {pool}"
        return replace(status, unserved_roles=unserved_roles, next_command=next_command)
    return status


async def _add_resource_claims(bus: Bus, status: RunStatus) -> RunStatus:
    """Return `status` with the ports and named resources that its tasks hold or wait for on this host."""
    resources = await read_host_resources(bus.log, bootstrap.create_host().id)
    reservations = dict(status.reservations)
    wait_reasons = dict(status.wait_reasons)
    for claim in resources.active_claims.values():
        if claim.run_id != status.run_id:
            continue
        port_range = f"ports {claim.ports[0]}-{claim.ports[-1]}"
        if blocking_claims := resources.list_blocking_claims(claim):
            blocker = blocking_claims[0]
            reservations[claim.task_id] = Reservation((), (port_range,))
            wait_reasons[claim.task_id] = (
                f"{', '.join(claim.resource_names)}, behind {blocker.task_id} of the run {blocker.run_id}"
            )
        else:
            reservations[claim.task_id] = Reservation((), (port_range, *claim.resource_names))
    return replace(status, reservations=reservations, wait_reasons=wait_reasons)
