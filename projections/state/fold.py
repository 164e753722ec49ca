"""Applies run events to a RunState. The fold never raises, and never evaluates a workflow expression."""

from collections.abc import Iterable
from typing import assert_never

from msgspec.structs import asdict, replace

from shipfold.events import run as run_events
from shipfold.events.base import InvalidMessageSkipped
from shipfold.events.results import (
    AnswerResult,
    BlockedResult,
    BuildResult,
    CheckResult,
    DeliveryResult,
    DiagnosisResult,
    DocumentResult,
    JudgeResult,
    MergeResult,
    PlanResult,
    PublicationResult,
    TaskResult,
)
from shipfold.events.settings import Gates
from shipfold.projections.state.identifiers import StepId, TaskId
from shipfold.projections.state.outcomes import needs_evaluation
from shipfold.projections.state.reservations import Reservation
from shipfold.projections.state.retries import (
    apply_round_start,
    reset_failed_evaluations,
    retry_failed_steps,
)
from shipfold.projections.state.rounds import LoopState
from shipfold.projections.state.run import RunState, TaskState, WorkBranch
from shipfold.projections.state.workflow_index import WorkflowIndex


def fold_run_events(events: Iterable[run_events.RunEvent]) -> RunState:
    """Return the state that results from applying `events` to an empty RunState."""
    run = RunState()
    for event in events:
        apply_run_event(run, event)
    return run


def apply_run_event(run: RunState, event: run_events.RunEvent) -> None:
    """Apply `event` to `run`. An event that contradicts the state halts the run and sets `run.fold_error`."""
    if run.fold_error or not (run.id or isinstance(event, run_events.RunStarted)):
        return
    try:
        _advance_clock(run, event)
        _dispatch_event(run, event)
    except (LookupError, ValueError) as error:
        _record_fold_error(run, event, error)


def _record_fold_error(run: RunState, event: run_events.RunEvent, error: Exception) -> None:
    run.fold_error = (
        f"event {event.position} ({event.type}) of the run {run.id} contradicts the events before it ({error!r}): "
        f"continue from the last valid event with `shipfold fork {run.id} --at {event.position - 1}`"
    )
    run.state = "halted"
    run.halt = run_events.HaltRequested(run.fold_error, is_bug=True)
    run.stop_event = run_events.RunHalted(
        title=run.start_event.spec.title,
        repo=run.start_event.repo,
        start_time=run.start_event.time,
        spend=run.spend,
        reason=run.fold_error,
        time=event.time,
    )


def _advance_clock(run: RunState, event: run_events.RunEvent) -> None:
    """Set `run.update_time`. If the run was not running since the previous event, record that as a pause."""
    was_paused = run.state != "running" or isinstance(event, run_events.RunForked)
    if was_paused and event.time > run.update_time:
        pause_start = run.update_time
        if run.pauses and run.pauses[-1][1] == run.update_time:  # Adjacent pauses are merged.
            pause_start, _ = run.pauses.pop()
        run.pauses.append((pause_start, event.time))
    run.update_time = event.time or run.update_time


def _dispatch_event(run: RunState, event: run_events.RunEvent) -> None:
    match event:
        case run_events.RunStarted():
            _apply_start(run, event)
        case run_events.RunResumed():
            _apply_resume(run, event)
        case run_events.RunForked():
            _apply_fork(run)
        case run_events.RunSteered():
            run.steers.append(event.text)
        case run_events.HaltRequested():
            run.halt = event
            run.reservations.suspend_all()
        case run_events.RunStopped():
            run.state = run_events.STATE_BY_STOP_EVENT[type(event)]
            run.stop_event = event
            if run.state != "waiting":
                run.reservations.suspend_all()
        case run_events.TaskRequested() | run_events.UserInputRequested():
            _open_task(run, event)
        case run_events.TaskFinished():
            task = run.tasks[event.task_id]
            task.spend = event.spend
            task.models = event.models
            run.finished_task_spend += event.spend
            _close_task(run, event.task_id, event.result)
        case run_events.UserInputReceived():
            _close_task(run, event.task_id, event.answer)
        case run_events.TaskEvaluated():
            _record_evaluation(run, event)
        case run_events.BudgetAllocated():
            task = run.tasks[event.task_id]
            task.allocated_usd = event.usd
            task.allocated_tokens = event.tokens
            task.spend = event.spent
        case run_events.GateRan():
            run.gate_runs[event.gate.key] = event.gate
        case run_events.ChecksChanged():
            run.review.check_changes |= {change.id: change for change in event.changes}
        case run_events.StepSkipped():
            run.skipped_steps[StepId(event.step)] = None
        case run_events.StepAnnounced():
            run.announced_steps[StepId(event.step)] = None
            run.announcements.append(event)
        case run_events.FindingsDeferred():
            run.review.defer_findings(event.finding_ids)
        case run_events.ItemsListed():
            run.items_by_step[StepId(event.step)] = {item.id: item for item in event.items}
        case run_events.WorkBranchCreated():
            run.work_branches[str(event.work_branch)] = WorkBranch(event.base, event.base)
        case run_events.ReservationGranted():
            run.reservations.grant_reservation(StepId(event.holder), Reservation(event.paths, event.resources))
        case run_events.ReservationReleased():
            holder = StepId(event.holder)
            run.reservations.active.pop(holder, None)
            if event.is_completed:
                run.completed_steps[holder] = None
        case run_events.RoundStarted():
            apply_round_start(run, event)
        case run_events.RoundsGranted():
            _grant_rounds(run, event)
        case run_events.IssuesAccepted():
            _accept_issues(run, event)
        case InvalidMessageSkipped():
            pass
        case _:
            assert_never(event)


