"""Decides when the scoped gates may replace the full test gates, and builds their environment variables."""

import re

from shipfold.actors.analysis import file_types
from shipfold.actors.analysis.result_formats import Outcomes, list_tests_with_outcome
from shipfold.actors.analysis.test_ids import find_test_file
from shipfold.actors.gates.gate_results import NOT_EXECUTABLE_STATUSES
from shipfold.actors.git.diff import Diff
from shipfold.events.limits import KIB
from shipfold.events.results import GateRun
from shipfold.events.settings import Gates

RUN_FULL_GATES_STATUS = 125  # A scoped command exits with this status to request the full gates.
MAX_CHANGED_PATHS_BYTES = 100 * KIB  # The size of $SHIPFOLD_CHANGED.
# Schemas, build tooling and design tokens can break tests that a selection by path would omit.
_GLOBAL_DEPENDENCY_PATH = re.compile(
    r"(^|/)(migrations?|schemas?|tokens)/|\.(sql|prisma|proto|graphql|gradle|mk)$"
    r"|(^|/)((design-)?tokens|schema|theme)\.\w+$|(^|/)(conftest\.py|Dockerfile|CMakeLists\.txt|pom\.xml|build\.rs)$"
)


def can_use_scoped_gates(gates: Gates, diff: Diff) -> bool:
    """Return whether `gates` has scoped commands and no path in `diff` requires the full gates."""
    if not gates.scoped or any(_requires_full_gates(gates, path) for path in diff.entries):
        return False
    return len(build_scope_variables(diff)["SHIPFOLD_CHANGED"].encode()) < MAX_CHANGED_PATHS_BYTES


def build_scope_variables(diff: Diff) -> dict[str, str]:
    """Return the environment variables that describe `diff` to a scoped command."""
    return {"SHIPFOLD_BASE": diff.base, "SHIPFOLD_CHANGED": "\n".join(diff.entries)}


def is_selection_insufficient(diff: Diff, scoped_runs: list[GateRun], outcomes: Outcomes | None) -> bool:
    """Return whether `scoped_runs` requested the full gates, selected no test, or omitted the tests in `diff`."""
    if any(gate_run.exit_status in (RUN_FULL_GATES_STATUS, *NOT_EXECUTABLE_STATUSES) for gate_run in scoped_runs):
        return True
    if outcomes is None or list_tests_with_outcome(outcomes, "failed"):
        return False
    passed_tests = list_tests_with_outcome(outcomes, "passed")
    if changed_test_paths := list(filter(file_types.is_test_code, diff.new_texts)):
        return not any(find_test_file(test_id, changed_test_paths, diff.new_texts) for test_id in passed_tests)
    return not passed_tests


def _requires_full_gates(gates: Gates, path: str) -> bool:
    if _GLOBAL_DEPENDENCY_PATH.search(path) or file_types.is_manifest(path):
        return True
    return any(file_types.matches_pattern(pattern, path) for pattern in gates.full_for)
