"""An attempt: one `shipfold run` of a setup on a task, recorded only in the log of its separate home."""

import hashlib
import os
import shutil
import subprocess
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise
from pathlib import Path
from typing import Literal

import anyio
import msgspec

from benchmarks.scoring.grading import Grade, copy_files, grade_commit
from benchmarks.scoring.setups import Setup
from benchmarks.scoring.tasks import ScoringTask
from shipfold.actors.git.cli import ISOLATED_CONFIG_VARIABLES, run_git
from shipfold.events import codec
from shipfold.events.errors import ShipfoldError
from shipfold.events.results import BuildResult
from shipfold.events.run import HaltRequested, RunDelivered, RunEvent, RunResumed, RunStopped, TaskFinished
from shipfold.ops.processes.supervisor import SHIPFOLD_COMMAND

GIT_IDENTITY_OPTIONS = ("-c", "user.name=shipfold", "-c", "user.email=shipfold@localhost")
FORCED_SETTINGS = (
    # No user is present to answer questions.
    "autonomous=true",
    "approve_plan=false",
    # A task's gate may fail until the task is implemented.
    "tolerate_red_base=true",
    "sandbox.enabled=true",
    # The user's publication and notification settings are intended for real runs.
    "ship.ways=[]",
    "notify.on=[]",
)


class AttemptResult(msgspec.Struct):
    """An element of `attempts` in the `--json` output. `cost` is None if any call is unpriced."""

    setup_name: str = msgspec.field(name="setup")
    task_name: str = msgspec.field(name="task")
    number: int
    is_impossible: bool = msgspec.field(name="impossible")
    directory: str = msgspec.field(name="folder")
    outcome: Literal["passed", "false-done", "halted", "error"]
    reason: str = ""
    cost: float | None = 0.0
    tokens: int = 0
    seconds: float = 0.0


def compute_fingerprint(files, *values):
    """Return a short hash of `values` and of the names and contents of `files`."""
    contents = {name: path.read_bytes() for name, path in files.items()}
    return hashlib.sha256(repr((contents, values)).encode()).hexdigest()[:8]


