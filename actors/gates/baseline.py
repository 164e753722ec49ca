"""Runs the gates on the run's base commit, to check that they can run and to record pre-existing failures."""

import re

from shipfold.actors.analysis import file_types
from shipfold.actors.analysis.result_formats import list_tests_with_outcome
from shipfold.actors.analysis.test_ids import list_distinct_tests
from shipfold.actors.gates.acceptance import list_unloaded_hidden_files
from shipfold.actors.gates.broken_gates import ALLOW_BROKEN_BASE_ADVICE, find_broken_gate
from shipfold.actors.gates.denied_failures import explain_denied_failure
from shipfold.actors.gates.gate_config import trace_gate_commands
from shipfold.actors.gates.gate_results import (
    NOT_EXECUTABLE_STATUSES,
    TEST_GATE_KINDS,
    format_gate_failure,
    has_run_no_tests,
    load_outcomes,
)
from shipfold.actors.gates.network_skips import explain_network_skips
from shipfold.actors.gates.runner import open_gate_runner
from shipfold.actors.gates.withheld_skips import explain_withheld_skips
from shipfold.actors.git.commit_store import CommitStore
from shipfold.actors.git.diff import read_diff
from shipfold.actors.runtime.task_context import TaskContext
from shipfold.actors.workspace.diagnostics import build_sandbox_hint
from shipfold.bus.blobs import BlobStore
from shipfold.events.results import CheckResult, GateRun
from shipfold.events.settings import Gates, Settings
from shipfold.projections.formatting import format_count

MAX_LISTED_SKIPS = 10
MAX_QUOTED_COMMAND_CHARACTERS = 200
# pytest's -x is not matched, because the reporter hook disables it.
_FAIL_FAST_COMMAND = re.compile(
    r"--bail|-failfast|--fail-fast|\bunittest\b.* -f\b|\bturbo (?!.*--continue).*\btest"
    r"|(\b(pytest|unittest|vitest|jest|mocha|ava|rspec|tox)|--test"
    r"|\b(go|cargo|mvnw?|gradlew?|npm|pnpm|yarn|run|make|manage\.py) test\S*)( [^;|]*)?&&"
)


async def run_full_gates(context: TaskContext, commit: str, *, retry_skips: bool = False) -> list[GateRun]:
    """Run every unscoped gate on `commit`, and retry a command with failing tests once.

    Only a failed setup or build, or a command that exceeds a limit, prevents later commands from running.
    With `retry_skips`, a command that skipped tests runs again after a resume, which may have granted a variable.
    """
    gates = context.run.gates
    commands_by_kind = {"format": gates.format, "build": gates.build, "test": gates.test, "browser": gates.browser}
    gate_commands = [(kind, command) for kind, commands in commands_by_kind.items() for command in commands]
    gate_runs = []
    async with open_gate_runner(context, commit) as runner:
        for kind, command in gate_commands:
            gate_run = runner.find_cached_run(kind, command) or await runner.run_gate(kind, command)
            if retry_skips and gate_run.counts.get("skipped") and gate_run.epoch != context.run.epoch:
                gate_run = await runner.run_gate(kind, command)
            if gate_run.failing and gate_run.attempt_count == 1 and gate_run.exit_status is not None:
                await runner.discard_workspace()
                gate_run = await runner.run_gate(kind, command)
            gate_runs.append(gate_run)
            if not gate_run.passed and (gate_run.kind in ("setup", "build") or gate_run.exit_status is None):
                break
    return gate_runs


async def check_baseline(context: TaskContext) -> CheckResult:
    """Run the gates on the task's head commit. The result fails only if no later commit could pass them."""
    commit = context.request.head
    files = await context.store.list_files(commit)
    if not context.run.gates.test or file_types.has_only_documentation(files):
        return CheckResult(True, commit, summary="there is no code to check yet")
    gate_runs = await run_full_gates(context, commit, retry_skips=True)
    has_tests = file_types.has_tests(files) or bool(context.run.start_event.acceptance)
    failed_runs = [gate_run for gate_run in gate_runs if not gate_run.passed]
    reason = await explain_unusable_gate(context, failed_runs)
    if has_tests and not reason:
        reason = await _explain_missing_tests(context, commit, gate_runs)
    if reason:
        return CheckResult(False, commit, tuple(gate_runs), summary=reason)
    if not has_tests:
        failed_runs = [
            gate_run
            for gate_run in failed_runs
            if not (gate_run.kind in TEST_GATE_KINDS and has_run_no_tests(gate_run))
        ]
    if failed_runs:
        return await _build_failing_base_result(context, commit, gate_runs, failed_runs)
    summary = await _summarize_passing_base(context.bus.blobs, gate_runs, has_tests=has_tests)
    return CheckResult(True, commit, tuple(gate_runs), passed_gate_count=len(gate_runs) + 1, summary=summary)


