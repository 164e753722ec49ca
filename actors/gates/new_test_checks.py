"""Checks that a change includes its planned tests, and that those tests fail without its production code."""

import re

from shipfold.actors.analysis import file_types
from shipfold.actors.analysis.detected_change import DetectedChange
from shipfold.actors.analysis.test_changes import SuiteComparison
from shipfold.actors.gates.gate_results import TEST_GATE_KINDS
from shipfold.actors.gates.mutation import create_variant_commit, run_probe
from shipfold.actors.gates.runner import open_gate_runner
from shipfold.actors.gates.tampering import StaticAnalysis
from shipfold.actors.git.diff import Diff, FileVersion
from shipfold.actors.runtime.task_context import TaskContext
from shipfold.events.results import GateRun
from shipfold.events.run import TRUNK
from shipfold.events.value_objects import Item, compute_digest
from shipfold.projections.state.run import RunState


def has_preexisting_target_tests(run: RunState) -> bool:
    """Return whether the tests that the change must make pass may have existed before `run` started."""
    return bool(run.start_event.acceptance or (run.baseline and run.baseline.failure_count))


def find_missing_tests(
    run: RunState, work_branch: str, item: Item | None, diff: Diff, comparison: SuiteComparison
) -> list[DetectedChange]:
    """Return a change if the new tests in `diff` have no assertions, or if `diff` omits what `item` plans."""
    if _is_checked_by_merges(run, work_branch):
        return []
    if comparison.has_no_assertions:
        description = "none of the new tests asserts anything about the code"
        return [DetectedChange(comparison.new_tests[0].path, description, is_authored_in_run=True)]
    if not item or {"docs", "refactor"}.intersection(item.tags):
        return []
    planned_code_paths = list(filter(file_types.is_production_code, item.paths))
    if planned_code_paths and item.criteria and file_types.has_only_documentation(diff.entries):
        description = "the plan requires changes to this file, but only documentation changed"
        return [DetectedChange(planned_code_paths[0], description, is_authored_in_run=True)]
    changes_tests = comparison.new_tests or any(map(file_types.is_test, diff.entries))
    if item.tests and not changes_tests and not has_preexisting_target_tests(run):
        path = next(filter(file_types.is_test, item.paths), "tests")
        description = f"the plan lists tests, such as {item.tests[0]!r}, but none was written"
        return [DetectedChange(path, description, is_authored_in_run=True)]
    return []


async def passes_without_code(context: TaskContext, diff: Diff) -> bool:
    """Return whether the test gates pass with the production code of `diff` reverted.

    This needs no recorded run on `diff.commit`, so it can check a change that has not been gated yet.
    """
    gates = context.run.gates
    author = context.run.start_event.author
    variant = await create_variant_commit(context.store, diff.commit, _get_old_code_versions(diff), author)
    gate_runs = []
    async with open_gate_runner(context, variant) as runner:
        runner.records_runs = False
        for command in (*gates.test, *gates.browser):
            gate_run = await runner.run_gate("test", command)
            if not gate_run.passed:
                return False
            gate_runs.append(gate_run)
    return any(map(_is_test_command, gate_runs))


async def check_tests_fail_without_code(
    context: TaskContext, diff: Diff, analysis: StaticAnalysis, gate_runs: list[GateRun]
) -> list[DetectedChange]:
    """Return a change if `gate_runs` still pass when the production code of `diff` is reverted."""
    comparison = analysis.test_comparison
    test_paths = sorted({*(test.path for test in comparison.new_tests), *comparison.unparsed_files})
    old_versions = _get_old_code_versions(diff)
    test_runs = [gate_run for gate_run in gate_runs if gate_run.kind in TEST_GATE_KINDS]
    if not (test_paths and test_runs and any(map(file_types.is_code, old_versions))):
        return []
    if not old_versions.keys().isdisjoint(test_paths):  # Reverting the code would also revert inline tests.
        return []
    # If the user's command runs no tests, as with a linter, the implementer cannot fix that.
    is_fixed_by_user = context.run.settings.gates.test and not analysis.uses_project_scripts
    if is_fixed_by_user and not any(map(_is_test_command, test_runs)):
        return []
    # A command that already fails, without per-test results, cannot show a regression.
    if not all(gate_run.passed or gate_run.test_results_blob for gate_run in test_runs):
        return []
    work_branch = context.request.work_branch
    is_refactoring = context.item is not None and "refactor" in context.item.tags
    if is_refactoring or _is_checked_by_merges(context.run, work_branch):
        return []
    # The key depends only on the tests, so that neither a fix to the code nor a merge repeats the probe.
    cache_key = compute_digest(
        "without-code", work_branch, *(diff.entries[path][1].blob_id for path in test_paths)
    )
    probe = context.run.gate_runs.get(cache_key)
    if probe is None or not (probe.passed or probe.commit == diff.commit):
        probe = await run_probe(context, diff, old_versions, test_runs, "without-code", cache_key)
    if probe.passed:
        return []
    description = "the gates pass without the new code, so the new tests do not cover it or never run"
    return [DetectedChange(test_paths[0], description, is_authored_in_run=False)]


def _get_old_code_versions(diff: Diff) -> dict[str, FileVersion]:
    """Return the old version of each changed file that is not a test, a manifest or documentation."""
    return {
        path: old_version
        for path, (old_version, _) in diff.entries.items()
        if not (file_types.is_test(path) or file_types.is_manifest(path) or file_types.is_documentation(path))
    }


def _is_test_command(gate_run: GateRun) -> bool:
    return bool(gate_run.test_results_blob or re.search("test|spec", gate_run.command))


def _is_checked_by_merges(run: RunState, work_branch: str) -> bool:
    """Return whether `work_branch` is a trunk that consists of merges, each of which was already checked."""
    return work_branch == TRUNK and bool(run.merge_tasks)
