"""Matches detected changes to the checks against `changes_checks` declarations, and rejects undeclared ones."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from shipfold.actors.analysis import file_types
from shipfold.actors.analysis.detected_change import DetectedChange
from shipfold.actors.git.commit_store import CommitStore
from shipfold.events.results import BuildResult, PlanResult
from shipfold.events.run import TRUNK
from shipfold.events.value_objects import CheckChange, Item
from shipfold.projections.state.run import RunState, TaskState

MAX_LISTED_REJECTIONS = 30
MAX_HEADING_PATHS = 5
_PLAN_ONLY_MARKER = "(*)"


@dataclass(frozen=True)
class Declaration:
    """An entry of `changes_checks`, which permits changes to the files that match `pattern`."""

    pattern: str
    reason: str
    declared_by: Literal["plan", "implementer"]
    # If there is a plan, an implementer's declaration covers only checks that were written in this run.
    is_limited_to_new_checks: bool = False


async def classify_changes(
    store: CommitStore, run: RunState, task: TaskState, changes: list[DetectedChange]
) -> tuple[list[CheckChange], list[str]]:
    """Return the declared entries of `changes`, and a rejection message for each of the others."""
    if not changes:
        return [], []
    declarations = list(_iterate_declarations(run, task))
    acceptance_paths = {file.path for file in run.start_event.acceptance if not file.hidden}
    declared_changes = []
    rejections: list[str] = []
    for change in dict.fromkeys(changes):
        message = f"{change.path}: {change.description}"
        if change.path in acceptance_paths:
            rejections.append(f"{message}. This file is an acceptance test of the user: restore it.")
            continue
        matching = [entry for entry in declarations if file_types.matches_pattern(entry.pattern, change.path)]
        if all(entry.is_limited_to_new_checks for entry in matching):
            # Rejections past the limit are not listed, so their authorship is not looked up.
            is_listed = len(rejections) < MAX_LISTED_REJECTIONS
            if not (is_listed and await _is_authored_in_run(store, run.start_event.base, change)):
                rejections.append(f"{message} {_PLAN_ONLY_MARKER}" if _has_planned_item(task.items) else message)
                continue
        if matching:
            reason = matching[0].reason
            declared_changes.append(
                CheckChange(change.path, change.description, reason, matching[0].declared_by, task.work_branch)
            )
        else:
            rejections.append(message)
    return declared_changes, rejections


def format_rejection(rejections: list[str]) -> str:
    """Return the implementer's feedback for `rejections`, the messages from `classify_changes`."""
    lines = rejections[:MAX_LISTED_REJECTIONS]
    if len(rejections) > MAX_LISTED_REJECTIONS:
        lines.append(f"and {len(rejections) - MAX_LISTED_REJECTIONS} more")
    paths = list(dict.fromkeys(rejection.partition(": ")[0] for rejection in rejections))
    heading = f"Refused, because the change weakens the checks: {', '.join(paths[:MAX_HEADING_PATHS])}"
    text = "\n- ".join([heading, *lines])
    text += (
        "\nRevert these changes, and make the code pass the existing checks. If the spec requires such a change, "
        "declare it in `changes_checks` when you finish, and the verifier will review it."
    )
    if any(line.endswith(_PLAN_ONLY_MARKER) for line in lines):
        text += (
            f" Only the plan can allow the changes marked {_PLAN_ONLY_MARKER}: for those, call `blocked` with the "
            "file and the reason."
        )
    return text


async def _is_authored_in_run(store: CommitStore, base_commit: str, change: DetectedChange) -> bool:
    """Return whether the check that `change` affects was written after `base_commit`."""
    if change.is_authored_in_run is not None:
        return change.is_authored_in_run
    base_content = await store.read_file(base_commit, change.path)
    if base_content is not None:
        return bool(change.test_name) and change.test_name.encode() not in base_content
    # A new conftest or configuration file also affects the tests of the base commit.
    is_isolated = file_types.is_test(change.path) and "conftest" not in change.path
    return is_isolated or not file_types.has_tests(await store.list_files(base_commit))


def _has_planned_item(items: tuple[Item, ...]) -> bool:
    return any(item.paths or item.criteria for item in items)


def _iterate_declarations(run: RunState, task: TaskState) -> Iterator[Declaration]:
    """Yield the declarations for the work branch of `task`. The trunk includes every branch merged into it."""
    work_branches = {task.work_branch}
    if task.work_branch == TRUNK:
        work_branches.update(merge_task.work_branch for merge_task in run.merge_tasks if merge_task.work_branch)
    branch_tasks = [branch_task for branch_task in run.tasks.values() if branch_task.work_branch in work_branches]
    items = [item for branch_task in (task, *branch_tasks) for item in branch_task.items]
    if not _has_planned_item(task.items):
        items += [item for plan in run.documents.values() if isinstance(plan, PlanResult) for item in plan.items]
    for entry in dict.fromkeys(entry for item in items for entry in item.declared_check_changes):
        yield Declaration(*_parse_declaration(entry), "plan")
    for branch_task in reversed(branch_tasks):
        if isinstance(branch_task.result, BuildResult):
            for entry in branch_task.result.declared_check_changes:
                yield Declaration(*_parse_declaration(entry), "implementer", _has_planned_item(branch_task.items))


def _parse_declaration(entry: str) -> tuple[str, str]:
    """Split `path: reason` into its parts. The path may be quoted, and may be followed by `::test_name`."""
    pattern, _, reason = entry.partition(": ")
    pattern = pattern.strip("`'\" ")
    file_path = pattern.partition("::")[0]
    if file_types.is_code(file_path):
        pattern = file_path
    return pattern, reason.strip() or "no reason given"
