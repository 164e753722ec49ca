"""Decides the next event of a run. It reads only the state, never the latest event, so any process can run it."""

from msgspec.structs import replace

from shipfold.events import run as run_events
from shipfold.events.errors import HaltError
from shipfold.events.results import DocumentResult, PublicationResult
from shipfold.events.workflow import PARTIAL_DELIVERY_STAGE, PUBLISH_STAGE
from shipfold.projections.scheduler.failures import StageFailure, evaluate_next_task
from shipfold.projections.scheduler.routing import GRANTED_ROUND_COUNT
from shipfold.projections.scheduler.task_requests import StepStatus, build_task_request
from shipfold.projections.scheduler.traversal import traverse_stages
from shipfold.projections.state.identifiers import build_step_id
from shipfold.projections.state.run import RunState


def decide_next_event(run: RunState) -> run_events.RunEvent | None:
    """Return the next event to append to `run`, or None. Callers append events until the result is None."""
    if not run.id or run.state != "running":
        return None
    if evaluation := evaluate_next_task(run):
        return evaluation
    if run.halt:
        return _continue_halt(run, run.halt)
    for request in run.task_requests:
        if request.epoch != run.epoch:
            return _reissue_request(run, request)
    try:
        return _advance_workflow(run)
    except HaltError as error:
        return run_events.HaltRequested(str(error), error.resume_flags)


def build_stop_event[E: run_events.RunStopped](run: RunState, event_class: type[E], reason: str = "") -> E:
    """Return an instance of `event_class` with the current summary of `run`."""
    delivery = run.delivery or run.partial_delivery
    verdicts = [verdict for criterion_id, verdict in run.review.verdicts.items() if criterion_id in run.criteria]
    return event_class(
        title=run.start_event.spec.title,
        repo=run.start_event.repo,
        start_time=run.start_event.time,
        spend=run.spend,
        reason=reason,
        branch=delivery.branch if delivery else "",
        commit=delivery.branch_commit if delivery else "",
        met_criterion_count=sum(verdict.evidence.met for verdict in verdicts),
        criterion_count=len(run.criteria),
    )


def _reissue_request(run: RunState, request: run_events.TaskRequested) -> run_events.TaskRequested:
    return replace(request, pool=run.pool, epoch=run.epoch)


def _advance_workflow(run: RunState) -> run_events.RunEvent | None:
    match traverse_stages(run, run.start_event.workflow.stages, ()):
        case StepStatus.PASSED:
            return _finish_run(run)
        case StepStatus.BUSY | StepStatus.WAITING:
            return None if run.task_requests else _stop_idle_run(run)
        case list(failures):
            return _build_failure_halt(failures)
        case run_events.TaskRequested() if run.spend.seconds > run.settings.hours * 3600:
            hours = run.settings.hours
            return run_events.HaltRequested(
                f"the run reached its cap of {hours:g} hours of work", f"--set hours={hours * 2:g}"
            )
        case event:
            return event


def _stop_idle_run(run: RunState) -> run_events.RunEvent:
    """Return the event that stops an unfinished run in which no task is running or can start."""
    question_requests = [request for request in run.input_requests if request.questions]
    if run.settings.autonomous and question_requests:
        lines = ["an autonomous run cannot continue without an answer from the user", question_requests[0].text]
        lines += [question.text for request in question_requests for question in request.questions]
        return run_events.HaltRequested("\n".join(lines))
    if run.input_requests:
        first_line = run.input_requests[0].text.partition("\n")[0]
        return build_stop_event(run, run_events.RunWaiting, first_line)
    return run_events.HaltRequested("scheduler deadlock: no task is running and no task can start", is_bug=True)


def _build_failure_halt(failures: list[StageFailure]) -> run_events.HaltRequested:
    """Return the halt for `failures` that no stage handles."""
    reason = "\n\n".join(failure.full_report for failure in failures)
    capped_loops = {
        failure.loop: run_events.CappedLoop(failure.loop, f"{failure.escalation_reason}\n{failure.report}")
        for failure in failures
        if failure.escalation_reason
    }
    resume_flags = f"--rounds {GRANTED_ROUND_COUNT}" if capped_loops else ""
    return run_events.HaltRequested(reason, resume_flags, capped_loops=tuple(capped_loops.values()))


def _finish_run(run: RunState) -> run_events.RunEvent | None:
    """Return the next event after all stages have passed: the publication request, if any, then the stop event."""
    if run.delivery is None or run.delivery.commit != run.trunk_head:
        return run_events.HaltRequested("the workflow ended without delivering its last commit")
    reason = ""
    if run.start_event.publishes:
        task = run.steps.get(build_step_id(PUBLISH_STAGE.name))
        if task is None:
            return build_task_request(run, PUBLISH_STAGE, ())
        if not isinstance(task.result, PublicationResult):
            return None
        if task.result.error:
            message = f"the branch {run.delivery.branch} is delivered, but {task.result.error}"
            return run_events.HaltRequested(message)
        if task.result.auto_merge_blockers:
            reason = f"not merged: {'; '.join(task.result.auto_merge_blockers)}"
    if run.accepted_issues:
        reason = "shipped with known issues that the user accepted"
        return build_stop_event(run, run_events.RunUnverified, _append_final_document(run, reason))
    return build_stop_event(run, run_events.RunDelivered, _append_final_document(run, reason))


def _append_final_document(run: RunState, reason: str) -> str:
    """If the last stage wrote a document that is not committed, return `reason` followed by its text."""
    last_stage = [stage for stage in run.start_event.workflow.stages if stage.kind != "diagnose"][-1]
    document = run.documents.get(build_step_id(last_stage.name))
    if isinstance(document, DocumentResult) and not last_stage.write_options.output_path:
        return f"{reason}\n{document.text}".strip()
    return reason


def _continue_halt(run: RunState, halt: run_events.HaltRequested) -> run_events.RunEvent | None:
    """Return the next event of a halt: one request to deliver the trunk as a partial branch, then `run.halted`."""
    task = run.steps.get(build_step_id(PARTIAL_DELIVERY_STAGE.name))
    if task and isinstance(task.request, run_events.TaskRequested):
        if task.result is None:
            return None if task.request.epoch == run.epoch else _reissue_request(run, task.request)
        if task.request.head == run.trunk_head:
            return build_stop_event(run, run_events.RunHalted, halt.reason)
    is_trunk_delivered = run.delivery is not None and run.delivery.commit == run.trunk_head
    if is_trunk_delivered or run.trunk_head == run.start_event.base:
        return build_stop_event(run, run_events.RunHalted, halt.reason)
    return build_task_request(run, PARTIAL_DELIVERY_STAGE, ())
