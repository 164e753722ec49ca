"""A depth-first traversal of the workflow's stages that stops at the first event to append.

A failure is routed only after all sibling tasks have finished. So a new round never invalidates a running task,
parallel judges share one round, and a failed slice blocks only its dependents.
"""

from shipfold.events import run as run_events
from shipfold.events.errors import HaltError
from shipfold.events.results import BlockedResult
from shipfold.events.value_objects import Item
from shipfold.events.workflow import Stage
from shipfold.projections.scheduler.approvals import (
    build_deploy_approval_request,
    is_deploy_pending,
    start_ask_stage,
)
from shipfold.projections.scheduler.expressions import (
    convert_to_items,
    evaluate_collection,
    evaluate_expression,
    render_template,
)
from shipfold.projections.scheduler.failures import StageFailure, build_stage_failure
from shipfold.projections.scheduler.priority import sort_by_critical_path
from shipfold.projections.scheduler.routing import route_failures
from shipfold.projections.scheduler.task_requests import StepStatus, TraversalResult, start_step
from shipfold.projections.state.identifiers import build_step_id
from shipfold.projections.state.outcomes import has_passed
from shipfold.projections.state.reservations import get_required_reservation
from shipfold.projections.state.run import RunState
from shipfold.projections.state.workflow_index import contains_build_stage, has_work_branch


def traverse_stages(run: RunState, stages: tuple[Stage, ...], item_ids: tuple[str, ...]) -> TraversalResult:
    """Visit each of the sibling `stages` whose dependencies have passed, and then route their failures."""
    results: list[TraversalResult] = []
    passed_names: set[str] = set()
    for stage in stages:
        if stage.kind == "diagnose" or not passed_names.issuperset(run.workflow_index.dependencies[stage.name]):
            continue
        result = _visit_stage(run, stage, item_ids)
        if not isinstance(result, StepStatus | list):
            return result
        if result is StepStatus.PASSED:
            if event := _decide_event_after_pass(run, stage, item_ids):
                return event
            passed_names.add(stage.name)
        results.append(result)
    combined = _combine_results(results)
    if isinstance(combined, list):
        return route_failures(run, stages, item_ids, combined, passed_names)
    return combined


def _decide_event_after_pass(run: RunState, stage: Stage, item_ids: tuple[str, ...]) -> run_events.RunEvent | None:
    """Return the pending event of a passed stage: the deferral of its major findings, or its announcement."""
    if not (stage.judge_options.is_lenient or stage.announce):
        return None
    step = build_step_id(stage.name, item_ids)
    if stage.judge_options.is_lenient:
        major_finding_ids = tuple(
            record.finding.id
            for record in run.review.list_open_findings()
            if record.finding.severity == "major" and record.step.is_within((stage.name,), item_ids)
        )
        if major_finding_ids:
            return run_events.FindingsDeferred(step, major_finding_ids)
    # An `ask` stage that was skipped for lack of questions counts as executed.
    was_skipped = step in run.skipped_steps and not stage.ask_options.questions
    is_inactive_standby = stage.standby and step not in run.feedback
    if was_skipped or is_inactive_standby or step in run.waived_steps:
        return None
    if stage.announce and step not in run.announced_steps:
        return run_events.StepAnnounced(step, render_template(run, stage.name, item_ids, stage.announce))
    return None


def _combine_results(results: list[TraversalResult]) -> TraversalResult:
    """Combine the results of siblings. The precedence is BUSY, WAITING, failures, PASSED."""
    for status in (StepStatus.BUSY, StepStatus.WAITING):
        if status in results:
            return status
    failures = [failure for result in results if isinstance(result, list) for failure in result]
    return failures or StepStatus.PASSED


def _visit_stage(run: RunState, stage: Stage, item_ids: tuple[str, ...]) -> TraversalResult:
    """Evaluate the stage's `when` and `each`, and visit its steps."""
    step = build_step_id(stage.name, item_ids)
    if step in run.skipped_steps or (stage.standby and step not in run.feedback):
        return StepStatus.PASSED
    # `when` is evaluated only before the stage starts, so a later change of its value cannot cancel the stage.
    needs_condition = stage.when and not _has_stage_started(run, stage, item_ids)
    if needs_condition and not evaluate_expression(run, stage.name, item_ids, stage.when):
        return run_events.StepSkipped(step)

    if not stage.each:
        result = _visit_step(run, stage, item_ids)
    elif step not in run.items_by_step:
        items = convert_to_items(evaluate_collection(run, stage.name, item_ids, stage.each))
        return run_events.ItemsListed(step, items)
    elif contains_build_stage(stage):
        result = _visit_items_with_reservations(run, stage, item_ids, run.items_by_step[step])
    else:
        result = _visit_items(run, stage, item_ids, run.items_by_step[step])
    if stage.stages or not isinstance(result, list):
        return result
    failed_tasks = [run.steps[failed_step] for failure in result for failed_step in failure.steps]
    return [build_stage_failure(run, stage, item_ids, failed_tasks)]


