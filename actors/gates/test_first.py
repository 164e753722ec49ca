"""Enforces `test_first`: a test is written before the code, and it fails on the previous code."""

from shipfold.actors.analysis import file_types
from shipfold.actors.gates.new_test_checks import has_preexisting_target_tests, passes_without_code
from shipfold.actors.git.diff import read_diff
from shipfold.actors.runtime.task_context import TaskContext
from shipfold.actors.workspace.workspace import Workspace

INLINE_TEST_SUFFIXES = (".rs", ".zig")  # Languages that keep tests in the same file as the code.


async def is_edit_before_test(context: TaskContext, workspace: Workspace, path: str) -> bool:
    """Return whether editing `path` is not allowed yet, because no test in `workspace` has changed."""
    if not await _requires_test_first(context, [path]):
        return False
    head_tree_id = await context.store.get_tree_id(context.request.head)
    changed_paths = await context.store.diff_trees(head_tree_id, await workspace.write_tree())
    return not any(map(file_types.is_test, changed_paths))


async def validate_test_first(context: TaskContext, commit: str, changed_paths: list[str]) -> list[str]:
    """Return an error unless `commit` has a test that fails without its code.

    Unlike `is_edit_before_test`, this also covers files written by shell commands or by an external agent.
    """
    if not await _requires_test_first(context, changed_paths):
        return []
    if not any(map(file_types.is_test, changed_paths)):
        return ["You changed production code but no test. Add a test that fails without your change."]
    if await passes_without_code(context, await read_diff(context.store, context.request.head, commit)):
        return [
            "Your tests pass without your change to the code, so they would not have failed first. Add a test "
            "that fails without it. If the criterion was already met, revert the code change and keep the test."
        ]
    return []


async def _requires_test_first(context: TaskContext, changed_paths: list[str]) -> bool:
    """Return whether the test-first rule applies to a change of `changed_paths` in this task."""
    code_paths = list(filter(file_types.is_production_code, changed_paths))
    if not (context.stage.build_options.test_first and code_paths):
        return False
    if any(path.endswith(INLINE_TEST_SUFFIXES) for path in code_paths):
        return False
    if has_preexisting_target_tests(context.run) or any("refactor" in item.tags for item in context.task.items):
        return False
    # Without an existing test file, the project's naming convention for tests may be unrecognized.
    return file_types.has_tests(await context.store.list_files(context.request.head))
