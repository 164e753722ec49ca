"""Converts exceptions to `HaltRequested` events."""

import traceback

from shipfold.events.errors import HaltError, ShipfoldError
from shipfold.events.run import HaltRequested
from shipfold.projections.state.run import RunState


def build_halt_event(error: Exception) -> HaltRequested:
    """Return the event for `error`. Any exception other than a ShipfoldError is reported as a bug."""
    if isinstance(error, HaltError):
        return HaltRequested(str(error), error.resume_flags)
    if isinstance(error, ShipfoldError):
        return HaltRequested(str(error))
    stack_trace = "".join(traceback.format_exception(error)).encode(errors="replace").decode()
    return HaltRequested(f"shipfold has a bug; please report it:\n{stack_trace}", is_bug=True)


def decide_halt(halt: HaltRequested, run: RunState) -> HaltRequested | None:
    """Return `halt`, or None if `run` is already stopped or halting."""
    return halt if run.state == "running" and run.halt is None else None
