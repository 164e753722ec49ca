"""Simulates one run from a seed, using the real scheduler, actor, history and agent loop on a simulated bus."""

import logging
import random
from dataclasses import dataclass
from functools import cache
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import anyio
from msgspec.structs import replace

from shipfold.actors.host_config import Host, HostSettings
from shipfold.actors.runtime.actor import Actor, consume_queue
from shipfold.actors.runtime.run_cache import RunCache, append_pending_events, open_run_log
from shipfold.events import run as ev
from shipfold.events import subjects
from shipfold.events.results import AnswerResult
from shipfold.events.settings import Gates, Settings
from shipfold.events.value_objects import ROLES, Criterion, Spec
from shipfold.ops.workflows import loader
from shipfold.projections.scheduler.decide import build_stop_event
from tests.simulation.invariants import BOUNDED_EXECUTION, RUN_ID, InvariantChecker
from tests.simulation.simulated_bus import SimulatedConnection, SimulatedServer
from tests.simulation.simulated_roles import SimulatedRoles, patch_agent_loop
from tests.simulation.virtual_clock import run_deterministically

POOL = "default"
REPOSITORY_HOST = "host-a"
ROLES_BY_HOST = {REPOSITORY_HOST: ROLES, "host-b": ROLES[:2], "host-c": ROLES[2:]}  # Two workers per role.
STALL_TIMEOUT_SECONDS = 900
MAX_EVENTS = 100_000
MAX_RESUMES = 3
FINAL_STATES = ("delivered", "unverified")
RESUMABLE_STATES = ("halted", "cancelled")

_load_workflow = cache(loader.load_workflow)


@dataclass
class SimulationResult:
    workflow_name: str
    state: str
    violations: list[str]
    fault_counts: dict[str, int]
    trace: list[str]


