"""Executes the actions that the dashboard's forms submit."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from shipfold.actors.runtime.run_cache import RunLog
from shipfold.bus.connection import Bus
from shipfold.events.settings import PositiveFloat, PositiveInt
from shipfold.ops.processes import background
from shipfold.ops.queries.run_status import find_unserved_roles
from shipfold.ops.runs import user_input


class Action(Struct, forbid_unknown_fields=True):
    """The JSON body of a form submission."""

    operation: Literal["answer", "approve", "reject", "steer", "cancel", "resume"]
    task_id: str = ""
    message: str = ""
    answers: tuple[int | str, ...] = ()  # For each question, the index of a choice or free text.
    rounds: Annotated[int, Meta(ge=0)] = 0
    budget: PositiveFloat | None = None
    tokens: PositiveInt | None = None
    hours: PositiveFloat | None = None


async def execute_action(bus: Bus, run_log: RunLog, action: Action) -> str:
    """Apply `action` to the run, and return a confirmation message for the user."""
    match action.operation:
        case "steer":
            await user_input.steer_run(run_log, action.message)
            return "The agents receive the message at their next turn."
        case "cancel":
            await user_input.cancel_run(run_log)
            return "Cancelled. The work is retained."
        case "answer":
            await user_input.submit_selections(run_log, action.answers, action.message, action.task_id)
        case "approve" | "reject":
            is_approved = action.operation == "approve"
            await user_input.submit_approval(run_log, is_approved, action.message, action.task_id)
    flags = _build_resume_flags(action)
    run = run_log.state
    if flags or run.state != "running" or await find_unserved_roles(bus, run.pool):
        # A separate process executes the run, so that the run outlives the dashboard.
        await background.spawn_resume_process(bus, run_log, *flags)
    return "The run continues."


def _build_resume_flags(action: Action) -> list[str]:
    """Return the `shipfold resume` flags that apply the limits in `action`."""
    limits = {"budget": action.budget, "tokens": action.tokens, "hours": action.hours}
    flags = [f"--set={name}={value}" for name, value in limits.items() if value]
    if action.rounds:
        flags.append(f"--rounds={action.rounds}")
    return flags
