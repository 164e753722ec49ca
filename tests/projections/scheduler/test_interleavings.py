"""Scheduler invariants under random plans, completion orders, failures, halts and resumes."""

from itertools import combinations

from hypothesis import given, settings, strategies
from pathspec import GitIgnoreSpec

from shipfold.events.results import BlockedResult, MergeResult
from shipfold.events.run import HaltRequested, RunResumed
from shipfold.projections.state.reservations import can_patterns_overlap
from tests.support.decider import FIX_VERDICT, DeciderHarness, make_failed_check, make_item
from tests.support.environment import PLAIN_WORKFLOW

FILES = ["a.py", "b.py", "a.md", "src/a.py", "src/b.ts", "src/deep/a.py", "docs/a.md", "docs/ab.md"]
PATTERNS = [*FILES, "src/", "src/*.py", "src/**/a.py", "docs/a*", "docs/*b.md", "*.py", "**/*.md", "src/deep"]
FAILING_RESULTS = {
    "build": BlockedResult(),
    "check": make_failed_check(),
    "judge": FIX_VERDICT,
    "deliver": make_failed_check(),
}


def match_files(patterns):
    return set(GitIgnoreSpec.from_lines(f"/{pattern}" for pattern in patterns).match_files(FILES))


@strategies.composite
def generate_plan(draw):
    """Draw up to eight items, each of which can depend on earlier items."""
    items = []
    for index in range(draw(strategies.integers(1, 8))):
        earlier_ids = [item.id for item in items]
        dependencies = draw(strategies.sets(strategies.sampled_from(earlier_ids), max_size=2)) if items else ()
        paths = draw(strategies.lists(strategies.sampled_from(PATTERNS), min_size=1, max_size=2))
        resources = draw(strategies.lists(strategies.sampled_from(["db", "browser"]), max_size=1))
        items.append(make_item(f"s{index}", *dependencies, paths=tuple(paths), resources=tuple(resources)))
    return items


def test_overlap_detection_has_no_false_negatives():
    overlapping_pairs = [
        (first, second)
        for first, second in combinations(PATTERNS, 2)
        if match_files([first]) & match_files([second])
    ]
    assert overlapping_pairs
    for first, second in overlapping_pairs:
        assert can_patterns_overlap(first, second)
        assert can_patterns_overlap(second, first)
    for first, second in [("src/*.py", "src/*.ts"), ("src/", "docs/"), ("[id].ts", "i.ts")]:
        assert not can_patterns_overlap(first, second)


@settings(derandomize=True, deadline=None, database=None, max_examples=150)
@given(
    generate_plan(),
    strategies.integers(1, 4),
    strategies.randoms(use_true_random=True),
    strategies.sampled_from([0, 0.1, 0.4]),
)
def test_reservations_are_disjoint_and_merges_are_gated_and_run_terminates(items, jobs, random, failure_rate):
    harness = DeciderHarness(PLAIN_WORKFLOW.read_text(), *items, jobs=jobs)
    run = harness.run
    trunk_head_at_request = {}
    remaining_halts = 2
    while run.state == "running" or (run.halt and run.halt.reason == "paused"):
        if run.state == "halted":
            harness.append_event(RunResumed("pool"))
            continue
        for first, second in combinations(run.reservations.active.values(), 2):
            assert not match_files(first.paths) & match_files(second.paths)
            assert not set(first.resources) & set(second.resources)
        assert len(run.reservations.active) <= jobs
        for request in run.task_requests:
            trunk_head_at_request.setdefault(request.task_id, run.trunk_head)
        if remaining_halts and not run.halt and random.random() < 0.02:
            remaining_halts -= 1
            harness.append_event(HaltRequested("paused"))
            continue

        active_requests = [request for request in run.task_requests if run.is_task_active(request)]
        task = run.open_tasks[random.choice(active_requests).task_id]
        assert not task.item_ids or f"slice/{task.item_ids[0]}" in run.reservations.active
        if task.stage.kind in FAILING_RESULTS and task.id != "baseline#1" and random.random() < failure_rate:
            result = FAILING_RESULTS[task.stage.kind]
        else:
            result = harness.make_passing_result(task)
        previous_trunk_head = run.trunk_head
        harness.finish_task(task.id, result)
        if run.trunk_head != previous_trunk_head:  # Only a merge that was gated on this head can move the trunk.
            assert isinstance(result, MergeResult)
            assert trunk_head_at_request[task.id] == previous_trunk_head
    assert run.state in (("delivered", "halted") if failure_rate else ("delivered",))
    assert not (run.halt and run.halt.is_bug)
