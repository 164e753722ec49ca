"""Runs gate commands on a clean checkout of a commit, and records each run under its tree, command and setup."""

from collections import Counter
from collections.abc import AsyncIterator, Iterable
from contextlib import AsyncExitStack, asynccontextmanager

import msgspec
from msgspec.structs import replace

from shipfold.actors.analysis import file_types
from shipfold.actors.analysis.result_formats import Outcomes, list_tests_with_outcome, merge_outcome
from shipfold.actors.gates.gate_results import MAX_NAMED_FAILURES, TEST_GATE_KINDS, read_gate_output
from shipfold.actors.gates.test_reports import ReportDirectory
from shipfold.actors.git.cli import decode_paths
from shipfold.actors.runtime.task_context import TaskContext
from shipfold.actors.secrets.redactor import Redactor
from shipfold.actors.workspace.setup import run_setup
from shipfold.actors.workspace.workspace import Workspace, open_workspace
from shipfold.events.errors import InvalidInputError
from shipfold.events.results import HIDDEN_TESTS_GATE_KIND, GateRun
from shipfold.events.run import GateRan
from shipfold.events.settings import Settings
from shipfold.events.value_objects import compute_digest

PROBE_TIMEOUT_FACTOR = 5  # A probe's timeout, as a multiple of the duration on the unmodified code.
MIN_PROBE_TIMEOUT_SECONDS = 60


