"""Incrementally reads a run's events and the journals of its open tasks."""

from copy import copy
from dataclasses import dataclass, field, replace

from shipfold.actors.runtime.run_cache import Journal, open_journal
from shipfold.bus.history import History
from shipfold.bus.log import EventLog
from shipfold.events import subjects
from shipfold.events.run import RunEvent
from shipfold.events.value_objects import Spend
from shipfold.ops.queries import activity
from shipfold.projections.state.fold import apply_run_event
from shipfold.projections.state.run import RunState, TaskState
from shipfold.projections.state.transcript import Transcript


@dataclass
class _RunWithEvents:
    """A folded run and the events that it was folded from."""

    run: RunState = field(default_factory=RunState)
    events: list[RunEvent] = field(default_factory=list)

    def apply_event(self, event: RunEvent) -> None:
        apply_run_event(self.run, event)
        self.events.append(event)


class LiveRun:
    """A run's state, combined with what only the journals of its open tasks record. Each event is read once."""

    def __init__(self, log: EventLog, run_id: str) -> None:
        self._log = log
        self._history = History(
            log, subjects.get_run_address(run_id), _RunWithEvents(), _RunWithEvents.apply_event
        )
        self._folded_run = self._history.state.run
        self._journals: dict[str, Journal] = {}
        self.subject_filter = self._history.subject_filter
        self.events = self._history.state.events

    async def apply_new_events(self) -> list[RunEvent]:
        """Read the new events of the run and of its open tasks' journals. Return those of the run."""
        new_events = await self._history.apply_new_events()
        journals = {}
        for request in self._folded_run.task_requests:
            task_id = request.task_id
            journals[task_id] = self._journals.get(task_id) or open_journal(
                self._log, self._folded_run.id, task_id
            )
        self._journals = journals
        for journal in journals.values():
            await journal.apply_new_events()
        return new_events

    @property
    def run(self) -> RunState:
        """A shallow copy of the folded run, in which each open task has the spend from its journal.

        The run's events record an open task's spend only when its budget allocation changes. The copy is valid
        until the next call of `apply_new_events`.
        """
        run = copy(self._folded_run)
        run.open_tasks = {task_id: self._copy_with_spend(task) for task_id, task in run.open_tasks.items()}
        run.tasks = run.tasks | run.open_tasks
        run.steps = {step: run.open_tasks.get(task.id, task) for step, task in run.steps.items()}
        return run

    @property
    def reserved_spend(self) -> Spend:
        """The maximum cost of the model calls in flight. It is not included in `run.spend`."""
        total = Spend()
        for journal in self._journals.values():
            if journal.state.in_flight_call and self._is_claim_current(journal.state):
                total += journal.state.in_flight_call.max_cost
        return total

    def get_model_waits(self) -> dict[str, str]:
        """Return a description of each pending retry of a model call, by task id."""
        waits = {}
        for task_id, journal in self._journals.items():
            if description := activity.describe_pending_retry(journal.state):
                waits[task_id] = description
        return waits

    def describe_activity(self, task_id: str) -> str:
        """Return one line on what the agent of `task_id` is doing, or "" if that task is not open."""
        journal = self._journals.get(task_id)
        return activity.describe_transcript(journal.state) if journal else ""

    def _copy_with_spend(self, task: TaskState) -> TaskState:
        """Return a copy of `task` with the spend from its journal, or `task` itself if it has no journal."""
        if task.id not in self._journals:
            return task
        transcript = self._journals[task.id].state
        spend = transcript.billed_spend if self._is_claim_current(transcript) else transcript.spend
        return replace(task, spend=spend, models=transcript.models)

    def _is_claim_current(self, transcript: Transcript) -> bool:
        """Return False once a stop or a resume has abandoned any call in flight, which then counts as spent."""
        claim = transcript.claim
        return self._folded_run.state == "running" and claim is not None and claim.epoch == self._folded_run.epoch
