"""The input requests that the user can answer now, including the options for a loop at its round cap."""

from shipfold.events.run import CappedLoop, UserInputRequested
from shipfold.events.value_objects import Question
from shipfold.projections.state.identifiers import StepId
from shipfold.projections.state.run import RunState

SHIP_OPTION = "ship"
MORE_ROUNDS_OPTION = "more"
REDESIGN_OPTION = "redesign"


def list_pending_input_requests(run: RunState) -> list[UserInputRequested]:
    """Return the requests that the user can answer now.

    For a halted run, this includes a request for each capped loop, which is not yet in the log.
    """
    if run.state != "halted" or run.halt is None:
        return [] if run.halt or run.state == "cancelled" else run.input_requests
    cap_requests = [
        build_cap_request(run, capped_loop)
        for capped_loop in run.halt.capped_loops
        if StepId(capped_loop.loop).cap_step not in run.steps
    ]
    return [*run.input_requests, *cap_requests]


def build_cap_request(run: RunState, capped_loop: CappedLoop) -> UserInputRequested:
    """Return the request that asks the user how to continue `capped_loop`."""
    loop_id = StepId(capped_loop.loop)
    options: tuple[str, ...]
    if find_redesign_stage(run, loop_id.stage_name):
        text = "Run more rounds, ship with these known issues, or redesign?"
        options = (MORE_ROUNDS_OPTION, SHIP_OPTION, REDESIGN_OPTION)
    else:
        text = "Run more rounds, or ship with these known issues?"
        options = (MORE_ROUNDS_OPTION, SHIP_OPTION)
    question = Question(text, options, MORE_ROUNDS_OPTION)
    return UserInputRequested(run.get_next_task_id(loop_id.cap_step), capped_loop.report, (question,))


def find_redesign_stage(run: RunState, stage_name: str) -> str:
    """Return the stage at which a redesign starts, or "" if there is none.

    That is the first of the stage's `routes`, or else the closest earlier `plan` stage in an enclosing group.
    """
    index = run.workflow_index
    if routes := index.stages[stage_name].routes:
        return routes[0]
    ancestors = index.parents[stage_name]
    for earlier_name in reversed(index.list_earlier_stage_names(stage_name)):
        earlier_ancestors = index.parents[earlier_name]
        if index.stages[earlier_name].kind == "plan" and earlier_ancestors == ancestors[: len(earlier_ancestors)]:
            return earlier_name
    return ""