class GateRunner:
    """Runs gate commands on `commit`. The checkout is created, set up and built when a command first needs it."""

    def __init__(self, context: TaskContext, commit: str, tree: str, exit_stack: AsyncExitStack) -> None:
        self.context = context
        self.commit = commit
        self.tree = tree
        self.extra_variables: dict[str, str] = {}  # Added to the environment of test commands.
        self.test_timeout_seconds = context.run.settings.gate_seconds
        self.records_runs = True
        self.acceptance_overrides: dict[str, bytes] = {}  # By path, written instead of the user's file.
        self.skip_reasons: dict[str, str] = {}  # By test id, from the latest test command.
        self._exit_stack = exit_stack
        self._workspace: Workspace | GateRun | None = None
        self._completed_builds: set[str] = set()

    def find_cached_run(self, kind: str, command: str) -> GateRun | None:
        """Return the recorded run of `command` on this tree, or None.

        A failure from before the last resume is ignored, because the user may have fixed its cause.
        """
        run = self.context.run
        cached_run = run.gate_runs.get(self._compute_cache_key(kind, command))
        return cached_run if cached_run and (cached_run.passed or cached_run.epoch == run.epoch) else None

    async def prepare_workspace(self) -> Workspace | GateRun:
        """Return the workspace after setup, or the run of the setup command that failed."""
        if self._workspace is None:
            workspace = await self._exit_stack.enter_async_context(
                open_workspace(self.context, self.commit, "gate")
            )

            async def run_setup_command(command: str) -> GateRun | None:
                gate_run = await self._run_and_record(workspace, "setup", command)
                return None if gate_run.passed else gate_run

            self._workspace = await run_setup(self.context.run, workspace, run_setup_command) or workspace
        return self._workspace

    async def discard_workspace(self) -> None:
        """Release the workspace, so that the next command runs without the files of earlier commands."""
        await self._exit_stack.aclose()
        self._workspace = None
        self._completed_builds = set()

    async def run_gate(self, kind: str, command: str) -> GateRun:
        """Run `command` after its setup and build commands. If any of those fails, return that run instead."""
        workspace = await self.prepare_workspace()
        if isinstance(workspace, GateRun):
            return workspace
        for build_command in self._list_required_builds(kind, command):
            if build_command not in self._completed_builds:
                build_run = await self._run_and_record(workspace, "build", build_command)
                if not build_run.passed:
                    return build_run
        return await self._run_and_record(workspace, kind, command)

    def _list_required_builds(self, kind: str, command: str) -> tuple[str, ...]:
        build_commands = self.context.run.gates.build
        if kind == "build":
            return build_commands[: build_commands.index(command)]
        return build_commands if kind in TEST_GATE_KINDS else ()

    def _compute_cache_key(self, kind: str, command: str) -> str:
        changed_paths = self.extra_variables.get("SHIPFOLD_CHANGED", "") if kind == "scoped" else ""
        inputs = [self.tree, kind, command, changed_paths, *self.context.run.gates.setup]
        if services := self.context.run.settings.services:
            inputs.append(msgspec.json.encode(services).decode())
        return compute_digest(*inputs)

    async def _run_and_record(self, workspace: Workspace, kind: str, command: str) -> GateRun:
        """Run `command` in `workspace`. If `records_runs` is set, append the result to the run's log."""
        context = self.context
        gate_run = GateRun(
            key=self._compute_cache_key(kind, command),
            kind=kind,
            command=command,
            commit=self.commit,
            tree=self.tree,
            passed=False,
            exit_status=None,
            seconds=0,
            output_blob="",
            epoch=context.run.epoch,
        )
        if kind == "setup":  # Its outputs are cached, so they cannot include a service's data.
            gate_run = await self._run_plain_command(workspace, gate_run)
        else:
            gate_run = await self._run_with_services(workspace, gate_run)
        if kind == "build" and gate_run.passed:
            self._completed_builds.add(command)
        previous_run = context.run.gate_runs.get(gate_run.key)
        if previous_run and not previous_run.passed and previous_run.epoch == gate_run.epoch:
            flaky = _list_flaky_tests(previous_run, gate_run)
            gate_run = replace(gate_run, attempt_count=previous_run.attempt_count + 1, flaky=flaky)
        if self.records_runs:
            await context.append_run_event(GateRan(context.task.id, gate_run))
        return gate_run

    async def _run_with_services(self, workspace: Workspace, gate_run: GateRun) -> GateRun:
        """Run a gate command with new instances of the run's services, and return `gate_run` with its result."""
        context = self.context
        try:
            if start_error := await workspace.start_services():
                return replace(gate_run, output_blob=await context.store_text(start_error))
            if gate_run.kind in TEST_GATE_KINDS:
                gate_run = await self._run_test_command(workspace, gate_run)
            else:
                gate_run = await self._run_plain_command(workspace, gate_run)
            if not gate_run.passed and (exit_report := workspace.services.describe_exited_services()):
                output = await read_gate_output(context.bus.blobs, gate_run)
                return replace(gate_run, output_blob=await context.store_text(exit_report + output))
            return gate_run
        finally:
            await workspace.services.stop_services()

    async def _run_plain_command(self, workspace: Workspace, gate_run: GateRun) -> GateRun:
        """Run a setup, format or build command, and return `gate_run` with its result."""
        result = await workspace.run_command(gate_run.command, self.context.run.settings.gate_seconds)
        return replace(
            gate_run,
            passed=result.exit_status == 0,
            exit_status=result.exit_status,
            seconds=result.duration_seconds,
            output_blob=await self.context.store_text(f"{result.output.rstrip()}\n[{result.exit_description}]"),
        )

    async def _run_test_command(self, workspace: Workspace, gate_run: GateRun) -> GateRun:
        """Restore the acceptance files, run a test command, and return `gate_run` with its per-test results."""
        context = self.context
        blobs = context.bus.blobs
        includes_hidden_tests = gate_run.kind == HIDDEN_TESTS_GATE_KIND
        acceptance_files = [
            file for file in context.run.start_event.acceptance if includes_hidden_tests or not file.hidden
        ]
        for file in acceptance_files:
            try:
                content = self.acceptance_overrides.get(file.path) or await blobs.read_blob(file.blob)
                workspace.write_file(file.path, content)
            except InvalidInputError, OSError:
                message = f"Cannot write the acceptance file {file.path}: it conflicts with an existing path."
                return replace(gate_run, output_blob=await context.store_text(message))

        reports = ReportDirectory(workspace)
        async with reports.collect_results():
            command = reports.wrap_command(gate_run.command)
            result = await workspace.run_command(command, self.test_timeout_seconds, self.extra_variables)
        outcomes = _redact_test_ids(context.redactor, reports.get_outcomes())
        self.skip_reasons = {
            context.redactor.redact_text(test_id): context.redactor.redact_text(reason)
            for test_id, reason in reports.get_skip_reasons().items()
        }
        counts: Counter[str] = Counter((outcomes or {}).values())
        ran_no_tests = outcomes is not None and not counts["passed"] and not counts["failed"]
        exit_description = result.exit_description
        if ran_no_tests:
            exit_description += ", and no test ran"
        if reports.warning:
            exit_description += f"; {reports.warning}"
        gate_run = replace(
            gate_run,
            passed=result.exit_status == 0 and not counts["failed"] and not ran_no_tests,
            exit_status=result.exit_status,
            seconds=result.duration_seconds,
            output_blob=await context.store_text(f"{result.output.rstrip()}\n[{exit_description}]"),
            test_results_blob="" if outcomes is None else await blobs.store_blob(msgspec.json.encode(outcomes)),
            counts=dict(counts),
            failing=tuple(list_tests_with_outcome(outcomes, "failed")[:MAX_NAMED_FAILURES]),
        )
        # Writing a tree copies its files to the commit store, which agents can read, so hidden tests forbid it.
        if not self.records_runs or includes_hidden_tests:
            return gate_run
        modified_paths = await self._find_modified_paths(workspace) - {file.path for file in acceptance_files}
        rewritten_paths = tuple(sorted(filter(file_types.is_code, modified_paths)))
        return replace(gate_run, rewritten_paths=rewritten_paths, artifacts=await self._store_artifacts(reports))

    async def _find_modified_paths(self, workspace: Workspace) -> set[str]:
        """Return the committed paths that are modified or deleted in `workspace`."""
        current_tree = await workspace.write_tree()
        if current_tree == self.tree:
            return set()
        arguments = ("diff-tree", "-r", "-z", "--name-only", "--diff-filter=a", self.tree, current_tree)
        return set(decode_paths(await self.context.store.run_git(*arguments)))

    async def _store_artifacts(self, reports: ReportDirectory) -> dict[str, str]:
        """Store the redacted artifacts of `reports`, and return their blob names by file name."""
        redactor = self.context.redactor
        return {
            redactor.redact_text(name): await self.context.bus.blobs.store_blob(redactor.redact_bytes(data))
            for name, data in reports.read_artifacts()
        }


