"""Verifies that the gates executed the user's acceptance tests. GateRunner restores those before each gate."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from shipfold.actors.analysis import file_types
from shipfold.actors.analysis.result_formats import list_tests_with_outcome
from shipfold.actors.analysis.test_ids import find_test_file, strip_test_parameters
from shipfold.actors.analysis.test_parser import Definition, parse_test_file
from shipfold.actors.gates.acceptance_canary import is_loaded_by_gates
from shipfold.actors.gates.gate_results import TEST_GATE_KINDS, load_outcomes
from shipfold.actors.runtime.task_context import TaskContext
from shipfold.bus.blobs import BlobStore
from shipfold.events.results import HIDDEN_TESTS_GATE_KIND, GateRun
from shipfold.events.value_objects import AcceptanceFile


async def read_acceptance_sources(blobs: BlobStore, files: Iterable[AcceptanceFile]) -> dict[str, str]:
    """Return the text of each of `files` by path."""
    return {file.path: (await blobs.read_blob(file.blob)).decode("utf-8-sig", "replace") for file in files}


async def list_unexecuted_acceptance_tests(context: TaskContext, gate_runs: list[GateRun]) -> list[str]:
    """Return an error message for each acceptance test or file that `gate_runs` skipped or did not run."""
    sources = await read_acceptance_sources(context.bus.blobs, context.run.start_event.acceptance)
    if not sources:
        return []
    outcomes = await load_outcomes(context.bus.blobs, gate_runs)
    test_runs = [gate_run for gate_run in gate_runs if gate_run.kind in TEST_GATE_KINDS]
    test_runs = [gate_run for gate_run in test_runs if gate_run.kind == HIDDEN_TESTS_GATE_KIND] or test_runs
    errors = [
        f"{strip_test_parameters(test_id)} was skipped"
        for test_id in list_tests_with_outcome(outcomes, "skipped")
        if find_test_file(test_id, sources, sources)
    ]
    reported_names: dict[str, set[str]] = {}
    for test_id in outcomes or ():
        if path := find_test_file(test_id, sources, sources):
            reported_names.setdefault(path, set()).add(strip_test_parameters(test_id).split("::")[-1])
    has_per_test_results = all(gate_run.test_results_blob for gate_run in test_runs)
    unreported_paths = []
    for path in _list_test_files(sources):
        tests = _list_tests(path, sources[path])
        if path in reported_names:
            missing_names = _list_static_names(path, tests) - reported_names[path]
            errors += [f"{name} in {path} did not run" for name in sorted(missing_names)]
        elif tests and file_types.has_reporting_runner(path) and has_per_test_results:
            errors.append(f"no test in {path} ran")
        else:
            unreported_paths.append(path)
    if errors:
        return list(dict.fromkeys(errors))
    if reported_names or unreported_paths:
        return await _list_unloaded_files(context, test_runs, unreported_paths)
    # No file is recognizable as a test, as with tables of cases, so loading any of them is sufficient.
    if await is_loaded_by_gates(context, test_runs, list(sources)):
        return []
    return [f"no test command loads any of {', '.join(sources)}"]


async def list_unloaded_hidden_files(context: TaskContext, gate_runs: list[GateRun]) -> list[str]:
    """Return an error message for each hidden test file that passing, exit-status-only `gate_runs` ignore."""
    files = context.run.start_event.acceptance
    test_runs = [gate_run for gate_run in gate_runs if gate_run.kind in TEST_GATE_KINDS]
    if not any(file.hidden for file in files):
        return []
    if not test_runs or any(gate_run.test_results_blob or not gate_run.passed for gate_run in test_runs):
        return []
    sources = await read_acceptance_sources(context.bus.blobs, files)
    return await _list_unloaded_files(context, test_runs, _list_test_files(sources))


async def _list_unloaded_files(context: TaskContext, test_runs: list[GateRun], paths: list[str]) -> list[str]:
    return [
        f"no test command loads {path}"
        for path in paths
        if not await is_loaded_by_gates(context, test_runs, [path])
    ]


def _list_test_files(sources: dict[str, str]) -> list[str]:
    """Return the paths that define tests or are named as test files, which excludes helpers and data."""
    test_paths = []
    for path, source in sources.items():
        file_name = PurePosixPath(path).name
        has_test_name = file_types.is_test_code(file_name) and file_name != "conftest.py"
        if _list_tests(path, source) or (has_test_name and not _is_helper_module(path, source)):
            test_paths.append(path)
    return test_paths


def _is_helper_module(path: str, source: str) -> bool:
    """Return whether a file that has no test only defines functions, as `test_utils.py` does."""
    parsed_file = parse_test_file(path, source)
    if parsed_file is None or not parsed_file.definitions:
        return False
    return not any(statement.has_assertion for statement in parsed_file.other_statements)


def _list_tests(path: str, source: str) -> list[Definition]:
    parsed_file = parse_test_file(path, source)
    definitions = parsed_file.definitions if parsed_file else []
    return [definition for definition in definitions if definition.is_test and not _is_fixture(definition)]


def _is_fixture(definition: Definition) -> bool:
    return any("fixture" in statement.tokens[:4] for statement in definition.statements)


def _list_static_names(path: str, tests: list[Definition]) -> set[str]:
    """Return the names under which `tests` must be reported. JavaScript titles can be computed, so have none."""
    if not path.endswith((".py", ".go")):
        return set()
    return {test.name for test in tests if re.match(r"test_|Test", test.name) and not _is_generated(test)}


def _is_generated(test: Definition) -> bool:
    """Return whether a decorator may replace `test` with tests of other names, as `parameterized.expand` does."""
    return any(statement.tokens[0] == "@" and "mark" not in statement.tokens for statement in test.statements)