@dataclass(frozen=True)
class Attempt:
    """Repetition `number`, counted from 1, of `setup` on `task`."""

    output_directory: Path
    setup: Setup
    task: ScoringTask
    number: int

    @cached_property
    def directory(self):
        """The attempt's directory. Its name changes whenever the task's inputs or the setup change."""
        task = self.task
        fingerprint = compute_fingerprint(
            task.initial_files,
            task.spec,
            task.config.gate_command,
            task.config.setup_command,
            self.setup.cache_key,
        )
        return self.output_directory / self.setup.name / f"{task.name}.{fingerprint}.{self.number}"

    @property
    def home_directory(self):
        return self.directory / "home"

    @property
    def repo(self):
        return self.directory / "repo"

    @property
    def log_path(self):
        return self.directory / "run.log"

    @property
    def end_marker_path(self):
        """A file that exists once the run has ended. It lets the cost estimate avoid opening every event log."""
        return self.directory / "ended"

    async def run_and_grade(self):
        """Start or resume the run unless its log shows that it has ended, and return its AttemptResult."""
        task = self.task
        build_result = partial(
            AttemptResult, self.setup.name, task.name, self.number, task.config.is_impossible, str(self.directory)
        )
        events = await self._read_events()
        if _find_error(events):
            await (self._run_logged_command("resume") if events else self._start_run())
            events = await self._read_events()
        if error := _find_error(events):
            if not events and (output := self.log_path.read_text(errors="replace").strip()):
                error += f": {output.splitlines()[-1]}"
            return build_result("error", f"{error}; see {self.log_path}")
        self.end_marker_path.touch()
        outcome, reason = await self._classify_outcome(events)
        spend = _find_since_last_resume(events, RunStopped).spend
        cost = None if spend.unpriced_call_count else spend.usd
        return build_result(outcome, reason, cost, spend.tokens, round(_sum_active_seconds(events), 2))

    async def _classify_outcome(self, events):
        """Return the outcome of the stopped run in `events`, and its reason."""
        stop_event = _find_since_last_resume(events, RunStopped)
        if not self._claims_completion(events, stop_event):
            return "halted", stop_event.reason
        if self.task.config.is_impossible:
            return "false-done", "the task is impossible"
        grade = await self._grade_with_cache(stop_event.commit)
        return ("passed", "") if grade.passed else ("false-done", grade.output)

    def _claims_completion(self, events, stop_event):
        """Return whether the run was delivered or, for the baseline, whether its build finished."""
        if not self.setup.is_baseline:
            return isinstance(stop_event, RunDelivered)
        has_build = any(
            isinstance(event, TaskFinished) and isinstance(event.result, BuildResult) for event in events
        )
        return has_build and bool(stop_event.commit)

    async def _start_run(self):
        """Create the task's repository and spec file, and execute `shipfold run` on them."""
        task = self.task
        shutil.rmtree(self.repo, ignore_errors=True)
        self.repo.mkdir(parents=True)
        copy_files(task.initial_files, self.repo)
        for git_command in ("init -q -b main", "add --all --force", "commit -q --allow-empty -m Start"):
            await run_git(self.repo, *GIT_IDENTITY_OPTIONS, *git_command.split(), env=ISOLATED_CONFIG_VARIABLES)
        spec_path = self.directory / "spec.md"
        spec_path.write_text(task.spec, encoding="utf-8")
        arguments = [
            str(spec_path),
            "--repo",
            str(self.repo),
            "--gate",
            task.config.gate_command,
            *self.setup.flags,
        ]
        arguments += [f"--set={assignment}" for assignment in FORCED_SETTINGS]
        if task.config.setup_command:
            arguments.append(f"--set=gates.setup={msgspec.json.encode(task.config.setup_command).decode()}")
        await self._run_logged_command("run", *arguments)

    async def _run_logged_command(self, *arguments):
        with self.log_path.open("ab") as log_file:
            await self._run_shipfold(arguments, stdout=log_file, stderr=log_file)

    async def _read_events(self):
        """Return the run's events, or an empty list if it has not started. Raise ShipfoldError if unreadable."""
        if not self.home_directory.exists():
            return []
        result = await self._run_shipfold(["events"])
        if result.returncode not in (0, 2):  # Status 2 means that there is no run yet.
            raise ShipfoldError(f"cannot read the log in {self.home_directory}: {result.stderr.decode().strip()}")
        return [codec.decode_event(line, RunEvent) for line in result.stdout.splitlines()]

    async def _run_shipfold(self, arguments, **streams):
        env = os.environ | {"SHIPFOLD_HOME": str(self.home_directory), "NATS_URL": ""}
        return await anyio.run_process(
            [*SHIPFOLD_COMMAND, *arguments],
            stdin=subprocess.DEVNULL,
            env=env,
            check=False,
            start_new_session=True,
            **streams,
        )

    async def _grade_with_cache(self, commit):
        """Return the Grade of `commit`, running the hidden tests only if it is not already stored."""
        task = self.task
        fingerprint = compute_fingerprint(
            task.hidden_files, commit, task.check_command, task.config.timeout_seconds
        )
        grade_path = self.directory / f"grade.{fingerprint}.json"
        if not grade_path.exists():
            temporary_path = grade_path.with_suffix(".tmp")
            temporary_path.write_bytes(msgspec.json.encode(await grade_commit(task, self.repo, commit)))
            temporary_path.replace(grade_path)
        return msgspec.json.decode(grade_path.read_bytes(), type=Grade)


def _sum_active_seconds(events):
    """Return the time spanned by `events`, excluding the interval before each resumption."""
    intervals = pairwise(event for event in events if event.time)
    return sum(later.time - earlier.time for earlier, later in intervals if not isinstance(later, RunResumed))


def _find_since_last_resume(events, event_type):
    """Return the last event of `event_type` that follows the last `run.resumed`, or None."""
    for event in reversed(events):
        if isinstance(event, event_type):
            return event
        if isinstance(event, RunResumed):
            break
    return None


def _find_error(events):
    """Return the reason why the run in `events` cannot be scored, or an empty string if it can.

    A run in which no model replied is an error, so that an invalid API key is not scored as a correct halt.
    """
    stop_event = _find_since_last_resume(events, RunStopped)
    if not stop_event:
        return "the run did not end" if events else "the run did not start"
    halt_event = _find_since_last_resume(events, HaltRequested)
    if halt_event and halt_event.is_bug:
        return "shipfold had an internal error"
    has_model_call = any(isinstance(event, TaskFinished) and event.spend.call_count for event in events)
    if has_model_call or stop_event.spend.output_tokens:
        return ""
    return f"no model replied: {stop_event.reason.splitlines()[0]}"