class Simulation:
    """Three hosts and a user that execute one run. `seed` selects the workflow, settings and faults."""

    def __init__(self, seed, check_versions=True):
        self._seed = seed
        self._rng = random.Random(seed)
        self.invariants = InvariantChecker()
        self.server = SimulatedServer(self._rng, self.invariants.observe_event, check_versions)
        self._roles = SimulatedRoles(seed, self.invariants)
        workflow_names = loader.list_builtin_workflows()
        self.workflow = _load_workflow(workflow_names[seed % len(workflow_names)])
        self._run_caches = {}  # Of the running workers, by host id.

    def execute_run(self):
        """Simulate the run until it ends or violates an invariant."""
        with patch_agent_loop():
            run_deterministically(self._run_processes, self._seed)

    async def _run_processes(self):
        async with anyio.create_task_group() as task_group:
            for host_id, roles in ROLES_BY_HOST.items():
                task_group.start_soon(self._supervise_worker, host_id, roles)
            task_group.start_soon(self._monitor_progress, task_group.cancel_scope)
            await self._simulate_user()
            await self._check_convergence()
            task_group.cancel_scope.cancel()

    async def _supervise_worker(self, host_id, roles):
        """Run a worker for `roles`, and restart it after a random delay whenever it exits."""
        for generation in count():
            connection = SimulatedConnection(self.server, f"{host_id}:{generation}")
            bus = SimpleNamespace(log=connection, queues=connection, blobs=None)
            models = self._roles.create_model_registry(connection)
            host = Host(host_id, Path("/nonexistent"), lambda _: HostSettings())
            with connection.cancel_scope:
                async with anyio.create_task_group() as task_group:
                    run_cache = self._run_caches[host_id] = RunCache(connection, task_group)
                    for role in roles:
                        actor = Actor(self._roles.execute_task, connection.name, bus, host, models, run_cache)
                        queue_name = subjects.get_queue_name(POOL, role)
                        task_group.start_soon(consume_queue, bus, queue_name, "", actor.handle_message)
            del self._run_caches[host_id]
            await anyio.sleep(self._rng.uniform(0.1, 5))

    async def _monitor_progress(self, cancel_scope):
        """Record a violation if the run stalls or exceeds MAX_EVENTS. Cancel `cancel_scope` on any violation."""
        last_sequence = 0
        last_progress_time = anyio.current_time()
        while not self.invariants.violations:
            await anyio.sleep(5)
            if self.server.sequence != last_sequence:
                last_sequence = self.server.sequence
                last_progress_time = anyio.current_time()
            is_stalled = anyio.current_time() - last_progress_time >= STALL_TIMEOUT_SECONDS
            message = (
                f"the run does not terminate (open tasks: {list(self.invariants.run.open_tasks)}; "
                f"unacknowledged: {self.server.list_unacknowledged_subjects()})"
            )
            self.invariants.check_invariant(
                not is_stalled and last_sequence < MAX_EVENTS, BOUNDED_EXECUTION, message
            )
        cancel_scope.cancel()

    def _build_start_event(self):
        rng = self._rng
        settings = Settings(
            models={"default": ("simulated",)},
            gates=Gates(test=("test",)),
            jobs=rng.choice((1, 2, 4)),
            budget=rng.choice((0.5, 2, 1000, 1000)),
            approve_plan=rng.random() < 0.2,
            autonomous=rng.random() < 0.3,
        )
        spec = Spec("Title", (), (Criterion("C1", "It works."),))
        detected_kinds = ("setup", "test") if settings.jobs == 2 else ()
        source = {"host": REPOSITORY_HOST, "detected_gate_kinds": detected_kinds}
        return ev.RunStarted(RUN_ID, "/repo", "base", spec, self.workflow, settings, POOL, **source)

    async def _simulate_user(self):
        """Start the run, answer its input requests, cancel it at random, and resume it up to MAX_RESUMES times."""
        run_log = open_run_log(SimulatedConnection(self.server, "user", can_crash=False), RUN_ID)
        remaining_resumes = MAX_RESUMES
        await run_log.append_event(self._build_start_event())
        await append_pending_events(run_log)
        while True:
            await anyio.sleep(self._rng.uniform(1, 6))
            await run_log.apply_new_events()
            run = run_log.state
            if run.state in FINAL_STATES or (run.state in RESUMABLE_STATES and not remaining_resumes):
                return
            if run.state in RESUMABLE_STATES or (
                remaining_resumes and self.server.should_inject_fault("resume", 2)
            ):
                remaining_resumes -= 1
                await run_log.append_with_retry(self._build_resume_event)
            elif run.input_requests and not run.halt:
                await run_log.append_with_retry(self._build_answer_event)
                await run_log.append_with_retry(
                    lambda run: ev.RunResumed(POOL) if run.state == "waiting" else None
                )
            elif run.state == "running" and self.server.should_inject_fault("cancel"):
                await run_log.append_with_retry(_build_cancel_event)
            else:
                continue  # Appending pending events here would mask an actor that failed to append them.
            await append_pending_events(run_log)

    def _build_resume_event(self, run):
        if run.state in FINAL_STATES:
            return None
        return ev.RunResumed(POOL, self._rng.randrange(2), replace(run.settings, budget=run.settings.budget * 3))

    def _build_answer_event(self, run):
        if not run.input_requests:
            return None
        request = self._rng.choice(run.input_requests)
        answers = tuple(self._rng.choice(question.options or ("free text",)) for question in request.questions)
        is_approved = bool(answers) or self._rng.random() < 0.85
        return ev.UserInputReceived(request.task_id, AnswerResult(is_approved, answers))

    async def _check_convergence(self):
        """Disable faults, wait for all acknowledgements, and compare each worker's state with the log."""
        self.server.fault_probability = 0
        while self.server.list_unacknowledged_subjects():
            await anyio.sleep(3)
        await anyio.sleep(30)
        for host_id, run_cache in list(self._run_caches.items()):
            async with run_cache.follow_run(RUN_ID) as run_log:
                await run_log.apply_new_events()
                self.invariants.check_worker_state(host_id, run_log.state)


def _build_cancel_event(run):
    return build_stop_event(run, ev.RunCancelled) if run.state == "running" else None


class _ErrorLogHandler(logging.Handler):
    """Records each logged error as a violation: an actor logs one only for a bug or a corrupted store."""

    def __init__(self, invariants):
        super().__init__(logging.ERROR)
        self._invariants = invariants

    def emit(self, record):
        self._invariants.check_invariant(False, BOUNDED_EXECUTION, record.getMessage())


def run_simulation(seed, check_versions=True):
    """Simulate the run of `seed`. If `check_versions` is false, the server accepts conflicting appends."""
    simulation = Simulation(seed, check_versions)
    invariants = simulation.invariants
    logger = logging.getLogger("shipfold")
    handler = _ErrorLogHandler(invariants)
    logger.addHandler(handler)
    try:
        simulation.execute_run()
    finally:
        logger.removeHandler(handler)
    fault_counts = {name: total for name, total in simulation.server.fault_counts.items() if total}
    return SimulationResult(
        simulation.workflow.name, invariants.run.state, invariants.violations, fault_counts, invariants.trace
    )
