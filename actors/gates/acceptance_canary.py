"""Checks that a command which does not report an acceptance file's tests at least loads that file.

The file is replaced by a canary that fails when it is loaded. A command that still passes never loads it.
"""

from pathlib import PurePosixPath

from msgspec.structs import replace

from shipfold.actors.gates.runner import get_probe_timeout, open_gate_runner
from shipfold.actors.runtime.task_context import TaskContext
from shipfold.events.results import CANARY_GATE_KIND, HIDDEN_TESTS_GATE_KIND, GateRun
from shipfold.events.run import GateRan
from shipfold.events.value_objects import compute_digest

_JAVASCRIPT_SUFFIXES = (".js", ".jsx", ".mjs", ".cjs", ".ts", ".tsx", ".mts", ".cts")
# Canaries are valid source where possible, so that a linter or a type checker in the command accepts them.
_CANARIES = {
    ".py": b'raise RuntimeError("canary")\n',
    ".rb": b'raise "canary"\n',
    ".sh": b"#!/bin/sh\nexit 1\n",
    **dict.fromkeys(_JAVASCRIPT_SUFFIXES, b'throw new Error("canary");\n'),
}
_SYNTAX_ERROR_CANARY = b'canary ) } " (\n'


async def is_loaded_by_gates(context: TaskContext, gate_runs: list[GateRun], paths: list[str]) -> bool:
    """Return whether any passing command in `gate_runs` fails once the files `paths` are replaced by canaries."""
    for gate_run in gate_runs:
        if not gate_run.passed:
            continue
        cache_key = compute_digest(CANARY_GATE_KIND, gate_run.key, *paths)
        probe = context.run.gate_runs.get(cache_key)
        if probe is None or not (probe.passed or probe.epoch == context.run.epoch):
            probe = await _run_canary_probe(context, gate_run, paths, cache_key)
        if probe.passed:
            return True
    return False


async def _run_canary_probe(
    context: TaskContext, reference_run: GateRun, paths: list[str], cache_key: str
) -> GateRun:
    """Repeat `reference_run` with canaries at `paths`. Record and return a run that passes if that fails."""
    async with open_gate_runner(context, reference_run.commit) as runner:
        runner.records_runs = False
        runner.test_timeout_seconds = get_probe_timeout(context.run.settings, [reference_run])
        runner.acceptance_overrides = {
            path: _CANARIES.get(PurePosixPath(path).suffix, _SYNTAX_ERROR_CANARY) for path in paths
        }
        result = await runner.run_gate(HIDDEN_TESTS_GATE_KIND, reference_run.command)
    # A timeout or a failed setup does not show that the file was loaded.
    is_detected = result.kind == HIDDEN_TESTS_GATE_KIND and result.exit_status is not None and not result.passed
    # The command's output is not stored, because it can quote the other hidden tests.
    output_blob = await context.store_text(
        f"With canaries in {', '.join(paths)}: exit status {result.exit_status}"
    )
    probe = replace(
        result,
        key=cache_key,
        kind=CANARY_GATE_KIND,
        passed=is_detected,
        output_blob=output_blob,
        failing=tuple(paths),
        test_results_blob="",
        counts={},
        flaky=(),
        attempt_count=1,
    )
    await context.append_run_event(GateRan(context.task.id, probe))
    return probe