def _has_stage_started(run: RunState, stage: Stage, item_ids: tuple[str, ...]) -> bool:
    step = build_step_id(stage.name, item_ids)
    if stage.each:
        return step in run.items_by_step
    return step in run.steps or any(_has_stage_started(run, child, item_ids) for child in stage.stages)


def _visit_step(run: RunState, stage: Stage, item_ids: tuple[str, ...]) -> TraversalResult:
    """Visit `stage` for one item. Raises HaltError if the evaluation of its `passes` raised an error."""
    step = build_step_id(stage.name, item_ids)
    if step in run.skipped_steps:
        return StepStatus.PASSED
    if stage.stages:
        if has_work_branch(stage) and step not in run.work_branches:
            parent_branch = run.work_branches[run.list_work_branch_chain(stage.name, item_ids)[0]]
            return run_events.WorkBranchCreated(step, parent_branch.head)
        return traverse_stages(run, stage.stages, item_ids)

    task = run.steps.get(step)
    if stage.kind == "ask" and task is None:
        return start_ask_stage(run, stage, item_ids)
    if stage.is_deployment and (task is None or is_deploy_pending(task.result)):
        return _start_deployment(run, stage, item_ids)
    if task is None or (stage.kind == "judge" and isinstance(task.result, BlockedResult) and not task.is_retry):
        return start_step(run, stage, item_ids)
    if task.result is None:
        return StepStatus.WAITING if isinstance(task.request, run_events.UserInputRequested) else StepStatus.BUSY
    if step in run.waived_steps or has_passed(task):
        return StepStatus.PASSED
    if task.evaluation and task.evaluation.error:
        raise HaltError(task.evaluation.error)
    return [StageFailure((step,), stage, step, "")]


def _start_deployment(run: RunState, stage: Stage, item_ids: tuple[str, ...]) -> TraversalResult:
    """Like `start_step`, but return the approval request instead if the deployment requires one."""
    result = start_step(run, stage, item_ids)
    if isinstance(result, StepStatus):
        return result
    return build_deploy_approval_request(run, stage, result) or result


def _visit_items(
    run: RunState, stage: Stage, item_ids: tuple[str, ...], items: dict[str, Item]
) -> TraversalResult:
    """Visit the items of a stage that builds nothing. They cannot conflict, so only `jobs` limits concurrency."""
    results: list[TraversalResult] = []
    for item_id in items:
        if results.count(StepStatus.BUSY) >= run.settings.jobs:
            break
        result = _visit_step(run, stage, (*item_ids, item_id))
        if not isinstance(result, StepStatus | list):
            return result
        results.append(result)
    return _combine_results(results)


def _visit_items_with_reservations(
    run: RunState, stage: Stage, item_ids: tuple[str, ...], items: dict[str, Item]
) -> TraversalResult:
    """Visit the items that hold a reservation, and then grant one to the highest-priority item that can start."""
    step = build_step_id(stage.name, item_ids)
    reserved_item_ids = {
        holder.item_ids[-1] for holder in run.reservations.active if holder.item_ids and holder.parent == step
    }
    results: list[TraversalResult] = []
    for item_id in items:
        if item_id not in reserved_item_ids:
            continue
        result = _visit_step(run, stage, (*item_ids, item_id))
        if result is StepStatus.PASSED or isinstance(result, list):
            return run_events.ReservationReleased(step.append_item(item_id), result is StepStatus.PASSED)
        if not isinstance(result, StepStatus):
            return result
        results.append(result)
    if results.count(StepStatus.BUSY) >= run.settings.jobs:
        return StepStatus.BUSY

    item_steps = {item_id: step.append_item(item_id) for item_id in items}
    for item in sort_by_critical_path(tuple(items.values())):
        holder = item_steps[item.id]
        if holder in run.completed_steps or holder in run.reservations.active:
            continue
        dependency_steps = (item_steps[item_id] for item_id in item.dependencies if item_id in item_steps)
        if any(dependency not in run.completed_steps for dependency in dependency_steps):
            continue
        reservation = get_required_reservation(item)
        result = _visit_step(run, stage, (*item_ids, item.id))
        if isinstance(result, list):
            results.append(result)
        elif run.reservations.find_conflicting_holder(holder, reservation):
            results.append(StepStatus.BUSY)
        else:
            return run_events.ReservationGranted(holder, reservation.paths, reservation.resources)
    return _combine_results(results)
