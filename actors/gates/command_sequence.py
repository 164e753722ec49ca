"""Runs a commit's gate commands in order, with caching and retries, until a failure is not tolerated."""

from msgspec.structs import replace

from shipfold.actors.analysis.result_formats import list_tests_with_outcome
from shipfold.actors.analysis.test_ids import list_distinct_tests
from shipfold.actors.gates.gate_results import TEST_GATE_KINDS, format_gate_failure, list_test_runs, load_outcomes
from shipfold.actors.gates.runner import GateRunner, open_gate_runner
from shipfold.actors.gates.test_selection import (
    build_scope_variables,
    can_use_scoped_gates,
    is_selection_insufficient,
)
from shipfold.actors.gates.tolerated_failures import find_tolerated_failures, has_remaining_builds
from shipfold.actors.git.diff import Diff
from shipfold.actors.runtime.task_context import TaskContext
from shipfold.bus.blobs import BlobStore
from shipfold.events.results import HIDDEN_TESTS_GATE_KIND, CheckResult, GateRun

type GateCommand = tuple[str, str]  # The gate kind and the shell command.


async def run_gate_commands(context: TaskContext, diff: Diff, *, scoped: bool) -> CheckResult:
    """Run the format, build and test gates on `diff.commit`. A passing result has only `commit` and `gates`.

    With `scoped`, the scoped gates replace the full test gates if they are sufficient for `diff`.
    """
    gates = context.run.gates
    preliminary_commands = [("format", command) for command in gates.format]
    preliminary_commands += [("build", command) for command in gates.build]
    test_commands = [("test", command) for command in gates.test]
    test_commands += [("browser", command) for command in gates.browser]
    async with open_gate_runner(context, diff.commit) as runner:
        has_cached_tests = all(runner.find_cached_run(kind, command) for kind, command in test_commands)
        if scoped and can_use_scoped_gates(gates, diff) and not has_cached_tests:
            runner.extra_variables = build_scope_variables(diff)
            scoped_commands = [("scoped", command) for command in gates.scoped]
            result = await _run_until_failure(runner, diff, preliminary_commands + scoped_commands)
            scoped_runs = [gate_run for gate_run in result.gates if gate_run.kind == "scoped"]
            if not is_selection_insufficient(
                diff, scoped_runs, await load_outcomes(context.bus.blobs, scoped_runs)
            ):
                return result
            runner.extra_variables = {}
        has_hidden_tests = any(file.hidden for file in context.run.start_event.acceptance)
        if has_hidden_tests and not has_remaining_builds(context.run, context.task):
            test_commands += [(HIDDEN_TESTS_GATE_KIND, command) for _, command in test_commands]
        return await _run_until_failure(runner, diff, preliminary_commands + test_commands)


async def _run_until_failure(runner: GateRunner, diff: Diff, commands: list[GateCommand]) -> CheckResult:
    gate_runs = []
    for kind, command in commands:
        gate_run, is_accepted = await _run_with_retry(runner, diff, kind, command)
        gate_runs.append(gate_run)
        if not is_accepted:
            return await _build_failure_result(runner.context.bus.blobs, runner.commit, gate_runs, (kind, command))
        if gate_run.kind != kind:  # A tolerated setup or build failure prevents all later commands from running.
            break
    return CheckResult(True, runner.commit, tuple(gate_runs))


async def _build_failure_result(
    blobs: BlobStore, commit: str, gate_runs: list[GateRun], failed_command: GateCommand
) -> CheckResult:
    """Return the result for `gate_runs`, the last of which is the failure of `failed_command`."""
    kind, command = failed_command
    failed_run = gate_runs[-1]
    failing = [test_id for test_id in failed_run.failing if test_id not in failed_run.tolerated] or [command]
    if kind == HIDDEN_TESTS_GATE_KIND:
        failing = list_distinct_tests(failing)
    return CheckResult(
        False,
        commit,
        tuple(gate_runs),
        passed_gate_count=0 if failed_run.kind == "setup" else len(gate_runs),
        failure_count=max(1, failed_run.counts.get("failed", 0) - len(failed_run.tolerated)),
        failing=tuple(dict.fromkeys(failing)),
        summary=await format_gate_failure(blobs, failed_run),
    )


async def _run_with_retry(runner: GateRunner, diff: Diff, kind: str, command: str) -> tuple[GateRun, bool]:
    """Return the run of `command` and whether it is accepted. On a tree, a pass runs once and a failure twice."""
    context = runner.context
    cached_run = runner.find_cached_run(kind, command)
    gate_run, is_accepted = await _apply_tolerance(
        context, diff, cached_run or await runner.run_gate(kind, command)
    )
    if is_accepted or gate_run.attempt_count > 1:
        return gate_run, is_accepted
    if not cached_run and not await _may_be_flaky(context, diff, gate_run):
        return gate_run, False
    await runner.discard_workspace()
    return await _apply_tolerance(context, diff, await runner.run_gate(kind, command))


async def _apply_tolerance(context: TaskContext, diff: Diff, gate_run: GateRun) -> tuple[GateRun, bool]:
    """Return `gate_run` with its tolerated failures, and whether it has no other failure."""
    if gate_run.passed:
        return gate_run, True
    tolerated = await find_tolerated_failures(context, diff, gate_run)
    return replace(gate_run, tolerated=tolerated.names), tolerated.covers_all_failures


async def _may_be_flaky(context: TaskContext, diff: Diff, gate_run: GateRun) -> bool:
    """Return whether the failed `gate_run` is retried immediately, because its failing tests passed before.

    Without per-test results, that is assumed in a deliver stage, which follows a passing check.
    """
    if gate_run.exit_status is None or gate_run.kind not in TEST_GATE_KINDS:
        return False
    if not gate_run.test_results_blob:
        return context.stage.kind == "deliver"
    previously_passed = set()
    for commit in {diff.base, context.run.start_event.base, context.request.head}:
        test_runs = list_test_runs(context.run, await context.store.get_tree_id(commit))
        previously_passed.update(
            list_tests_with_outcome(await load_outcomes(context.bus.blobs, test_runs), "passed")
        )
    failing_tests = set(gate_run.failing).difference(gate_run.tolerated)
    return bool(failing_tests) and failing_tests <= previously_passed
