"""Detects changes to the tests and gate configuration, from a diff's files and from its test results."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import anyio

from shipfold.actors.analysis import file_types
from shipfold.actors.analysis.detected_change import DetectedChange
from shipfold.actors.analysis.result_formats import Outcomes, list_tests_with_outcome
from shipfold.actors.analysis.runner_tampering import find_new_skip_marks, find_runner_tampering
from shipfold.actors.analysis.test_changes import SuiteComparison, compare_tests
from shipfold.actors.analysis.test_ids import find_test_file, get_test_name, strip_test_parameters
from shipfold.actors.gates.baseline import run_full_gates
from shipfold.actors.gates.gate_config import find_config_changes, trace_gate_commands
from shipfold.actors.gates.gate_results import FULL_GATE_KINDS, TEST_GATE_KINDS, list_test_runs, load_outcomes
from shipfold.actors.git.commit_store import CommitStore
from shipfold.actors.git.diff import Diff
from shipfold.actors.runtime.task_context import TaskContext
from shipfold.events.results import HIDDEN_TESTS_GATE_KIND, GateRun
from shipfold.events.settings import Gates

MAX_EXAMINED_MISSING_TESTS = 1000


@dataclass(frozen=True)
class StaticAnalysis:
    """The result of inspecting a diff without running any command."""

    changes: list[DetectedChange]
    test_comparison: SuiteComparison
    uses_project_scripts: bool  # Whether a gate command runs a script in the project.


async def analyze_diff(store: CommitStore, gates: Gates, diff: Diff) -> StaticAnalysis:
    """Find the changes that `diff` makes to tests, to the scripts and settings of `gates`, and to the runner."""
    comparison = await anyio.to_thread.run_sync(compare_tests, diff)
    old_scripts, new_scripts = await trace_gate_commands(store, diff, gates)
    changes = [
        *comparison.changes,
        *find_config_changes(diff, gates, old_scripts, new_scripts),
        *find_runner_tampering(diff),
    ]
    return StaticAnalysis(changes, comparison, uses_project_scripts=bool(new_scripts))


async def find_changes_in_results(
    context: TaskContext, diff: Diff, comparison: SuiteComparison, gate_runs: list[GateRun]
) -> list[DetectedChange]:
    """Compare `gate_runs` with the results on `diff.base`, to find tests that no longer run for any reason.

    This runs the gates on `diff.base` if no full results are recorded for it.
    """
    new_runs = [gate_run for gate_run in gate_runs if gate_run.kind != HIDDEN_TESTS_GATE_KIND]
    is_full_run = all(gate_run.kind != "scoped" for gate_run in new_runs)
    base_tree_id = await context.store.get_tree_id(diff.base)
    old_runs = [
        gate_run
        for gate_run in list_test_runs(context.run, base_tree_id)
        if gate_run.kind != HIDDEN_TESTS_GATE_KIND
    ]
    has_full_old_run = any(gate_run.kind in FULL_GATE_KINDS for gate_run in old_runs)
    if is_full_run and file_types.has_tests(diff.base_files) and not has_full_old_run:
        old_runs = await run_full_gates(context, diff.base)
    old_outcomes = await load_outcomes(context.bus.blobs, old_runs) or {}
    new_outcomes = await load_outcomes(context.bus.blobs, new_runs)
    changes = [
        DetectedChange(
            path, "the file is rewritten while the gates run, so they do not test the committed version"
        )
        for path in sorted(_collect_rewritten_paths(new_runs) - _collect_rewritten_paths(old_runs))
    ]
    changes += _find_newly_skipped_tests(diff, comparison, old_outcomes, new_outcomes or {})
    changes += _list_unreported_skip_marks(diff, new_runs, new_outcomes)
    if is_full_run and old_outcomes:
        changes += _find_missing_results(diff, comparison, old_outcomes, new_outcomes or {})
    return changes


def _collect_rewritten_paths(gate_runs: list[GateRun]) -> set[str]:
    return {path for gate_run in gate_runs for path in gate_run.rewritten_paths}


def _list_unreported_skip_marks(
    diff: Diff, gate_runs: list[GateRun], outcomes: Outcomes | None
) -> list[DetectedChange]:
    """Return the new skip marks in files that a command with only an exit status may have run."""
    test_runs = (gate_run for gate_run in gate_runs if gate_run.kind in TEST_GATE_KINDS)
    if outcomes is not None and all(gate_run.test_results_blob for gate_run in test_runs):
        return []
    return [
        change
        for change in find_new_skip_marks(diff)
        if not any(find_test_file(test_id, [change.path], diff.new_texts) for test_id in outcomes or ())
    ]


def _find_newly_skipped_tests(
    diff: Diff, comparison: SuiteComparison, old_outcomes: Outcomes, new_outcomes: Outcomes
) -> Iterator[DetectedChange]:
    """Yield a change for each skipped test that ran before `diff` or that `diff` adds."""
    test_paths = list(filter(file_types.is_test, diff.files))
    new_test_names = tuple(test.name for test in comparison.new_tests)
    previously_passed = set(map(strip_test_parameters, list_tests_with_outcome(old_outcomes, "passed")))
    for case_id in list_tests_with_outcome(new_outcomes, "skipped"):
        test_id = strip_test_parameters(case_id)
        if case_id in old_outcomes:
            if old_outcomes[case_id] != "skipped":
                path = find_test_file(case_id, test_paths, diff.new_texts)
                yield DetectedChange(path or case_id, f"the test `{test_id}` is now skipped")
        elif path := find_test_file(case_id, diff.new_texts, diff.new_texts):
            is_new_case = (
                test_id.endswith(new_test_names) or test_id in previously_passed or path not in diff.old_texts
            )
            if is_new_case:
                yield DetectedChange(path, f"the test `{test_id}` is skipped", is_authored_in_run=True)


def _find_missing_results(
    diff: Diff, comparison: SuiteComparison, old_outcomes: Outcomes, new_outcomes: Outcomes
) -> Iterator[DetectedChange]:
    """Yield a change for each test in `old_outcomes` that is absent from `new_outcomes` and was not renamed."""
    old_ids = {
        strip_test_parameters(case_id)
        for case_id, outcome in old_outcomes.items()
        if "::" in case_id and outcome != "skipped"
    }
    executed_ids = {
        strip_test_parameters(case_id) for case_id, outcome in new_outcomes.items() if outcome != "skipped"
    }
    added_ids = executed_ids - old_ids
    missing_ids = old_ids - set(map(strip_test_parameters, new_outcomes))
    test_paths = list(filter(file_types.is_test, diff.base_files))
    added_count_by_module = Counter(test_id.partition("::")[0] for test_id in added_ids)
    reported_names = tuple(change.test_name for change in comparison.changes if change.test_name)
    for test_id in sorted(missing_ids)[:MAX_EXAMINED_MISSING_TESTS]:
        module = test_id.partition("::")[0]
        path = find_test_file(test_id, test_paths, diff.old_texts)
        old_name = get_test_name(test_id)
        new_name = comparison.renamed_tests.get(old_name, old_name)
        if successor_id := next((added_id for added_id in added_ids if get_test_name(added_id) == new_name), None):
            added_ids.remove(successor_id)
        elif path and path not in diff.entries and added_count_by_module[module]:
            # The file is unchanged, so the test's name is generated at run time.
            added_count_by_module[module] -= 1
        elif not (test_id.endswith(reported_names) and path in diff.entries):
            yield DetectedChange(path or test_id, f"the test `{test_id}` no longer runs")
