"""Validates a planner's criteria, gates and items before any build task starts."""

import re
from collections import Counter
from graphlib import CycleError, TopologicalSorter

from shipfold.actors.analysis import file_types
from shipfold.events.limits import MAX_PLAN_ITEMS
from shipfold.events.results import PlannerResult, PlanResult
from shipfold.events.value_objects import Item
from shipfold.projections.scheduler.priority import build_dependency_graph
from shipfold.projections.state.run import RunState, TaskState

PLANNED_TEST_ID = r"(?:UT|IT|E2E|SEC)-\d+"
# An entry of `Item.tests`. Group 1 is its id, and group 2 is its description.
PLANNED_TEST_ENTRY = re.compile(rf"\W*({PLANNED_TEST_ID})\b[\s*:.)\]\u2013\u2014-]*(\S.*)", re.DOTALL)


def must_propose_criteria(run: RunState, task: TaskState) -> bool:
    """Return whether `task` must write the criteria. A step may revise its own until the first build starts."""
    has_fixed_criteria = any(
        run.has_build_started or run.criterion_sources.get(criterion.id) != task.step
        for criterion in run.get_task_criteria(task)
    )
    return task.stage.proposes_criteria and not has_fixed_criteria


def must_propose_gates(run: RunState, task: TaskState) -> bool:
    """Return whether `task` must propose gates, because neither the user nor a started build has fixed them."""
    has_fixed_gates = run.settings.gates.test or (run.has_build_started and run.gates.test)
    return task.stage.proposes_gates and not has_fixed_gates


def validate_proposal(run: RunState, task: TaskState, proposal: PlannerResult) -> list[str]:
    """Return the errors in the criteria and gates of `proposal`."""
    if must_propose_criteria(run, task) and not proposal.criteria:
        return ["`criteria` is empty: give at least one criterion."]
    if proposal.gates and (message := proposal.gates.describe_blank_command()):
        return [f"{message}."]
    id_counts = Counter(criterion.id for criterion in proposal.criteria)
    for criterion_id in run.criteria:
        if criterion_id in id_counts and run.criterion_sources.get(criterion_id) != task.step:
            id_counts[criterion_id] += 1
    return [f"Duplicate criterion id: {criterion_id}." for criterion_id, count in id_counts.items() if count > 1]


def validate_plan(run: RunState, task: TaskState, plan: PlanResult) -> list[str]:
    """Return the errors in the item ids, dependencies, paths and criteria of `plan`."""
    merged_items = [merge_task.items[-1] for merge_task in run.merge_tasks if merge_task.items]
    if not (plan.items or merged_items):
        return [f"`items` is empty: a plan has from 1 to {MAX_PLAN_ITEMS} items."]
    errors = _validate_items(plan.items, merged_items)
    criterion_ids = [criterion.id for criterion in plan.criteria or run.get_task_criteria(task)]
    valid_ids = {*criterion_ids, *run.criteria}
    referenced_ids = dict.fromkeys(criterion_id for item in plan.items for criterion_id in item.criteria)
    errors += [
        f"Unknown criterion id: {criterion_id}."
        for criterion_id in referenced_ids
        if criterion_id not in valid_ids
    ]
    if task.stage.plan_options.covers_all_criteria:
        errors += _validate_ownership(plan.items, merged_items, criterion_ids)
    if task.stage.plan_options.requires_item_tests:
        errors += validate_slices(plan.items)
    return errors


def validate_slices(items: tuple[Item, ...]) -> list[str]:
    """Return an error for each of `items` that lacks `out_of_scope` or identified tests, or that is only tests."""
    errors = []
    for item in items:
        test_ids = {match[1] for match in map(PLANNED_TEST_ENTRY.match, item.tests) if match}
        if not item.out_of_scope.strip():
            errors.append(f"{item.id} must say what is `out_of_scope`.")
        if not (item.tests or {"docs", "refactor"}.intersection(item.tags)):
            errors.append(f"{item.id} lists no `tests`.")
        if len(test_ids) < len(item.tests):
            errors.append(
                f"Start each entry in `tests` of {item.id} with a unique id: UT-1, IT-1, E2E-1 or SEC-1."
            )
        code_dependencies = [
            other.id for other in items if other.id in item.dependencies and not _has_only_tests(other)
        ]
        if code_dependencies and _has_only_tests(item):
            errors.append(
                f"{item.id} is only tests. Move them to the slice under test, such as {code_dependencies[-1]}."
            )
    return errors


def _validate_items(items: tuple[Item, ...], merged_items: list[Item]) -> list[str]:
    """Return errors for duplicate ids, unknown or cyclic dependencies, and paths outside the project."""
    id_counts = Counter(item.id for item in items)
    valid_ids = {*id_counts, *(item.id for item in merged_items)}
    errors = [f"Duplicate item id: {item_id}." for item_id, count in id_counts.items() if count > 1]
    for item in items:
        errors += [
            f"{item.id} needs {dependency}, which is not an item id."
            for dependency in item.dependencies
            if dependency not in valid_ids
        ]
        errors += [
            f"{item.id} has the path {path!r}; paths must be relative to the project root and inside it."
            for path in item.paths
            if not path or path.startswith(("/", "~")) or ".." in path.split("/")
        ]
    try:
        TopologicalSorter(build_dependency_graph(items)).prepare()
    except CycleError as error:
        errors.append(f"These items form a dependency cycle: {' -> '.join(error.args[1])}.")
    return errors


def _validate_ownership(items: tuple[Item, ...], merged_items: list[Item], criterion_ids: list[str]) -> list[str]:
    """Return errors unless each unmerged criterion belongs to exactly one of `items`, and every item has paths."""
    owner_counts = Counter(criterion_id for item in items for criterion_id in set(item.criteria))
    merged_ids = {criterion_id for item in merged_items for criterion_id in item.criteria}
    errors = [
        f"No item owns the criterion {criterion_id}."
        for criterion_id in criterion_ids
        if criterion_id not in owner_counts and criterion_id not in merged_ids
    ]
    errors += [
        f"{criterion_id} has {count} owners; assign it only to the item that completes it."
        for criterion_id, count in owner_counts.items()
        if count > 1
    ]
    return errors + [f"{item.id} lists no `paths`." for item in items if not item.paths]


def _has_only_tests(item: Item) -> bool:
    return bool(item.paths) and all(map(file_types.is_test, item.paths))
