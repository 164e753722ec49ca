"""Seeded fault injection. `benchmarks/run simulation --replay SEED` prints every event of a failing seed."""

import pytest

from shipfold.actors.runtime.task_context import TaskContext
from shipfold.ops.workflows import loader
from tests.simulation.invariants import NO_DUPLICATE_WORK
from tests.simulation.runner import run_simulation

SEED_COUNT = 200
SEEDS_PER_TEST = 50
EXPECTED_FAULTS = {
    "duplicate",
    "late",
    "lost ack",
    "lost answer",
    "conflict",
    "freeze",
    "crash before an append",
    "crash after an append",
}


def find_first_violation(**options):
    """Return the first violation of the first seed that has any, or an empty string."""
    for seed in range(SEED_COUNT):
        if violations := run_simulation(seed, **options).violations:
            return violations[0]
    return ""


@pytest.mark.parametrize("first_seed", range(0, SEED_COUNT, SEEDS_PER_TEST))
def test_faults_violate_no_invariant(first_seed):
    results = {seed: run_simulation(seed) for seed in range(first_seed, first_seed + SEEDS_PER_TEST)}
    assert {seed: result.violations[0] for seed, result in results.items() if result.violations} == {}
    delivered_workflows = {result.workflow_name for result in results.values() if result.state == "delivered"}
    assert delivered_workflows == set(loader.list_builtin_workflows())
    injected_faults = {fault for result in results.values() for fault in result.fault_counts}
    assert injected_faults >= EXPECTED_FAULTS


def test_seed_replays_deterministically():
    traces = [run_simulation(seed).trace for seed in range(4)]
    assert [run_simulation(seed).trace for seed in range(4)] == traces
    assert traces[0] != traces[1]


def test_simulation_detects_missing_version_check():
    assert "has forked" in find_first_violation(check_versions=False)


def test_simulation_detects_missing_claim_check(monkeypatch):
    monkeypatch.setattr(TaskContext, "check_claim", lambda _: None)
    assert find_first_violation().startswith(NO_DUPLICATE_WORK)
