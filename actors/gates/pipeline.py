"""The check pipeline for every merge and delivery: cheapest checks first, stopping at the first failure."""

import dataclasses
import re
from collections.abc import Sequence

import anyio
from msgspec.structs import replace

from shipfold.actors.analysis.detected_change import DetectedChange
from shipfold.actors.gates.acceptance import list_unexecuted_acceptance_tests
from shipfold.actors.gates.baseline import check_baseline, run_full_gates
from shipfold.actors.gates.command_sequence import run_gate_commands
from shipfold.actors.gates.declarations import MAX_LISTED_REJECTIONS, classify_changes, format_rejection
from shipfold.actors.gates.diff_partitions import partition_diff
from shipfold.actors.gates.new_test_checks import check_tests_fail_without_code, find_missing_tests
from shipfold.actors.gates.optional_gates import check_optional_gates
from shipfold.actors.gates.package_gates import find_extended_gates, list_ungated_code
from shipfold.actors.gates.runner import open_gate_runner
from shipfold.actors.gates.tampering import analyze_diff, find_changes_in_results
from shipfold.actors.gates.tolerated_failures import has_remaining_builds
from shipfold.actors.gates.withheld_skips import explain_withheld_skips
from shipfold.actors.git.diff import Diff, read_diff
from shipfold.actors.runtime.task_context import TaskContext
from shipfold.events.errors import HaltError
from shipfold.events.results import CheckResult, GateRun
from shipfold.events.run import TRUNK, ChecksChanged
from shipfold.events.value_objects import CheckChange
from shipfold.projections.formatting import format_count
from shipfold.projections.reports.evidence import count_passed_tests

MAX_SUMMARY_TESTS = 20
_CONFLICT_MARKER = re.compile(r"^(<{7}|>{7}) ", re.MULTILINE)
# Values of `CheckResult.passed_gate_count`, which ranks rounds. Gate commands use the values from 1 to 99.
_STATIC_PHASE = 0
_RESULTS_PHASE = 100
_PROBE_PHASE = 101
_ALL_PHASES_PASSED = 102


async def run_check_stage(context: TaskContext) -> CheckResult:
    """Execute a check stage: the baseline check, or `fix_format` followed by the pipeline."""
    if context.stage.check_options.scope == "baseline":
        return await check_optional_gates(context, await check_baseline(context))
    head = await _run_formatters(context, context.request.head)
    diff = await read_diff(context.store, context.request.base, head)
    result = await _run_pipeline(context, diff, scoped=context.stage.check_options.scope == "scoped")
    partitions = await anyio.to_thread.run_sync(partition_diff, diff)
    return replace(result, head=head if head != context.request.head else "", diff_partitions=partitions)


async def check_commit(context: TaskContext, base: str, commit: str, *, scoped: bool = False) -> CheckResult:
    """Check whether `commit`, a descendant of `base`, may be merged or delivered.

    If it passes, its declared changes to the checks are appended to the run's log for review.
    """
    result = await _run_pipeline(context, await read_diff(context.store, base, commit), scoped=scoped)
    recorded_changes = context.run.review.check_changes
    new_changes = [change for change in result.check_changes if change.id not in recorded_changes]
    if context.request.work_branch == TRUNK:
        # A change id includes the work branch, so a merged change has a different id on the trunk.
        merged_changes = {(change.path, change.description) for change in recorded_changes.values()}
        new_changes = [change for change in new_changes if (change.path, change.description) not in merged_changes]
    if result.passed and new_changes:
        await context.append_run_event(ChecksChanged(context.task.id, tuple(new_changes)))
    return result


async def run_gates(context: TaskContext, commit: str) -> CheckResult:
    """Run every gate command on `commit`, without the rules that restrict an agent's changes to tests."""
    context = dataclasses.replace(context, extended_gates=await find_extended_gates(context, commit))
    diff = await read_diff(context.store, context.run.start_event.base, commit)
    result = await run_gate_commands(context, diff, scoped=False)
    if not result.passed:
        return result
    return replace(result, passed_gate_count=_RESULTS_PHASE, summary=_summarize_gate_runs(result.gates))


