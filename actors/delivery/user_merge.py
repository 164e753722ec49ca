"""Prepares the merge of a delivered branch that the user has changed. The user's commits are never rewritten."""

from pathlib import Path

from shipfold.actors.delivery.commit_messages import find_message_editor, get_squash_subject
from shipfold.actors.delivery.delivered_branch import run_gates_on_user_commit
from shipfold.actors.delivery.merge_queue import merge_trees
from shipfold.actors.git import repository
from shipfold.actors.git.cli import decode_output, run_git
from shipfold.actors.git.signing import recreate_commit
from shipfold.actors.runtime.task_context import TaskContext
from shipfold.events.errors import HaltError
from shipfold.events.results import PublicationResult
from shipfold.projections.markup import neutralize_commit_message
from shipfold.projections.state.run import RunState


async def prepare_user_merge(
    context: TaskContext, repo: Path, source: str, target: str, target_branch: str, *, squash: bool
) -> PublicationResult:
    """Return the gated commit in `repo` that merges `source` into `target`, the tip of `target_branch`."""
    if not squash and await repository.contains_commit(repo, source, target):
        commit = source
    else:
        commit = await _create_merge_commit(context, repo, source, target, target_branch, squash=squash)
    if commit == target:
        return PublicationResult(commit)
    return PublicationResult(commit, gates=await run_gates_on_user_commit(context, repo, commit, "merged"))


async def _create_merge_commit(
    context: TaskContext, repo: Path, source: str, target: str, target_branch: str, *, squash: bool
) -> str:
    """Create the merge commit in `repo`, or return `target` if it would be empty. Raise HaltError on conflict."""
    run = context.run
    store = context.store
    assert run.delivery
    merge_base = await _find_merge_base(run, repo, source, target)
    for commit in {merge_base, target, source}:
        await store.import_commit(repo, commit)
    merge = await merge_trees(context, merge_base, target, source)
    if merge.conflicting_paths:
        raise HaltError(
            f"{target_branch} conflicts with {run.delivery.branch} in {', '.join(merge.conflicting_paths)}. "
            "Nothing was merged: resolve it with git"
        )
    if merge.tree_id == await store.get_tree_id(target):
        return target
    log = await run_git(repo, "log", "--reverse", "--format=- %s", f"{merge_base}..{source}", f"^{target}")
    subject = get_squash_subject(run) if squash else f"Merge branch '{run.delivery.branch}'"
    message = f"{subject}\n\n{decode_output(log)}"
    commit = await store.create_commit(merge.tree_id, target, message, run.start_event.author)
    # Both sides come from `repo`, so their files are already filtered.
    await repository.copy_commits(repo, store, commit, target)
    messages = [f"{neutralize_commit_message(message)}\n"]
    if edit_messages := await find_message_editor(context):
        messages = await edit_messages(messages)
    # A commit in the store has one parent, so the second one is added only in `repo`.
    return await recreate_commit(repo, store, commit, [target] if squash else [target, source], messages[0])


async def _find_merge_base(run: RunState, repo: Path, source: str, target: str) -> str:
    """Return the newest ancestor of `source` whose changes `target` has. Raise HaltError if there is none.

    An earlier squash or rebase added such changes to `target` without creating a common ancestor.
    """
    assert run.delivery
    merge_base = await repository.query_git(repo, "merge-base", target, source)
    if not merge_base:
        raise HaltError(f"{run.delivery.branch} has no common ancestor with {target[:10]}: merge it with git")
    for publication in run.publications:
        merged_source = publication.modified_tip or run.delivery.branch_commit
        if (
            await repository.contains_commit(repo, target, publication.merge_commit)
            and await repository.contains_commit(repo, source, merged_source)
            and await repository.contains_commit(repo, merged_source, merge_base)
        ):
            merge_base = merged_source
    return merge_base