def _apply_start(run: RunState, event: run_events.RunStarted) -> None:
    run.id = event.run_id
    run.start_event = event
    run.pool = event.pool
    run.workflow_index = WorkflowIndex(event.workflow)
    run.settings = event.settings
    run.gates = event.settings.gates
    run.detected_gate_kinds = event.detected_gate_kinds
    run.host_settings = event.host_settings
    run.work_branches[run_events.TRUNK] = WorkBranch(event.base, event.base)
    spec = event.spec
    run.criteria = {criterion.id: criterion for criterion in (*spec.criteria, *spec.scenarios, *spec.inherited)}


def _apply_resume(run: RunState, event: run_events.RunResumed) -> None:
    """Start a new epoch, and apply the user's overrides."""
    capped_loops = run.halt.capped_loops if run.halt else ()
    has_cap_request = any(StepId(capped.loop).cap_step in run.steps for capped in capped_loops)
    if event.settings and event.settings.options != run.settings.options:
        reset_failed_evaluations(run)
    if run.state == "halted" and not has_cap_request:
        retry_failed_steps(run)
    run.state = "running"
    run.halt = None
    run.stop_event = None
    run.epoch += 1
    run.reservations.restore_all()

    run.pool = event.pool
    run.settings = event.settings or run.settings
    if event.gates:
        old_commands, new_commands = asdict(run.gates), asdict(event.gates)
        run.detected_gate_kinds = tuple(
            kind for kind in run.detected_gate_kinds if new_commands[kind] == old_commands[kind]
        )
        run.gates = event.gates
    if event.host_settings is not None:
        run.host_settings = event.host_settings
    if event.host:
        run.start_event = replace(run.start_event, host=event.host)
    run.extra_rounds += event.rounds
    if event.rounds:
        for loop in run.loops.values():
            loop.scores.clear()


def _apply_fork(run: RunState) -> None:
    """Discard the deliveries and approvals of the source run, which a fork must neither report nor overwrite."""
    run.delivery = None
    run.partial_delivery = None
    run.deployment_url = ""
    run.publications = []
    run.announcements.clear()
    for step, task in list(run.steps.items()):
        if isinstance(task.result, DeliveryResult) and task.stage.destination in ("branch", "partial"):
            del run.steps[step]
        elif task.stage.destination in ("production", "out"):  # Approvals apply only to the source run.
            del run.steps[step]
            run.open_tasks.pop(task.id, None)
    if run.is_finished:
        run.state = "running"
        run.stop_event = None


def _open_task(run: RunState, request: run_events.TaskRequested | run_events.UserInputRequested) -> None:
    """Create the task for `request`. If the task exists, only replace its request."""
    task_id = TaskId(request.task_id)
    if task_id in run.tasks:
        run.tasks[task_id].request = request
        return
    step = task_id.step
    item_ids = step.parent.item_ids if step.is_cap_step else step.item_ids
    items = run.get_step_items(step.stage_name, item_ids)
    task = TaskState(task_id, run.workflow_index.stages[step.stage_name], items, request, request.time)
    task.is_retry = step in run.steps and not run.steps[step].retry_if_failed
    run.unevaluated_tasks.pop(step, None)
    run.tasks[request.task_id] = task
    run.open_tasks[request.task_id] = task
    run.steps[step] = task
    run.attempt_counts[step] = task.round
    if task.stage.kind == "build":
        run.has_build_started = True


def _close_task(run: RunState, task_id: str, result: TaskResult) -> None:
    task = run.open_tasks.pop(task_id)
    task.result = result
    task.end_time = run.update_time
    if needs_evaluation(task):
        run.unevaluated_tasks[task.step] = task
    if isinstance(task.request, run_events.TaskRequested):
        _apply_result(run, task, task.request, result)


