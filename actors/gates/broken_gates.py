"""Finds a gate that fails on the base commit before any test, for a reason that the spec does not ask to fix."""

from collections.abc import Sequence
from typing import NamedTuple

from shipfold.actors.analysis import file_types, startup_errors
from shipfold.actors.gates.gate_results import read_gate_output
from shipfold.actors.runtime.task_context import TaskContext
from shipfold.events.results import GateRun
from shipfold.projections.state.run import RunState

ALLOW_BROKEN_BASE_ADVICE = "If the spec asks to fix this error: --set allow_broken_base=true"
_MAX_QUOTED_LINE_CHARACTERS = 300


class BrokenGate(NamedTuple):
    """A gate run that executed no test, and the first sentence of the message about it."""

    gate_run: GateRun
    heading: str


async def find_broken_gate(context: TaskContext, failed_runs: Sequence[GateRun]) -> BrokenGate | None:
    """Return the first of `failed_runs` that no implementation of the spec is likely to fix, or None."""
    run = context.run
    if run.settings.allow_broken_base or run.has_build_started:
        return None
    paths = await context.store.list_files(run.start_event.base)
    spec_text = get_spec_text(run)
    for gate_run in failed_runs:
        output = await read_gate_output(context.bus.blobs, gate_run)
        if line := startup_errors.find_toolchain_error(gate_run, output):
            heading = (
                f"The installed toolchain does not support the project: {line[:_MAX_QUOTED_LINE_CHARACTERS]}\n"
            )
            return BrokenGate(gate_run, heading)
        if gate_run.kind == "format" or not file_types.has_tests(paths):
            continue
        is_requested = (
            startup_errors.is_explained_by_spec(output, spec_text)
            or (gate_run.kind == "build" and gate_run.command in spec_text)
            or any(file.path.rpartition("/")[2] in output for file in run.start_event.acceptance)
        )
        if not is_requested and startup_errors.has_failed_before_tests(gate_run, output, paths):
            return BrokenGate(gate_run, "A gate fails on the base commit before it executes any test.")
    return None


def get_spec_text(run: RunState) -> str:
    """Return the text of all of the spec's files."""
    return "\n".join(file.text for file in run.start_event.spec.files)
