"""The part of the fold that deletes step state, so that steps run again after a new round or a resume."""

from typing import Any

from shipfold.events.results import BlockedResult
from shipfold.events.run import RoundStarted
from shipfold.projections.state.identifiers import StepId, build_step_id
from shipfold.projections.state.outcomes import has_passed, needs_evaluation
from shipfold.projections.state.rounds import LoopState
from shipfold.projections.state.run import RunState, TaskState
from shipfold.projections.state.workflow_index import WorkflowIndex


class _RerunScope:
    """Selects the steps that a `round.started` event runs again."""

    def __init__(self, index: WorkflowIndex, event: RoundStarted) -> None:
        self.target = StepId(event.target_step)
        self._index = index
        self._event = event
        item_ids = self.target.item_ids
        self._steps = tuple(build_step_id(name, item_ids) for name in event.rerun_stages)
        self._has_nested_items = any(
            len(index.list_iterating_stages(name)) > len(item_ids) for name in event.rerun_stages
        )

    def list_candidate_steps(self, table: dict[StepId, Any]) -> list[StepId]:
        """Return the keys of `table` that the round can affect.

        A round within one item uses lookups instead of a scan, so its cost is independent of the item count.
        """
        if self._has_nested_items:
            return [step for step in table if step.startswith(self._steps)]
        cap_steps = [step.cap_step for step in self._steps]
        return [step for step in (*self._steps, *cap_steps) if step in table]

    def list_candidate_branches(self, run: RunState) -> list[str]:
        """Return the names of the work branches that the round can affect. Some may not exist."""
        if self._has_nested_items:
            return list(run.work_branches)
        groups = self._index.list_enclosing_groups(self.target.stage_name, self.target.item_ids)
        return [*(step for _, step in groups), *self._steps]

    def includes_step(self, step: StepId) -> bool:
        """Return whether the round runs `step` again."""
        if not step.is_within(self._event.rerun_stages, self.target.item_ids):
            return False
        depth = len(self.target.item_ids)
        if not self._event.rerun_item_ids or len(step.item_ids) <= depth:
            return True
        shares_item_list = self._index.count_shared_item_levels(step.stage_name, self.target.stage_name) > depth
        return not shares_item_list or step.item_ids[depth] in self._event.rerun_item_ids


def apply_round_start(run: RunState, event: RoundStarted) -> None:
    """Delete the state of the steps that `event` reruns, store its feedback, and count the round."""
    scope = _RerunScope(run.workflow_index, event)
    tables: tuple[dict[StepId, Any], ...] = (
        run.steps,
        run.skipped_steps,
        run.items_by_step,
        run.completed_steps,
        run.waived_steps,
        run.feedback,
        run.announced_steps,
    )
    for table in tables:
        for step in scope.list_candidate_steps(table):
            if scope.includes_step(step):
                del table[step]
    for name in scope.list_candidate_branches(run):
        branch = run.work_branches.get(name)
        if branch and branch.merged_by and scope.includes_step(branch.merged_by):
            del run.work_branches[name]
    for step in scope.list_candidate_steps(run.loops):
        if step.is_within(event.reset_loop_stages, scope.target.item_ids):
            del run.loops[step]

    loop_id = StepId(event.loop)
    run.steps.pop(loop_id.cap_step, None)
    run.feedback[scope.target] = event.feedback
    loop = run.loops.setdefault(loop_id, LoopState())
    loop.retry_count += 1
    loop.cap = event.cap
    loop.scores.append((event.passed_gate_count, event.failure_count))


def retry_failed_steps(run: RunState) -> None:
    """Delete each failed step that no `on_fail` handles, because the user may have fixed the cause."""
    # A failure is already routed if a postmortem or a cap request is open for its item.
    routed_item_ids = [task.item_ids for task in run.open_tasks.values() if task.stage.kind == "diagnose"]
    routed_item_ids += [task.step.parent.item_ids for task in run.open_tasks.values() if task.is_cap_request]
    for step, task in list(run.steps.items()):
        is_routed = bool(task.stage.on_fail) and any(map(step.has_item_prefix, routed_item_ids))
        if task.result is None or is_routed:
            continue
        if needs_evaluation(task):
            task.retry_if_failed = not task.stage.on_fail
        elif not has_passed(task) and _is_retryable(task):
            del run.steps[step]


def _is_retryable(failed_task: TaskState) -> bool:
    if failed_task.evaluation and failed_task.evaluation.error:
        return True
    if isinstance(failed_task.result, BlockedResult):
        # A deployment with an unknown outcome is retained, so that it is never repeated without approval.
        return not failed_task.stage.is_deployment
    return not failed_task.stage.on_fail


def reset_failed_evaluations(run: RunState) -> None:
    """Discard each false value of `passes`, so that it is evaluated again with the changed options."""
    for step, task in run.steps.items():
        if task.evaluation and not task.evaluation.passed:
            task.evaluation = None
            run.unevaluated_tasks[step] = task
