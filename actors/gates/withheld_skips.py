"""Finds tests that are skipped only because the sandbox withholds a variable of the user's shell.

A variable is a candidate if the project's source names it. The test command then runs again with a placeholder
value, never with the real one, and the variable is reported only if that changes which tests are skipped.
"""

import os
import re

from shipfold.actors.analysis import file_types
from shipfold.actors.analysis.result_formats import list_tests_with_outcome
from shipfold.actors.analysis.test_ids import list_distinct_tests
from shipfold.actors.gates.gate_results import list_runs_with_possible_skips, load_outcomes
from shipfold.actors.gates.runner import get_probe_timeout, open_gate_runner
from shipfold.actors.gates.setting_flags import format_allow_skips_flag, format_set_flag
from shipfold.actors.git.commit_store import CommitStore
from shipfold.actors.git.diff import read_text
from shipfold.actors.git.grep import find_matching_files
from shipfold.actors.runtime.task_context import TaskContext
from shipfold.actors.workspace import environment
from shipfold.events.results import GateRun

PLACEHOLDER = "/nonexistent/shipfold-placeholder"  # Not a valid host name or URL, so it addresses no service.
MAX_SINGLE_VARIABLE_RUNS = 6
MAX_LISTED_TESTS = 5
SKIP_CONTEXT_CHARACTERS = 160
_TRUE_VALUES = {"1", "true", "yes", "on"}
_FALSE_VALUES = {"", "0", "false", "no", "off"}
# These describe the shell session or configure the interpreter. They are not inputs of a project's tests.
_SESSION_VARIABLE = re.compile(
    r"_|SHELL|SHLVL|(OLD)?PWD|(COLOR)?TERM|TERM_\w+|HOSTNAME|VIRTUAL_ENV|NODE_(OPTIONS|PATH)"
    r"|(SHIPFOLD_|PYTEST_|PYTHON|LD_|DYLD_|XDG_|BASH)\w*"
)
_SKIP_CALL = re.compile(r"\b(skip\w*|Skip\w*|runIf|assume\w+|EnabledIf\w+)\s*[(:]|^\s*skip\b", re.MULTILINE)

type VariableReferences = dict[str, list[str]]  # By variable name, the paths that contain it.


async def explain_withheld_skips(context: TaskContext, commit: str, gate_runs: list[GateRun]) -> str:
    """Return a halt reason with both ways to continue, or "" if no withheld variable causes a skip."""
    gate_runs = list_runs_with_possible_skips(gate_runs)
    if not gate_runs:
        return ""
    candidates = await _find_variable_references(context.store, commit, _find_withheld_names(context))
    if not candidates:
        return ""
    tests_by_variable: dict[str, list[str]] = {}
    for gate_run in gate_runs:
        if gate_run.test_results_blob:
            tests_by_variable |= await _find_skips_by_running(context, commit, gate_run, candidates)
        else:
            tests_by_variable |= await _find_skips_in_source(context.store, commit, candidates)
    if not tests_by_variable:
        return ""
    grant_flag = format_set_flag("sandbox.env", tests_by_variable)
    return "\n".join(
        [
            "Tests are skipped because the sandbox withholds variables that your shell has:",
            *(f"- {name}: {', '.join(tests[:MAX_LISTED_TESTS])}" for name, tests in tests_by_variable.items()),
            f"To run them, grant the variables, which agents' commands can then use too: {grant_flag}",
            f"To continue without these tests: {format_allow_skips_flag(context.run.settings, tests_by_variable)}",
        ]
    )


def _find_withheld_names(context: TaskContext) -> set[str]:
    """Return the names of this process's environment variables that a gate command does not receive."""
    workspace_paths = environment.build_workspace_paths(
        context.run.start_event.repo, context.run_directory / "no-workspace"
    )
    visible_variables = environment.build_variables(context.host_settings.sandbox, workspace_paths)
    ignored_names = {*visible_variables, *context.port_variables, *context.run.settings.allow_skips_without}
    for service in context.run.settings.services.values():
        ignored_names.update(service.env)
    return {
        name
        for name, value in os.environ.items()
        if name.isidentifier()
        and value.lower() not in _FALSE_VALUES
        and name not in ignored_names
        and not _SESSION_VARIABLE.fullmatch(name)
    }


