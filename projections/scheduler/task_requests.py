"""The status of a step, and the request that starts its next task."""

from enum import Enum, auto

from shipfold.events.errors import HaltError
from shipfold.events.run import RunEvent, TaskRequested
from shipfold.events.workflow import Stage
from shipfold.projections.scheduler.failures import StageFailure
from shipfold.projections.state.identifiers import build_step_id
from shipfold.projections.state.run import RunState


class StepStatus(Enum):
    """Why a step that has not failed needs no event."""

    PASSED = auto()
    BUSY = auto()  # A task is running, or the step is waiting for another task.
    WAITING = auto()  # The step is waiting for user input.


# The next event to append, the reason that there is none, or the failures that remain to be routed.
type TraversalResult = RunEvent | StepStatus | list[StageFailure]


def start_step(
    run: RunState, stage: Stage, item_ids: tuple[str, ...], feedback: str = ""
) -> TaskRequested | StepStatus:
    """Return the request for the step's next task, or BUSY if `jobs` or a work branch lock prevents it."""
    request = build_task_request(run, stage, item_ids, feedback)
    running_build_count = 0
    locked_branches: set[str] = set()
    for running_request in run.task_requests:
        running_stage = run.open_tasks[running_request.task_id].stage
        locked_branches |= _get_written_branches(running_stage, running_request)
        if running_stage.kind == "build":
            running_build_count += 1
    if stage.kind == "build" and running_build_count >= run.settings.jobs:
        return StepStatus.BUSY
    # A work branch has at most one writer. For merges, this implements the merge queue.
    if _get_written_branches(stage, request) & locked_branches:
        return StepStatus.BUSY
    return request


def build_task_request(
    run: RunState, stage: Stage, item_ids: tuple[str, ...], feedback: str = ""
) -> TaskRequested:
    """Return the request for the step's next task. Raises HaltError for a merge stage with no branch to merge."""
    step = build_step_id(stage.name, item_ids)
    branch_name, *ancestor_names = run.list_work_branch_chain(stage.name, item_ids)
    if stage.is_merge and not ancestor_names:
        raise HaltError(
            f"workflow stage {step} has nothing to merge, because an earlier stage has merged its group: "
            'keep one stage with `to = "trunk"` in each group'
        )
    branch = run.work_branches[branch_name]
    return TaskRequested(
        task_id=run.get_next_task_id(step),
        role=stage.assigned_role,
        pool=run.pool,
        epoch=run.epoch,
        work_branch=branch_name,
        base=branch.base,
        head=branch.head,
        merge_target=ancestor_names[0] if stage.is_merge else "",
        feedback=feedback or _collect_feedback(run, stage, item_ids),
    )


def _get_written_branches(stage: Stage, request: TaskRequested) -> set[str]:
    """Return the work branches whose head the task `request` can change."""
    if (
        stage.kind in ("build", "check", "deliver")
        or stage.write_options.output_path
        or stage.write_options.required_files
    ):
        return {request.work_branch, request.merge_target} - {""}
    return set()


def _collect_feedback(run: RunState, stage: Stage, item_ids: tuple[str, ...]) -> str:
    """Return the failure reports that were routed to the enclosing groups and to `stage`, outermost first."""
    index = run.workflow_index
    reports = []
    for target in (*index.parents[stage.name], stage):
        step = build_step_id(target.name, item_ids[: index.get_item_depth(target.name)])
        if step in run.feedback:
            reports.append(run.feedback[step])
    return "\n\n".join(reports)
