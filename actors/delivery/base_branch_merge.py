"""Merges a delivered branch into the user's branch, by fast-forwarding it to a commit that passed the gates."""

from pathlib import Path
from typing import NamedTuple

import anyio
from msgspec.structs import replace

from shipfold.actors.delivery.commit_messages import find_message_editor, get_squash_subject
from shipfold.actors.delivery.delivered_branch import BranchTip
from shipfold.actors.delivery.merge_queue import merge_trees
from shipfold.actors.delivery.user_merge import prepare_user_merge
from shipfold.actors.gates.pipeline import check_commit
from shipfold.actors.git import export, repository
from shipfold.actors.git.cli import GitCommandError, decode_output, run_git
from shipfold.actors.git.commit_store import CommitStore
from shipfold.actors.project_docs.qa_scenarios import list_pending_scenarios
from shipfold.actors.runtime.task_context import TaskContext
from shipfold.events.errors import HaltError
from shipfold.events.journal import EffectCompleted, EffectIntended
from shipfold.events.limits import MAX_MERGE_ATTEMPTS
from shipfold.events.results import PublicationResult
from shipfold.events.run import RunStarted
from shipfold.projections.reports.autonomy import list_auto_merge_blockers


class _CommitChange(NamedTuple):
    """The difference between `parent` and `commit`, to be replayed as one commit."""

    parent: str
    commit: str
    message: str


async def merge_into_base_branch(
    context: TaskContext, repo: Path, source: BranchTip, *, squash: bool
) -> PublicationResult:
    """Merge `source` into the branch in the setting `ship.into`, by default the base branch. Idempotent.

    An autonomous run returns without a merge if it has blockers. Raise HaltError on a conflict or a failed gate.
    """
    run = context.run
    base = run.start_event.base
    base_branch = run.start_event.base_branch
    target_branch = context.host_settings.ship.target_branch or base_branch
    if not target_branch:
        raise HaltError(f"the run has no base branch: name the target with `shipfold merge {run.id} --into`")
    effect_key = f"merge {source.modified_tip}".strip()
    merge_commits = [
        publication.merge_commit
        for publication in run.publications
        if publication.modified_tip == source.modified_tip
    ]
    for _ in range(MAX_MERGE_ATTEMPTS):
        tip = await _resolve_target_branch(repo, target_branch, base_branch)
        for commit in (context.transcript.intended_effects.get(effect_key), *merge_commits, source.commit):
            if commit and await repository.contains_commit(repo, tip, commit):
                return PublicationResult(commit, target_branch)
        if run.settings.autonomous and run.state == "running":
            scenarios = await list_pending_scenarios(context.store, run, base, run.trunk_head)
            blockers = list_auto_merge_blockers(
                run,
                has_base_moved=tip not in ("", base),
                untested_scenarios=tuple(scenario.id for scenario in scenarios),
            )
            if blockers:
                return PublicationResult(target_branch=target_branch, auto_merge_blockers=blockers)
        result = await _prepare_merge(context, repo, source, tip or base, target_branch, squash=squash)
        # The user may have committed to the branch while the gates ran.
        if await _resolve_target_branch(repo, target_branch, base_branch) == tip:
            await context.append_journal_event(EffectIntended(effect_key, result.merge_commit))
            await _fast_forward_branch(repo, target_branch, tip, result.merge_commit)
            await context.append_journal_event(EffectCompleted(effect_key, result.merge_commit))
            return replace(result, target_branch=target_branch)
    raise HaltError(f"{target_branch} moved {MAX_MERGE_ATTEMPTS} times while the gates ran; nothing was merged")


async def _resolve_target_branch(repo: Path, branch: str, base_branch: str) -> str:
    """Return the tip of `branch`, or "" for the unborn branch of a new repository. Raise HaltError if missing."""
    tip = await repository.resolve_commit(repo, f"refs/heads/{branch}")
    if not tip and not (branch == base_branch and await repository.find_work_tree(repo, branch)):
        raise HaltError(f"{repo} has no branch {branch} to merge into")
    return tip