@asynccontextmanager
async def open_gate_runner(context: TaskContext, commit: str) -> AsyncIterator[GateRunner]:
    """Yield a GateRunner for `commit`, and release its workspace on exit."""
    async with AsyncExitStack() as exit_stack:
        yield GateRunner(context, commit, await context.store.get_tree_id(commit), exit_stack)


def get_probe_timeout(settings: Settings, reference_runs: Iterable[GateRun]) -> float:
    """Return the timeout in seconds for a probe, which repeats `reference_runs` on altered input."""
    reference_seconds = sum(gate_run.seconds for gate_run in reference_runs)
    return min(settings.gate_seconds, max(MIN_PROBE_TIMEOUT_SECONDS, PROBE_TIMEOUT_FACTOR * reference_seconds))


def _list_flaky_tests(failed_run: GateRun, retry_run: GateRun) -> tuple[str, ...]:
    """Return the tests that failed only in `failed_run`, or else the command if `retry_run` passed."""
    flaky_tests = tuple(test_id for test_id in failed_run.failing if test_id not in retry_run.failing)
    if flaky_tests and retry_run.test_results_blob:
        return flaky_tests
    if retry_run.passed and retry_run.kind != "setup":
        return (retry_run.command,)
    return ()


def _redact_test_ids(redactor: Redactor, outcomes: Outcomes | None) -> Outcomes | None:
    """Redact the ids in `outcomes`, whose parameters can contain a secret. Judges cite the redacted ids."""
    if outcomes is None:
        return None
    redacted_outcomes: Outcomes = {}
    for test_id, outcome in outcomes.items():
        merge_outcome(redacted_outcomes, redactor.redact_text(test_id), outcome)
    return redacted_outcomes
