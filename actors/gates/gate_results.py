"""Queries and formats recorded gate runs."""

from collections.abc import Iterable

import msgspec

from shipfold.actors.analysis.result_formats import Outcomes, merge_outcome
from shipfold.actors.analysis.test_ids import list_distinct_tests
from shipfold.actors.sandbox.command import truncate_middle
from shipfold.bus.blobs import BlobStore
from shipfold.events.results import HIDDEN_TESTS_GATE_KIND, GateRun
from shipfold.projections.state.run import RunState

FULL_GATE_KINDS = ("test", "browser")
TEST_GATE_KINDS = (*FULL_GATE_KINDS, "scoped", HIDDEN_TESTS_GATE_KIND)
NOT_EXECUTABLE_STATUSES = (126, 127)  # The shell's exit statuses for a non-executable or missing command.
MAX_NAMED_FAILURES = 50
MAX_FAILURE_OUTPUT_CHARACTERS = 8000


def has_run_no_tests(gate_run: GateRun) -> bool:
    """Return whether `gate_run` has per-test results in which no test passed or failed."""
    counts = gate_run.counts
    return bool(gate_run.test_results_blob) and not counts.get("passed") and not counts.get("failed")


def list_test_runs(run: RunState, tree_id: str) -> list[GateRun]:
    """Return the latest run on `tree_id` of each test command that `run` currently has."""
    commands = {*run.gates.test, *run.gates.scoped, *run.gates.browser}
    return [
        gate_run
        for gate_run in run.gate_runs.values()
        if gate_run.tree == tree_id and gate_run.kind in TEST_GATE_KINDS and gate_run.command in commands
    ]


def list_runs_with_possible_skips(gate_runs: Iterable[GateRun]) -> list[GateRun]:
    """Return the full test runs in `gate_runs` that skipped a test or reported only an exit status."""
    full_runs = (gate_run for gate_run in gate_runs if gate_run.kind in FULL_GATE_KINDS)
    return [gate_run for gate_run in full_runs if gate_run.counts.get("skipped") or not gate_run.test_results_blob]


async def load_outcomes(blobs: BlobStore, gate_runs: Iterable[GateRun]) -> Outcomes | None:
    """Return the merged per-test outcomes of `gate_runs`, or None if none has per-test results."""
    blob_names = [gate_run.test_results_blob for gate_run in gate_runs if gate_run.test_results_blob]
    if not blob_names:
        return None
    outcomes: Outcomes = {}
    for blob_name in blob_names:
        stored_outcomes = msgspec.json.decode(await blobs.read_blob(blob_name), type=Outcomes)
        for test_id, outcome in stored_outcomes.items():
            merge_outcome(outcomes, test_id, outcome)
    return outcomes


async def read_gate_output(blobs: BlobStore, gate_run: GateRun) -> str:
    return (await blobs.read_blob(gate_run.output_blob)).decode(errors="replace")


async def format_gate_failure(blobs: BlobStore, gate_run: GateRun) -> str:
    """Return the feedback for the failed `gate_run`: its failing tests, its command and its output."""
    failing_tests = [test_id for test_id in gate_run.failing if test_id not in gate_run.tolerated]
    if gate_run.kind == HIDDEN_TESTS_GATE_KIND:
        # The output and the parameters in test ids would reveal the hidden tests.
        heading = "The user's hidden acceptance tests failed. Reread the spec to find the missing behaviour."
        return "\n- ".join([heading, *list_distinct_tests(failing_tests)])
    summary = "\n- ".join([f"The {gate_run.kind} gate failed on a clean checkout.", *failing_tests])
    output = truncate_middle(await read_gate_output(blobs, gate_run), MAX_FAILURE_OUTPUT_CHARACTERS)
    return f"{summary}\n$ {gate_run.command}\n{output}"
