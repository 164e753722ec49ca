"""Explains why each unfinished item of a run has no running task."""

from shipfold.events.value_objects import Item
from shipfold.projections.state.identifiers import StepId
from shipfold.projections.state.reservations import get_required_reservation
from shipfold.projections.state.run import RunState
from shipfold.projections.state.workflow_index import contains_build_stage

JOB_LIMIT_REASON = "a free job"


def get_wait_reasons(run: RunState) -> dict[str, str]:
    """Map the step of each unfinished build item that has no open task to a phrase that completes "waits for"."""
    if not run.is_active:
        return {}
    reasons: dict[str, str] = {}
    for step, items in run.items_by_step.items():
        if not contains_build_stage(run.workflow_index.stages[step.stage_name]):
            continue
        busy_item_ids = {task.item_ids[: len(step.item_ids) + 1] for task in run.open_tasks.values()}
        for item in items.values():
            item_step = step.append_item(item.id)
            if item_step not in run.completed_steps and item_step.item_ids not in busy_item_ids:
                reasons[item_step] = _describe_wait(run, step, item)
    return reasons


def describe_reservation_wait(holder: str) -> str:
    return f"the reservation of {holder}"


def _describe_wait(run: RunState, list_step: StepId, item: Item) -> str:
    """Return what `item`, one of the items of `list_step`, is waiting for."""
    item_step = list_step.append_item(item.id)
    if item_step in run.reservations.active:
        merge_task_ids = [request.task_id for request in run.task_requests if request.merge_target]
        return f"the merge queue, behind {merge_task_ids[0]}" if merge_task_ids else JOB_LIMIT_REASON
    unmerged_ids = [
        item_id
        for item_id in item.dependencies
        if item_id in run.items_by_step[list_step] and list_step.append_item(item_id) not in run.completed_steps
    ]
    if unmerged_ids:
        return f"{', '.join(unmerged_ids)} to merge"
    if holder := run.reservations.find_conflicting_holder(item_step, get_required_reservation(item)):
        return describe_reservation_wait(holder)
    if item_step in run.work_branches:
        return "the other items to finish, because it has failed"
    return JOB_LIMIT_REASON
