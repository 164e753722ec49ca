"""Finds gate failures that the current change did not cause.

They are tolerated while build tasks remain. After that, only `tolerate_failing_base` tolerates a failure.
"""

from typing import NamedTuple

from shipfold.actors.analysis import file_types
from shipfold.actors.analysis.result_formats import INCOMPLETE_REPORT_ID, list_tests_with_outcome
from shipfold.actors.analysis.test_ids import find_test_file
from shipfold.actors.gates.acceptance import read_acceptance_sources
from shipfold.actors.gates.baseline import run_full_gates
from shipfold.actors.gates.gate_results import TEST_GATE_KINDS, has_run_no_tests, list_test_runs, load_outcomes
from shipfold.actors.git.diff import Diff
from shipfold.actors.runtime.task_context import TaskContext
from shipfold.bus.blobs import BlobStore
from shipfold.events.results import GateRun
from shipfold.projections.state.identifiers import build_step_id
from shipfold.projections.state.run import RunState, TaskState
from shipfold.projections.state.workflow_index import contains_build_stage


class ToleratedFailures(NamedTuple):
    """The tolerated failures of a gate run. `covers_all_failures` means that the run counts as passed."""

    names: tuple[str, ...] = ()
    covers_all_failures: bool = False


def has_remaining_builds(run: RunState, task: TaskState) -> bool:
    """Return whether build tasks remain after `task`. They may implement what a failing test requires."""
    index = run.workflow_index
    if task.stage.kind == "deliver" and not task.stage.is_merge:
        return False
    for depth, group in enumerate(index.list_iterating_stages(task.stage.name)):
        parent_ids = task.item_ids[:depth]
        sibling_ids = run.items_by_step.get(build_step_id(group.name, parent_ids), {}).keys() - {
            task.item_ids[depth]
        }
        sibling_steps = (build_step_id(group.name, (*parent_ids, item_id)) for item_id in sibling_ids)
        if contains_build_stage(group) and any(step not in run.completed_steps for step in sibling_steps):
            return True
    earlier_names = index.list_earlier_stage_names(task.stage.name)
    for stage in index.stages.values():
        is_standby = stage.standby or any(parent.standby for parent in index.parents[stage.name])
        if stage.kind == "build" and stage.name not in earlier_names and not is_standby:
            return True
    return False


async def find_tolerated_failures(context: TaskContext, diff: Diff, gate_run: GateRun) -> ToleratedFailures:
    """Return the failures of `gate_run` that do not count against `diff`. This may run the gates on the base."""
    run = context.run
    is_intermediate = has_remaining_builds(run, context.task)
    if gate_run.exit_status is None:
        return ToleratedFailures()
    if not gate_run.failing and not file_types.has_tests(diff.files):
        if file_types.has_only_documentation(diff.entries):
            needs_no_tests = is_intermediate or has_run_no_tests(gate_run)
        else:
            needs_no_tests = is_intermediate and has_run_no_tests(gate_run)
        if needs_no_tests:
            return ToleratedFailures(("there are no tests yet",), covers_all_failures=True)
    if not (is_intermediate or run.settings.tolerate_failing_base) or gate_run.kind == "setup":
        return ToleratedFailures()
    if not (
        run.start_event.acceptance or file_types.has_tests(await context.store.list_files(run.start_event.base))
    ):
        return ToleratedFailures()
    base_runs = await run_full_gates(context, run.start_event.base)
    parent_tree_id = await context.store.get_tree_id(diff.base)
    if gate_run.failing:
        return await _find_preexisting_failures(
            run, context.bus.blobs, gate_run, base_runs, parent_tree_id, is_intermediate=is_intermediate
        )
    if is_intermediate and _has_always_failed(run, gate_run, base_runs, parent_tree_id):
        name = f"`{gate_run.command}` already failed on the base commit"
        return ToleratedFailures((name,), covers_all_failures=True)
    return ToleratedFailures()


def _has_always_failed(run: RunState, gate_run: GateRun, base_runs: list[GateRun], parent_tree_id: str) -> bool:
    """Return whether an exit-status-only command failed in `base_runs` and never passed on the parent."""
    if gate_run.test_results_blob:
        return False
    failed_on_base = any(
        base_run.command == gate_run.command and not base_run.passed and not base_run.test_results_blob
        for base_run in base_runs
    )
    passed_on_parent = any(
        parent_run.command == gate_run.command and parent_run.passed and parent_run.tree == parent_tree_id
        for parent_run in run.gate_runs.values()
    )
    return failed_on_base and not passed_on_parent


async def _find_preexisting_failures(
    run: RunState,
    blobs: BlobStore,
    gate_run: GateRun,
    base_runs: list[GateRun],
    parent_tree_id: str,
    *,
    is_intermediate: bool,
) -> ToleratedFailures:
    """Return the failing tests of `gate_run` that also failed in `base_runs`.

    An intermediate check excludes tests that passed on the parent tree. A final check excludes acceptance tests.
    """
    base_failures = set(list_tests_with_outcome(await load_outcomes(blobs, base_runs), "failed"))
    base_failures.discard(INCOMPLETE_REPORT_ID)
    failing_tests = list_tests_with_outcome(await load_outcomes(blobs, [gate_run]), "failed")
    if is_intermediate:
        # If a module failed to load on the base commit, all of its tests count as failed there.
        modules = [test_id for test_id in base_failures if "::" not in test_id]
        prefixes = tuple(module + separator for module in modules for separator in (".", "::"))
        base_failures |= {test_id for test_id in failing_tests if test_id.startswith(prefixes)}
        parent_outcomes = await load_outcomes(blobs, list_test_runs(run, parent_tree_id))
        base_failures -= set(list_tests_with_outcome(parent_outcomes, "passed"))
    else:
        sources = await read_acceptance_sources(blobs, run.start_event.acceptance)
        base_failures = {test_id for test_id in base_failures if not find_test_file(test_id, sources, sources)}
    tolerated_tests = tuple(test_id for test_id in failing_tests if test_id in base_failures)
    expected_statuses = {1, *(base_run.exit_status for base_run in base_runs if base_run.kind in TEST_GATE_KINDS)}
    covers_all_failures = len(tolerated_tests) == len(failing_tests) and gate_run.exit_status in expected_statuses
    return ToleratedFailures(tolerated_tests, covers_all_failures)