async def _run_pipeline(context: TaskContext, diff: Diff, *, scoped: bool) -> CheckResult:
    """Run all checks on `diff`. Raise HaltError if the gates are missing, blank or lack a variable."""
    if not context.run.gates.test:
        raise HaltError("the run has no test command: gates.test is empty", '--gate "COMMAND"')
    if message := context.run.gates.describe_blank_command():
        raise HaltError(message, '--gate "COMMAND"')
    commit = diff.commit
    context = dataclasses.replace(context, extended_gates=await find_extended_gates(context, commit))
    declared_changes: list[CheckChange] = []
    gate_runs: list[GateRun] = []

    async def reject_undeclared(changes: list[DetectedChange], phase: int) -> CheckResult | None:
        """Add the declared `changes` to `declared_changes`. Return a failed result if any is undeclared."""
        declared, rejections = await classify_changes(context.store, context.run, context.task, changes)
        declared_changes.extend(declared)
        if not rejections:
            return None
        failing = tuple(rejections[:MAX_LISTED_REJECTIONS])
        summary = format_rejection(rejections)
        return CheckResult(False, commit, tuple(gate_runs), phase, len(rejections), failing, summary=summary)

    if paths := _list_new_conflict_markers(diff):
        summary = f"Conflict markers remain in: {', '.join(paths)}"
        return CheckResult(False, commit, failure_count=len(paths), failing=tuple(paths), summary=summary)
    if paths := list_ungated_code(context.run.start_event.package, diff.entries)[:MAX_LISTED_REJECTIONS]:
        summary = f"No gate tests these files outside the package, so they cannot change: {', '.join(paths)}"
        return CheckResult(False, commit, failure_count=len(paths), failing=tuple(paths), summary=summary)
    analysis = await analyze_diff(context.store, context.run.gates, diff)
    comparison = analysis.test_comparison
    missing_tests = find_missing_tests(context.run, context.request.work_branch, context.item, diff, comparison)
    if failure := await reject_undeclared([*analysis.changes, *missing_tests], _STATIC_PHASE):
        return failure

    command_result = await run_gate_commands(context, diff, scoped=scoped)
    if not command_result.passed:
        return command_result
    gate_runs += command_result.gates
    if context.extended_gates:  # The baseline has no results from other packages to compare with.
        await run_full_gates(context, diff.base)
    result_changes = await find_changes_in_results(context, diff, comparison, gate_runs)
    if failure := await reject_undeclared(result_changes, _RESULTS_PHASE):
        return failure
    is_full_run = all(gate_run.kind != "scoped" for gate_run in gate_runs)
    is_final_run = is_full_run and not has_remaining_builds(context.run, context.task)
    if is_final_run and (failure := await _check_required_tests_ran(context, commit, gate_runs)):
        return failure

    probe_changes = await check_tests_fail_without_code(context, diff, analysis, gate_runs)
    if failure := await reject_undeclared(probe_changes, _PROBE_PHASE):
        return failure
    return replace(
        command_result,
        passed_gate_count=_ALL_PHASES_PASSED,
        check_changes=tuple(declared_changes),
        summary=_summarize_gate_runs(gate_runs),
    )


async def _check_required_tests_ran(
    context: TaskContext, commit: str, gate_runs: list[GateRun]
) -> CheckResult | None:
    """Return a failed result if an acceptance test did not run. Raise HaltError if the sandbox caused a skip."""
    # A workflow with a baseline stage has already halted there.
    if context.run.baseline is None and (reason := await explain_withheld_skips(context, commit, gate_runs)):
        raise HaltError(reason)
    errors = await list_unexecuted_acceptance_tests(context, gate_runs)
    if not errors:
        return None
    summary = "\n- ".join(["The gates must run all of the user's acceptance tests, and did not:", *errors])
    return CheckResult(
        False, commit, tuple(gate_runs), _RESULTS_PHASE, len(errors), tuple(errors), summary=summary
    )


def _summarize_gate_runs(gate_runs: Sequence[GateRun]) -> str:
    """Return a line with the number of passed tests, and the flaky and tolerated failures in `gate_runs`."""
    passed_count = count_passed_tests(gate_runs)
    parts = [
        f"{format_count(passed_count, 'test')} passed" if passed_count else "passed, with no per-test results"
    ]
    names_by_label = {
        "flaky": [name for gate_run in gate_runs for name in gate_run.flaky],
        "still failing, as on the base commit": [
            name for gate_run in gate_runs if gate_run.failing for name in gate_run.tolerated
        ],
        "not counted": [name for gate_run in gate_runs if not gate_run.failing for name in gate_run.tolerated],
    }
    for label, names in names_by_label.items():
        if names:
            parts.append(f"{label}: {', '.join(list(dict.fromkeys(names))[:MAX_SUMMARY_TESTS])}")
    return "; ".join(parts)


async def _run_formatters(context: TaskContext, commit: str) -> str:
    """Run the `fix_format` commands. Return a new commit with their changes, or `commit` if there are none."""
    if not context.run.gates.fix_format:
        return commit
    async with open_gate_runner(context, commit) as runner:
        workspace = await runner.prepare_workspace()
        if isinstance(workspace, GateRun):  # The pipeline reports the failed setup.
            return commit
        for command in context.run.gates.fix_format:
            await workspace.run_command(command, context.run.settings.gate_seconds)
        tree_id = await workspace.write_tree()
    if tree_id == runner.tree:
        return commit
    return await context.store.create_commit(tree_id, commit, "Format", context.run.start_event.author)


def _list_new_conflict_markers(diff: Diff) -> list[str]:
    """Return the paths with more conflict markers than before. A file such as a git tutorial may contain some."""
    return [
        path
        for path, text in diff.new_texts.items()
        if len(_CONFLICT_MARKER.findall(text)) > len(_CONFLICT_MARKER.findall(diff.old_texts.get(path, "")))
    ]