async def _summarize_passing_base(blobs: BlobStore, gate_runs: list[GateRun], *, has_tests: bool) -> str:
    if passed_count := sum(gate_run.counts.get("passed", 0) for gate_run in gate_runs):
        summary = f"{format_count(passed_count, 'test')} passed"
    elif has_tests:
        summary = "passed, with no per-test results"
    else:
        summary = "there are no tests yet"
    if skipped_tests := list_tests_with_outcome(await load_outcomes(blobs, gate_runs), "skipped"):
        test_list = ", ".join(list_distinct_tests(skipped_tests)[:MAX_LISTED_SKIPS])
        summary += f"; {len(skipped_tests)} skipped, which cannot detect regressions: {test_list}"
    return summary


async def _build_failing_base_result(
    context: TaskContext, commit: str, gate_runs: list[GateRun], failed_runs: list[GateRun]
) -> CheckResult:
    """Return a passing result that lists the failures in `failed_runs`, unless they must halt the run."""
    if reason := await explain_denied_failure(context, failed_runs):
        return CheckResult(False, commit, tuple(gate_runs), summary=reason)
    if broken_gate := await find_broken_gate(context, failed_runs):
        reason = await format_failure_with_hint(context, broken_gate.heading, broken_gate.gate_run)
        return CheckResult(False, commit, tuple(gate_runs), summary=f"{reason}\n{ALLOW_BROKEN_BASE_ADVICE}")
    unnamed_failure = next((gate_run for gate_run in failed_runs if not gate_run.failing), None)
    heading = "The base commit fails its gates, and the run must make them pass."
    if context.run.settings.tolerate_failing_base:
        commands = [gate_run.command for gate_run in failed_runs if gate_run.failing]
        if fail_fast_line := await _find_fail_fast_line(context.store, commit, commands):
            reason = (
                f"The base commit's failing tests cannot be tolerated: `{fail_fast_line}` stops at a failure, so "
                "the remaining tests or commands would never run. "
                "Pass each command as a separate --gate, without fail-fast flags."
            )
            return CheckResult(False, commit, tuple(gate_runs), summary=reason)
        if unnamed_failure:
            heading += " Only failures of named tests can be tolerated."
        else:
            heading = "The base commit fails its gates. The user tolerates failures of only the tests listed here."
            if context.run.start_event.acceptance:
                heading += " Acceptance tests are never tolerated."
    return CheckResult(
        True,
        commit,
        tuple(gate_runs),
        passed_gate_count=gate_runs.index(failed_runs[0]),
        failure_count=sum(gate_run.counts.get("failed") or 1 for gate_run in failed_runs),
        failing=tuple(test_id for gate_run in failed_runs for test_id in gate_run.failing),
        summary=await format_failure_with_hint(context, heading, unnamed_failure or failed_runs[0]),
    )


async def explain_unusable_gate(context: TaskContext, failed_runs: list[GateRun]) -> str:
    """Return a halt reason if any of `failed_runs` exceeded a limit or could not start, or else ""."""
    for gate_run in failed_runs:
        if gate_run.exit_status is None:
            heading = _describe_exceeded_limit(context.run.settings, gate_run)
            return await format_failure_with_hint(context, heading, gate_run)
        if gate_run.kind == "setup" or gate_run.exit_status in NOT_EXECUTABLE_STATUSES:
            return await format_failure_with_hint(context, "A gate cannot run on the base commit.", gate_run)
    return ""


def _describe_exceeded_limit(settings: Settings, gate_run: GateRun) -> str:
    """Return the start of the halt reason. The last line of the gate's output names any limit but the timeout."""
    message = "A gate did not finish within its limits on the base commit, so no change could pass it."
    if gate_run.seconds >= settings.gate_seconds:
        message += " The setting gate_seconds raises its timeout."
    return message


async def _explain_missing_tests(context: TaskContext, commit: str, gate_runs: list[GateRun]) -> str:
    """Return why tests that the user relies on would never run, or ""."""
    has_tests = file_types.has_tests(await context.store.list_files(commit))
    if has_tests and (errors := await list_unloaded_hidden_files(context, gate_runs)):
        advice = "Change --gate so that it runs them, or move them with --acceptance PATH=DESTINATION."
        return "\n- ".join(["The gates would never run the hidden acceptance tests:", *errors]) + f"\n{advice}"
    if reason := await explain_withheld_skips(context, commit, gate_runs):
        return reason
    return await explain_network_skips(context, commit, gate_runs)


async def _find_fail_fast_line(store: CommitStore, commit: str, commands: list[str]) -> str:
    """Return the first line in `commands`, or in the scripts they run, that stops at a failure, or ""."""
    empty_diff = await read_diff(store, commit, commit)
    _, scripts = await trace_gate_commands(store, empty_diff, Gates(test=tuple(commands)))
    for text in (*commands, *scripts.values()):
        for line in text.splitlines():
            if _FAIL_FAST_COMMAND.search(line):
                return line.strip()[:MAX_QUOTED_COMMAND_CHARACTERS]
    return ""


async def format_failure_with_hint(context: TaskContext, heading: str, gate_run: GateRun) -> str:
    """Return `heading`, the output of the failed `gate_run`, and any grant that it may need."""
    failure_text = await format_gate_failure(context.bus.blobs, gate_run)
    return f"{heading} {failure_text}\n{await build_sandbox_hint(context, failure_text)}".rstrip()
