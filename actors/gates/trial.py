"""Runs candidate gates on a clean checkout, without changing the run's gates or its recorded gate runs."""

from copy import copy
from dataclasses import dataclass, field, fields
from typing import override

from shipfold.actors.gates.baseline import run_full_gates
from shipfold.actors.runtime.task_context import TaskContext
from shipfold.events.results import GateRun
from shipfold.events.run import GateRan, RunEvent
from shipfold.events.settings import Gates
from shipfold.projections.state.run import RunState


@dataclass
class _TrialContext(TaskContext):
    """A task's context in which the run has `gates` and no cached gate run."""

    gates: Gates = field(default_factory=Gates)

    @property
    @override
    def run(self) -> RunState:
        run = copy(self.run_log.state)
        run.gates = self.gates
        run.gate_runs = {}
        return run

    @override
    async def append_run_event(self, event: RunEvent) -> None:
        if not isinstance(event, GateRan):
            await super().append_run_event(event)


async def run_trial(context: TaskContext, gates: Gates) -> list[GateRun]:
    """Run `gates` on the head commit of the task, and return their runs."""
    values = {context_field.name: getattr(context, context_field.name) for context_field in fields(context)}
    return await run_full_gates(_TrialContext(**values, gates=gates), context.request.head)