async def _prepare_merge(
    context: TaskContext, repo: Path, source: BranchTip, tip: str, target_branch: str, *, squash: bool
) -> PublicationResult:
    """Return the commit to which `target_branch` is to move from `tip`, after copying it into `repo`."""
    if source.is_modified:
        return await prepare_user_merge(context, repo, source.commit, tip, target_branch, squash=squash)
    result = await _rebase_run(context, repo, tip, target_branch, squash=squash)
    if result.merge_commit == context.run.trunk_head:
        return replace(result, merge_commit=source.commit)
    base = context.run.start_event.base
    edit_messages = await find_message_editor(context)
    commit = await export.export_rebased_run(repo, context.store, base, tip, result.merge_commit, edit_messages)
    return replace(result, merge_commit=commit)


async def _rebase_run(
    context: TaskContext, repo: Path, tip: str, target_branch: str, *, squash: bool
) -> PublicationResult:
    """Replay the commits of the run onto `tip` in the store, and gate the result if its tree is new."""
    run = context.run
    store = context.store
    start_event = run.start_event
    base = start_event.base
    changes = await _list_changes(store, base, run.trunk_head)
    inherited_changes = []
    if tip != base:
        await store.import_root_commit(repo, tip)
        if start_event.previous_run_id and not await repository.contains_commit(repo, tip, base):
            inherited_changes.append(await _import_previous_run(store, repo, start_event, tip))
    if squash:
        subjects = "".join(f"\n- {change.message.partition('\n')[0]}" for change in inherited_changes + changes)
        changes = [_CommitChange(base, run.trunk_head, f"{get_squash_subject(run)}\n{subjects}")]
    elif tip == base or (start_event.previous_run_id and await repository.contains_commit(repo, base, tip)):
        return PublicationResult(run.trunk_head)

    head = tip
    for change in inherited_changes + changes:
        merge = await merge_trees(context, change.parent, head, change.commit)
        if merge.conflicting_paths:
            raise HaltError(
                f"{target_branch} has moved, and conflicts with the run in {', '.join(merge.conflicting_paths)}. "
                f"Nothing was merged: resolve it with git, from the branch {run.delivery and run.delivery.branch}"
            )
        if merge.tree_id != await store.get_tree_id(head):
            head = await store.create_commit(
                merge.tree_id, tip if squash else head, change.message, start_event.author
            )
    if head == tip or await store.get_tree_id(head) == await store.get_tree_id(run.trunk_head):
        return PublicationResult(head)
    check_result = await check_commit(context, tip, head)
    if not check_result.passed:
        raise HaltError(
            f"{target_branch} has moved, and the run fails on top of it, so nothing was merged. "
            f"{check_result.summary}"
        )
    return PublicationResult(head, gates=check_result.gates)


async def _list_changes(store: CommitStore, base: str, head: str) -> list[_CommitChange]:
    """Return one change for each commit in `base..head`, oldest first."""
    await store.fetch_commits(head)
    changes = []
    parent = base
    for commit in decode_output(await store.run_git("rev-list", "--reverse", f"{base}..{head}")).split():
        message = await store.run_git("log", "-1", "--format=%B", commit)
        changes.append(_CommitChange(parent, commit, message.decode(errors="replace")))
        parent = commit
    return changes


async def _import_previous_run(store: CommitStore, repo: Path, start_event: RunStarted, tip: str) -> _CommitChange:
    """Return the commits of the previous run as one change. Replaying it has no effect if `tip` has them."""
    merge_base = decode_output(await run_git(repo, "merge-base", tip, start_event.base))
    await store.import_root_commit(repo, merge_base)
    log = await run_git(repo, "log", "--reverse", "--format=- %s", f"{merge_base}..{start_event.base}")
    message = f"Add the work of the run {start_event.previous_run_id}\n\n{decode_output(log)}"
    return _CommitChange(merge_base, start_event.base, message)


async def _fast_forward_branch(repo: Path, branch: str, tip: str, commit: str) -> None:
    """Move `branch` from `tip` to `commit`, and update its work tree. Raise HaltError if git refuses."""
    work_tree = await repository.find_work_tree(repo, branch)
    try:
        with anyio.CancelScope(shield=True):  # An interrupted merge would leave the work tree partly updated.
            if work_tree:
                options = ("--ff-only", "--no-autostash", "--no-overwrite-ignore", "--no-squash")
                await run_git(work_tree, "merge", "--quiet", *options, commit)
            else:
                await run_git(
                    repo, "update-ref", "-m", repository.REFLOG_MESSAGE, f"refs/heads/{branch}", commit, tip
                )
    except GitCommandError as error:
        raise HaltError(f"nothing was merged, and your files are unchanged. {error}") from error
