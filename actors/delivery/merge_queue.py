"""Merges a work branch into its trunk as one commit, if the merged tree passes the gates."""

from contextlib import suppress
from dataclasses import dataclass

from msgspec.structs import replace

from shipfold.actors.gates.pipeline import check_commit
from shipfold.actors.git.cli import GitCommandError, decode_output, decode_paths
from shipfold.actors.runtime.task_context import TaskContext
from shipfold.actors.workspace.workspace import open_workspace
from shipfold.events.results import BuildResult, CheckResult, MergeResult
from shipfold.events.run import TaskRequested
from shipfold.projections.state.run import RunState


@dataclass(frozen=True)
class TreeMerge:
    """The result of a three-way merge."""

    tree_id: str  # The files in `conflicting_paths` have conflict markers.
    conflicting_paths: list[str]


async def merge_work_branch(context: TaskContext) -> MergeResult | CheckResult:
    """Merge the requested commit into its trunk.

    After a conflict or a failed gate, return a CheckResult with the merged commit, for the implementer to repair.
    """
    request = context.request
    run = context.run
    trunk_head = run.work_branches[request.merge_target].head
    merge = await merge_trees(context, request.base, trunk_head, request.head)
    if merge.tree_id == await context.store.get_tree_id(trunk_head):
        return MergeResult(trunk_head, summary="there was nothing to merge")
    title = context.item.title if context.item else context.stage.description or run.start_event.spec.title
    build = _find_first_build(run, request.work_branch)
    message = f"{build.subject or ' '.join(title.split())}\n\n{build.summary}"
    commit = await context.store.create_commit(merge.tree_id, trunk_head, message, run.start_event.author)
    if merge.conflicting_paths:
        summary = (
            f"Other work was merged meanwhile, and conflicts with yours in: {', '.join(merge.conflicting_paths)}. "
            "The workspace now has both versions, with conflict markers. Preserve the behavior of each side."
        )
        return CheckResult(
            False,
            commit,
            failure_count=len(merge.conflicting_paths),
            summary=summary,
            head=commit,
            base=trunk_head,
        )
    check_result = await check_commit(context, trunk_head, commit, scoped=True)
    if check_result.passed or run.has_accepted_issues(context.task.item_ids):
        return MergeResult(commit, summary=check_result.summary)
    summary = (
        f"Your work is now combined with what was merged meanwhile, and together they fail. {check_result.summary}"
    )
    return replace(check_result, summary=summary, head=commit, base=trunk_head)


async def merge_trees(context: TaskContext, base: str, ours: str, theirs: str) -> TreeMerge:
    """Merge the commits `ours` and `theirs`, with `base` as their merge base."""
    store = context.store
    if base == ours:
        return TreeMerge(await store.get_tree_id(theirs), [])
    await store.fetch_commits(base, ours, theirs)
    # `write-tree` fails if both sides changed one file, and only that case requires a work tree.
    with suppress(GitCommandError):
        async with store.open_temporary_index() as run_git:
            await run_git("read-tree", "-i", "-m", "--aggressive", base, ours, theirs)
            return TreeMerge(decode_output(await run_git("write-tree")), [])
    async with open_workspace(context, ours, "gate") as workspace:
        await workspace.run_git("update-index", "-q", "--refresh")
        await workspace.run_git(
            "-c", "merge.conflictStyle=diff3", "merge-recursive", base, "--", ours, theirs, allowed_statuses=(0, 1)
        )
        unmerged_paths = decode_paths(
            await workspace.run_git("diff-files", "-z", "--name-only", "--diff-filter=U")
        )
        # Unlike a scan, the index has the files of each side, even those that the other side ignores.
        await workspace.run_git("add", "--update")
        return TreeMerge(decode_output(await workspace.run_git("write-tree")), list(dict.fromkeys(unmerged_paths)))


def _find_first_build(run: RunState, work_branch: str) -> BuildResult:
    """Return the result of the first build task on `work_branch`, or an empty one if there is none."""
    for task in run.tasks.values():
        is_on_branch = isinstance(task.request, TaskRequested) and task.request.work_branch == work_branch
        if is_on_branch and isinstance(task.result, BuildResult):
            return task.result
    return BuildResult()
