"""The status of a run: the object that `--json` prints."""

from itertools import pairwise

from msgspec import Struct, field

from shipfold.events.results import PublicationResult
from shipfold.events.run import LifecycleState, UserInputRequested
from shipfold.events.value_objects import Spend
from shipfold.projections.reports.evidence import list_verification_gaps, summarize_failed_attempts
from shipfold.projections.reports.publication import combine_publications
from shipfold.projections.reports.wait_reasons import get_wait_reasons
from shipfold.projections.scheduler.cap_requests import list_pending_input_requests
from shipfold.projections.state.reservations import Reservation
from shipfold.projections.state.run import RunState

RUN_LIMIT_NAMES = ("rounds", "budget", "tokens", "hours")


class CriterionStatus(Struct):
    """One criterion, and whether it is met."""

    id: str
    text: str
    met: bool | None  # None if it has not been judged.


class RunStatus(Struct):
    """A summary of a run. The encoded field names are the documented `--json` keys."""

    run_id: str = field(name="run")
    state: LifecycleState
    reason: str | None
    repo: str
    branch: str | None
    commit: str | None
    base: str
    title: str
    workflow: str
    next_command: str | None = field(name="next")  # The command that continues the run.
    cost: float | None  # None if the cost of some call is unknown.
    budget: float
    spend: Spend
    reserved: Spend  # The most that the model calls in flight can add to `spend`.
    criteria: list[CriterionStatus]
    merged_items: list[str] = field(name="merged")
    active_tasks: list[str] = field(name="under_way")
    rounds: dict[str, tuple[int, int]]  # The retry count and the round cap of each loop.
    reservations: dict[str, Reservation]
    wait_reasons: dict[str, str] = field(name="waits")  # What each blocked item or task is waiting for.
    input_requests: list[UserInputRequested] = field(name="asked")
    publication: PublicationResult | None = field(name="shipped")
    url: str | None  # The URL of the latest deployment.
    is_bug: bool = field(name="bug")
    failed_attempts: list[str] = field(name="tried")  # Only for a halted run.
    verification_gaps: list[str] = field(name="not_verified")  # Only for a delivered branch.
    # Roles that have no worker. The caller sets this, because it requires a query to the bus.
    unserved_roles: tuple[str, ...] = field(default=(), name="unserved")


def get_status(run: RunState) -> RunStatus:
    """Return the status of `run`. `reserved` and `unserved_roles` are empty, because the state lacks them."""
    delivery = run.delivery or run.partial_delivery
    spend = run.spend
    verdicts = run.review.verdicts
    return RunStatus(
        run_id=run.id,
        state=run.state,
        reason=(run.stop_event.reason or None) if run.stop_event else None,
        repo=run.start_event.repo,
        branch=delivery.branch if delivery else None,
        commit=delivery.branch_commit if delivery else None,
        base=run.start_event.base,
        title=run.start_event.spec.title,
        workflow=run.start_event.workflow.name,
        next_command=_get_next_command(run),
        cost=None if spend.unpriced_call_count else round(spend.usd, 6),
        budget=run.settings.budget,
        spend=spend,
        reserved=Spend(),  # Only task journals record calls in flight.
        criteria=[
            CriterionStatus(key, criterion.text, verdicts[key].evidence.met if key in verdicts else None)
            for key, criterion in run.criteria.items()
        ],
        merged_items=[task.item_ids[-1] for task in run.merge_tasks if task.item_ids],
        active_tasks=[request.task_id for request in run.task_requests],
        rounds={loop_id: (loop.retry_count, loop.cap) for loop_id, loop in run.loops.items()},
        reservations={str(holder): reservation for holder, reservation in run.reservations.active.items()},
        wait_reasons=get_wait_reasons(run),
        input_requests=list_pending_input_requests(run),
        failed_attempts=summarize_failed_attempts(run) if run.state == "halted" else [],
        verification_gaps=list_verification_gaps(run) if run.delivery else [],
        publication=combine_publications(run),
        url=run.deployment_url or None,
        is_bug=bool(run.halt and run.halt.is_bug),
    )


def get_suggested_limits(run: RunState) -> dict[str, str]:
    """Return the values that the current halt suggests for the limits in RUN_LIMIT_NAMES.

    `halt.called` stores the suggestion as `shipfold resume` flags: `--NAME VALUE` or `--set NAME=VALUE`.
    """
    if run.halt is None:
        return {}
    limits = {}
    for flag, argument in pairwise(run.halt.resume_flags.split()):
        if flag == "--set":
            name, _, value = argument.partition("=")
        else:
            name, value = flag.removeprefix("--"), argument
        if flag.startswith("--") and name in RUN_LIMIT_NAMES:
            limits[name] = value
    return limits


def _get_next_command(run: RunState) -> str | None:
    if run.fold_error:
        return None
    resume_flags = run.halt.resume_flags if run.halt else ""
    logged_requests = [request for request in list_pending_input_requests(run) if request in run.input_requests]
    if logged_requests and not resume_flags:
        command = "answer" if logged_requests[0].questions else "approve"
        return f"shipfold {command} {run.id}"
    if run.state in ("halted", "cancelled", "waiting"):
        return f"shipfold resume {run.id} {resume_flags}".strip()
    if run.state != "running" and not run.start_event.host:
        return f"shipfold fetch {run.id}"
    return None