async def _find_variable_references(store: CommitStore, commit: str, names: set[str]) -> VariableReferences:
    """Return the source files and manifests in `commit` that contain each of `names`."""
    if not names:
        return {}
    references: VariableReferences = {}
    for path in await find_matching_files(store, commit, sorted(names), "-Iw"):
        if file_types.is_code(path) or file_types.is_manifest(path):
            for name in sorted(names.intersection(re.findall(r"\w+", await read_text(store, commit, path)))):
                references.setdefault(name, []).append(path)
    return references


async def _find_skips_by_running(
    context: TaskContext, commit: str, gate_run: GateRun, candidates: VariableReferences
) -> dict[str, list[str]]:
    """Return the affected tests by variable. If no test is affected, this takes a single run."""
    affected_tests = await _run_with_placeholders(context, commit, gate_run, candidates)
    if not affected_tests:
        return {}
    tests_by_variable = {}
    if 1 < len(candidates) <= MAX_SINGLE_VARIABLE_RUNS:
        for name, source_paths in candidates.items():
            if tests := await _run_with_placeholders(context, commit, gate_run, {name: source_paths}):
                tests_by_variable[name] = tests
    # A test can need several variables together.
    return tests_by_variable or dict.fromkeys(candidates, affected_tests)


async def _run_with_placeholders(
    context: TaskContext, commit: str, gate_run: GateRun, candidates: VariableReferences
) -> list[str]:
    """Return the skipped tests of `gate_run` that depend on `candidates`."""
    async with open_gate_runner(context, commit) as runner:
        runner.records_runs = False
        runner.test_timeout_seconds = get_probe_timeout(context.run.settings, [gate_run])
        runner.extra_variables = {name: _get_placeholder(os.environ[name]) for name in candidates}
        probe = await runner.run_gate(gate_run.kind, gate_run.command)
    probe_outcomes = await load_outcomes(context.bus.blobs, [probe]) or {}
    marker_pattern = re.compile("|".join([re.escape(PLACEHOLDER), *(rf"\b{name}\b" for name in candidates)]))
    is_read_by_tests = any(file_types.is_test(path) for paths in candidates.values() for path in paths)
    affected_tests = []
    for test_id in list_tests_with_outcome(await load_outcomes(context.bus.blobs, [gate_run]), "skipped"):
        match probe_outcomes.get(test_id):
            case "skipped":  # The test can reject the placeholder, as when it tries to connect.
                is_affected = bool(marker_pattern.search(runner.skip_reasons.get(test_id, "")))
            case None:  # A skipped module was loaded this time, or the placeholder crashed the command.
                is_affected = is_read_by_tests and probe.exit_status is not None
            case _:
                is_affected = True
        if is_affected:
            affected_tests.append(test_id)
    return list_distinct_tests(affected_tests)


def _get_placeholder(value: str) -> str:
    """Return a substitute for `value`. A boolean is kept: it is not a secret, and tests compare it."""
    if value.lower() in _TRUE_VALUES:
        return value
    return "1" if value.isdigit() else PLACEHOLDER


async def _find_skips_in_source(
    store: CommitStore, commit: str, candidates: VariableReferences
) -> dict[str, list[str]]:
    """Return, by variable, the test files that name it near a skip. This needs no per-test results."""
    paths_by_variable: dict[str, list[str]] = {}
    for name, source_paths in candidates.items():
        for path in filter(file_types.is_test, source_paths):
            source = await read_text(store, commit, path)
            for match in re.finditer(rf"\b{name}\b", source):
                start = max(0, match.start() - SKIP_CONTEXT_CHARACTERS)
                if _SKIP_CALL.search(source, start, match.end() + SKIP_CONTEXT_CHARACTERS):
                    paths_by_variable.setdefault(name, []).append(path)
                    break
    return paths_by_variable
