"""Routes the failures of a group with no running task: to a new round, a postmortem or a user input request."""

from dataclasses import replace

from shipfold.events.results import AnswerResult, DiagnosisResult
from shipfold.events.run import CappedLoop, IssuesAccepted, RoundsGranted, RoundStarted
from shipfold.events.workflow import Stage
from shipfold.projections.scheduler.cap_requests import (
    REDESIGN_OPTION,
    SHIP_OPTION,
    build_cap_request,
    find_redesign_stage,
)
from shipfold.projections.scheduler.failures import (
    StageFailure,
    describe_reached_cap,
    format_result,
    get_loop_id,
    get_round_cap,
)
from shipfold.projections.scheduler.task_requests import StepStatus, TraversalResult, start_step
from shipfold.projections.state.identifiers import build_step_id
from shipfold.projections.state.rounds import LoopState
from shipfold.projections.state.run import RunState
from shipfold.projections.state.workflow_index import iterate_stage_tree

GRANTED_ROUND_COUNT = 2  # Added to a capped loop when the user chooses more rounds.


def route_failures(
    run: RunState,
    stages: tuple[Stage, ...],
    item_ids: tuple[str, ...],
    failures: list[StageFailure],
    passed_stage_names: set[str],
) -> TraversalResult:
    """Handle the first failure whose target is one of `stages` or "ask", with all failures of the same target.

    If there is no such failure, return `failures`, so that the enclosing group routes them.
    """
    stages_by_name = {stage.name: stage for stage in stages}
    failures = [_redirect_to_cap_request(run, failure) for failure in failures]
    routable = [failure for failure in failures if failure.target in stages_by_name or failure.target == "ask"]
    if not routable:
        return failures
    failure = _combine_failures(routable)
    if failure.target == "ask":
        result = _route_to_user(run, failure)
    elif stages_by_name[failure.target].kind == "diagnose":
        result = _route_to_postmortem(run, stages_by_name[failure.target], item_ids, failure)
    else:
        return _build_round_start(run, stages, item_ids, failure, passed_stage_names)
    if isinstance(result, list):
        return route_failures(run, stages, item_ids, result, set())
    return result


def _redirect_to_cap_request(run: RunState, failure: StageFailure) -> StageFailure:
    """Change the target from "halt" to "ask" if the user responded to the options that the halt offered."""
    if failure.target == "halt" and failure.loop.cap_step in run.steps:
        return replace(failure, target="ask")
    return failure


def _combine_failures(failures: list[StageFailure]) -> StageFailure:
    """Combine the first of `failures` with those that have the same target. "ask" also requires the same loop."""
    first = failures[0]
    matching = [failure for failure in failures if failure.target == first.target]
    if first.target == "ask":
        matching = [failure for failure in matching if failure.loop == first.loop]
    return replace(
        first,
        steps=tuple(step for failure in matching for step in failure.steps),
        report="\n\n".join(failure.full_report for failure in matching),
        escalation_reason="",
    )


def _build_round_start(
    run: RunState,
    stages: tuple[Stage, ...],
    item_ids: tuple[str, ...],
    failure: StageFailure,
    passed_stage_names: set[str],
) -> RoundStarted:
    """Return the event that reruns the target of `failure`, its downstream stages and the failed stages."""
    failed_names = {failure.stage.name, *(step.stage_name for step in failure.steps)}
    downstream_stages = run.workflow_index.list_downstream_stages(failure.target, stages)
    rerun_names: list[str] = []
    for stage in stages:
        subtree_names = [descendant.name for descendant in iterate_stage_tree(stage)]
        is_invalidated = stage in downstream_stages and not (stage.once and stage.name in passed_stage_names)
        has_failed = not failed_names.isdisjoint(subtree_names)
        if stage.name == failure.target or stage.kind == "diagnose" or is_invalidated or has_failed:
            rerun_names += subtree_names
    # Only the counters of earlier loops are reset. This totally orders the loops, so every run terminates.
    earlier_names = run.workflow_index.list_earlier_stage_names(failure.stage.name)
    retry_count = run.loops.get(failure.loop, LoopState()).retry_count
    passed_gate_count, failure_count = failure.score
    return RoundStarted(
        loop=failure.loop,
        target_step=build_step_id(failure.target, item_ids),
        round=retry_count + (1 if failure.stage.kind == "diagnose" else 2),
        cap=failure.cap,
        feedback=failure.report,
        rerun_stages=tuple(rerun_names),
        reset_loop_stages=tuple(name for name in earlier_names if name in rerun_names),
        passed_gate_count=passed_gate_count,
        failure_count=failure_count,
        rerun_item_ids=_list_rerun_item_ids(run, failure, item_ids),
    )


def _list_rerun_item_ids(run: RunState, failure: StageFailure, item_ids: tuple[str, ...]) -> tuple[str, ...]:
    """Return the items to rerun after a user response: those that raised a question, or that were rejected.

    An empty tuple means all items.
    """
    if failure.stage.kind != "ask":
        return ()
    steps = failure.steps
    if failure.stage.ask_options.questions:
        steps = tuple(step for step, task in run.steps.items() if task.result and task.result.questions)
    depth = len(item_ids)
    rerun_item_ids = []
    for step in steps:
        shares_item_list = run.workflow_index.count_shared_item_levels(step.stage_name, failure.target) > depth
        if shares_item_list and step.has_item_prefix(item_ids):
            rerun_item_ids.append(step.item_ids[depth])
    return tuple(dict.fromkeys(rerun_item_ids))


def _route_to_postmortem(
    run: RunState, stage: Stage, item_ids: tuple[str, ...], failure: StageFailure
) -> TraversalResult:
    """Start the `diagnose` stage `stage`. When it has a result, return `failure` with the route that it chose."""
    loop_id = get_loop_id(run, stage, item_ids, stage.routes)
    cap = get_round_cap(run, stage, loop_id)
    task = run.steps.get(build_step_id(stage.name, item_ids))
    failure = replace(failure, stage=stage, loop=loop_id, cap=cap)
    if task is None:
        if run.loops.get(loop_id, LoopState()).retry_count < cap:
            return start_step(run, stage, item_ids, failure.report)
        return [replace(failure, target=stage.at_cap, escalation_reason=describe_reached_cap(loop_id, cap))]
    if task.result is None:
        return StepStatus.BUSY
    report = f"{failure.report}\n\n{task.step}: {format_result(task.result)}"
    target = task.result.route if isinstance(task.result, DiagnosisResult) else "halt"
    return [replace(failure, report=report, target=target)]


def _route_to_user(run: RunState, failure: StageFailure) -> TraversalResult:
    """Ask the user how to continue a capped loop. When there is an answer, apply the selected option."""
    task = run.steps.get(failure.loop.cap_step)
    if task is None:
        return build_cap_request(run, CappedLoop(failure.loop, failure.report))
    if not isinstance(task.result, AnswerResult):
        return StepStatus.WAITING
    option = task.result.answers[0]
    if option == SHIP_OPTION:
        return IssuesAccepted(failure.loop, failure.steps, failure.report)
    if option == REDESIGN_OPTION:
        report = f"{failure.report}\n\nThe user asks for a redesign. {task.result.summary}".strip()
        return [replace(failure, target=find_redesign_stage(run, failure.stage.name), report=report)]
    return RoundsGranted(failure.loop, GRANTED_ROUND_COUNT)