def _apply_result(run: RunState, task: TaskState, request: run_events.TaskRequested, result: TaskResult) -> None:
    """Update the task's work branch, and the run state that depends on the type of `result`."""
    branch = run.work_branches[request.work_branch]
    branch.base = result.base or branch.base
    branch.head = result.head or branch.head
    match result:
        case DocumentResult() | PlanResult():
            run.documents[task.step] = result
            _adopt_criteria_and_gates(run, task, result)
            if task.stage.write_options.repairs_gates and result.gates and not run.has_build_started:
                _adopt_repaired_gates(run, result.gates)
        case CheckResult():
            if (
                task.stage.kind == "check"
                and task.stage.check_options.scope == "baseline"
                and not run.has_build_started
            ):
                run.baseline = result
                _adopt_optional_gates(run, result)
        case JudgeResult():
            reviewed_stage = run.workflow_index.stages.get(task.stage.judge_options.subject_stage)
            is_second_review = reviewed_stage is not None and reviewed_stage.kind == "judge"
            run.review.record_judge_result(task.id, result, is_second_review=is_second_review)
        case DiagnosisResult():
            run.diagnoses.append(result)
        case MergeResult():
            run.work_branches[request.merge_target].head = result.commit
            branch.merged_by = task.step
            run.merge_tasks.append(task)
        case DeliveryResult():
            if result.judge_result:
                run.review.record_judge_result(task.id, result.judge_result, is_second_review=False)
            run.deployment_url = result.url or run.deployment_url
            if task.stage.destination == "partial":
                run.partial_delivery = result
            elif task.stage.destination == "branch":
                run.delivery = result
        case PublicationResult():
            run.publications.append(result)
        case BuildResult() | AnswerResult() | BlockedResult():
            pass
        case _:
            assert_never(result)


def _adopt_optional_gates(run: RunState, baseline: CheckResult) -> None:
    """Add the optional commands that passed in `baseline` to the format gates."""
    passed_commands = {gate_run.command for gate_run in baseline.gates if gate_run.passed}
    new_commands = passed_commands.difference(run.gates.format, run.gates.build, run.gates.test)
    adopted_commands = [command for command in run.gates.optional if command in new_commands]
    run.gates = replace(run.gates, format=(*run.gates.format, *adopted_commands))


def _adopt_criteria_and_gates(run: RunState, task: TaskState, result: DocumentResult | PlanResult) -> None:
    """Add the criteria and gates that a planner proposes. Existing ones are immutable once a build has started."""
    if not (task.stage.proposes_criteria or task.stage.proposes_gates):
        return
    if result.criteria and not run.has_build_started:
        for criterion_id, source_step in list(run.criterion_sources.items()):
            if source_step == task.step:
                del run.criteria[criterion_id]
                del run.criterion_sources[criterion_id]
    for criterion in result.criteria:
        if criterion.id not in run.criteria:
            run.criteria[criterion.id] = criterion
            run.criterion_sources[criterion.id] = task.step
    if result.gates and not (run.has_build_started and run.gates.test):
        user_gates = {kind: commands for kind, commands in asdict(run.settings.gates).items() if commands}
        run.gates = replace(result.gates, **user_gates)


def _adopt_repaired_gates(run: RunState, gates: Gates) -> None:
    """Replace the commands of the detected kinds with those in `gates`."""
    commands_by_kind = asdict(gates)
    run.gates = replace(run.gates, **{kind: commands_by_kind[kind] for kind in run.detected_gate_kinds})
    run.settings = replace(run.settings, gates=run.gates)
    run.gate_runs.clear()  # A cache key omits the build commands, so it could match a run of the old gates.


def _record_evaluation(run: RunState, event: run_events.TaskEvaluated) -> None:
    task = run.tasks[event.task_id]
    task.evaluation = event
    del run.unevaluated_tasks[task.step]
    if task.retry_if_failed and not event.passed:
        del run.steps[task.step]
    task.retry_if_failed = False


def _grant_rounds(run: RunState, event: run_events.RoundsGranted) -> None:
    loop_id = StepId(event.loop)
    loop = run.loops.setdefault(loop_id, LoopState())
    loop.granted_rounds += event.rounds
    loop.scores.clear()
    del run.steps[loop_id.cap_step]


def _accept_issues(run: RunState, event: run_events.IssuesAccepted) -> None:
    run.accepted_issues.append(event)
    run.review.accept_findings(event.steps)
    del run.steps[StepId(event.loop).cap_step]
    for step in map(StepId, event.steps):
        stage = run.steps[step].stage
        if stage.kind == "deliver" and not stage.is_deployment:
            del run.steps[step]  # The step runs again, and then tolerates the accepted issues.
        else:
            run.waived_steps[step] = None
