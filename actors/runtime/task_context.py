"""The input of a role's task handler, and the only methods through which a handler appends to the log."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import cast

from shipfold.actors.git.commit_store import CommitStore
from shipfold.actors.host_config import Host, HostSettings
from shipfold.actors.llm.registry import ModelRegistry
from shipfold.actors.runtime.run_cache import Journal, RunLog
from shipfold.actors.secrets.free_text import redact_fields
from shipfold.actors.secrets.inventory import build_run_redactor
from shipfold.actors.secrets.redactor import Redactor
from shipfold.bus.connection import Bus
from shipfold.events.errors import ClaimLostError
from shipfold.events.journal import JournalEvent, ModelReplied
from shipfold.events.run import ReservationGranted, RunEvent, TaskRequested
from shipfold.events.settings import Gates
from shipfold.events.value_objects import Item, Spend
from shipfold.events.workflow import Stage
from shipfold.projections.scheduler import budget
from shipfold.projections.state.identifiers import StepId
from shipfold.projections.state.reservations import Reservation, can_patterns_overlap
from shipfold.projections.state.run import RunState, TaskState
from shipfold.projections.state.transcript import Transcript


@dataclass(frozen=True)
class _RunWithGates:
    """A live view of `state` with other gates. Concurrent tasks share `state`, so it is not modified."""

    state: RunState
    gates: Gates

    def __getattr__(self, name: str) -> object:
        return getattr(self.state, name)


@dataclass
class TaskContext:
    """One task, as executed by one worker."""

    bus: Bus
    host: Host
    models: ModelRegistry
    run_log: RunLog
    journal: Journal
    request: TaskRequested
    claim_id: str = ""  # The id of this worker's `task.claimed` event.
    ports: tuple[int, ...] = ()  # Reserved on this host. The last is for the app that a judge opens in a browser.
    redactor: Redactor = field(default_factory=Redactor)  # Empty until `load_secrets` is called.
    extended_gates: Gates | None = None  # Replaces the run's gates, if the work has changed another package.
    _has_loaded_secrets: bool = False

    @property
    def run(self) -> RunState:
        if self.extended_gates:
            return cast(RunState, _RunWithGates(self.run_log.state, self.extended_gates))
        return self.run_log.state

    @property
    def transcript(self) -> Transcript:
        return self.journal.state

    @property
    def task(self) -> TaskState:
        return self.run.tasks[self.request.task_id]

    @property
    def stage(self) -> Stage:
        return self.task.stage

    @property
    def item(self) -> Item | None:
        """The innermost item that has paths or criteria. Other items only name a review focus or a model."""
        return next((item for item in reversed(self.task.items) if item.paths or item.criteria), None)

    @property
    def port_variables(self) -> dict[str, str]:
        """The environment variables that give commands the task's ports."""
        command_ports = [str(port) for port in self.ports[:-1]]
        if not command_ports:
            return {}
        return {"PORT": command_ports[0], "SHIPFOLD_PORTS": " ".join(command_ports)}

    @property
    def run_directory(self) -> Path:
        return self.host.get_run_directory(self.run.id)

    @cached_property
    def host_settings(self) -> HostSettings:
        return self.host.load_settings(self.run.id)

    @cached_property
    def store(self) -> CommitStore:
        return CommitStore(self.run_directory, self.bus.blobs)

    async def load_secrets(self) -> None:
        """Build `redactor` for this task. Later calls do nothing."""
        if self._has_loaded_secrets:
            return
        commits = (self.request.base, self.request.head, self.transcript.snapshot)
        self.redactor = await build_run_redactor(self.host_settings, self.run, self.store, commits, self.bus.url)
        self._has_loaded_secrets = True
        for entry in self.transcript.entries:
            self._exempt_model_output(entry)

    def _exempt_model_output(self, entry: object) -> None:
        """Exempt guessable values in a model's tool calls from redaction.

        A model never receives a secret, so a common word in its output is not one, even if a password equals it.
        """
        if isinstance(entry, ModelReplied):
            for tool_call in entry.tool_calls:
                self.redactor.exempt_project_text(tool_call.arguments, only_guessable=True)

    def check_claim(self) -> None:
        """Raise ClaimLostError if the journal events read so far include a newer claim."""
        if self.transcript.claim and self.transcript.claim.id != self.claim_id:
            raise ClaimLostError(self.request.task_id)

    async def confirm_claim(self) -> None:
        """Read new journal events, and raise ClaimLostError if another worker has claimed the task."""
        await self.journal.apply_new_events()
        self.check_claim()

    async def append_journal_event(self, event: JournalEvent) -> None:
        """Redact `event` and append it to the journal. Raises ClaimLostError if there is a newer claim.

        This is the only lock on a task: the append's version check reveals every newer claim.
        """
        self._exempt_model_output(event)
        redacted_event = redact_fields(self.redactor, event)

        def decide_event(_: Transcript) -> JournalEvent:
            self.check_claim()
            return redacted_event

        await self.journal.append_with_retry(decide_event, self.request.id)

    async def update_run(self, decide_event: Callable[[RunState], RunEvent | None]) -> RunEvent | None:
        """Append the event that `decide_event` returns, if any, to the run, and return it.

        The claim is confirmed first, so that a worker that was suspended and replaced cannot append stale data.
        """
        return await self.run_log.append_with_retry(decide_event, self.request.id, self.confirm_claim)

    async def append_run_event(self, event: RunEvent) -> None:
        """Append `event` to the run, if the task is still active."""
        await self.update_run(lambda run: event if run.is_task_active(self.request) else None)

    async def store_text(self, text: str) -> str:
        """Redact `text`, store it as a blob, and return the blob's name."""
        return await self.bus.blobs.store_blob(self.redactor.redact_text(text).encode(errors="replace"))

    async def reserve_budget(self, max_cost: Spend) -> None:
        """Wait until the task's allocation covers `max_cost`. Raises HaltError if the run's budget cannot."""

        def decide_allocation(run: RunState) -> RunEvent | None:
            if not run.is_task_active(self.request):
                raise ClaimLostError(self.request.task_id)
            return budget.allocate_budget(run, self.task, self.transcript.spend, max_cost)

        while not budget.is_within_allocation(self.task, self.transcript.spend + max_cost):
            if not await self.update_run(decide_allocation):
                await self.run_log.wait_for_change()

    async def reserve_paths(self, paths: Iterable[str]) -> dict[str, str]:
        """Add `paths` to the reservations of this task's step and its enclosing groups.

        Return the paths that are reserved by another step, each with that step's id. The rest are granted.
        """
        requested_paths = list(paths)
        groups = self.run.workflow_index.list_enclosing_groups(self.stage.name, self.task.item_ids)
        step_ids = [self.task.step, *(step_id for _, step_id in groups)]
        conflicts: dict[str, str] = {}

        def decide_grant(run: RunState) -> RunEvent | None:
            conflicts.clear()
            unreserved_paths_by_step = _find_unreserved_paths(run, step_ids, requested_paths)
            for step_id, unreserved_paths in unreserved_paths_by_step.items():
                for path in unreserved_paths:
                    if holder := run.reservations.find_conflicting_holder(step_id, Reservation((path,))):
                        conflicts[path] = holder
            for step_id, unreserved_paths in unreserved_paths_by_step.items():
                available_paths = tuple(path for path in unreserved_paths if path not in conflicts)
                if available_paths and run.is_task_active(self.request):
                    return ReservationGranted(step_id, available_paths)
            return None

        while await self.update_run(decide_grant):
            pass
        return conflicts


def _find_unreserved_paths(run: RunState, step_ids: list[StepId], paths: list[str]) -> dict[StepId, list[str]]:
    """Return, for each of `step_ids` that has a reservation, the `paths` that the reservation does not cover."""
    paths_by_step = {}
    for step_id in step_ids:
        if reservation := run.reservations.active.get(step_id):
            paths_by_step[step_id] = [
                path
                for path in paths
                if not any(can_patterns_overlap(path, pattern) for pattern in reservation.paths)
            ]
    return paths_by_step
