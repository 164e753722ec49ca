"""Finds the current tip of the delivered branch. The user may have extended, rewritten, renamed or deleted it."""

from dataclasses import dataclass
from pathlib import Path

from shipfold.actors.delivery.commit_messages import find_message_editor
from shipfold.actors.gates.pipeline import run_gates
from shipfold.actors.git import export, repository
from shipfold.actors.git.cli import decode_output, run_git
from shipfold.actors.git.commit_store import CommitStore
from shipfold.actors.runtime.task_context import TaskContext
from shipfold.events.errors import HaltError
from shipfold.events.results import DeliveryResult, GateRun
from shipfold.projections.state.run import RunState


@dataclass(frozen=True)
class BranchTip:
    """The commit to publish."""

    commit: str  # Its id in the user's repository.
    is_modified: bool  # True if it is not the commit that the run delivered.

    @property
    def modified_tip(self) -> str:
        return self.commit if self.is_modified else ""


async def find_modified_tip(repo: Path, delivery: DeliveryResult) -> str:
    """Return the commit of the delivered branch if the user has changed the branch, or else an empty string.

    Raise HaltError if a branch has the delivered name, but neither its history nor its reflog has that commit.
    """
    is_name_unrelated = False
    for branch in (delivery.branch, *await _find_new_names(repo, delivery.branch)):
        ref = f"refs/heads/{branch}"
        if not (tip := await repository.resolve_commit(repo, ref)):
            continue
        if tip == delivery.branch_commit:
            return ""
        output = await run_git(repo, "log", "--walk-reflogs", "--format=%H %gs", ref, "--")
        reflog = decode_output(output).splitlines()
        was_at_delivery = any(entry.startswith(delivery.branch_commit) for entry in reflog)
        if not was_at_delivery and reflog and reflog[-1].partition(" ")[2] == repository.REFLOG_MESSAGE:
            continue  # Another run has reused the name.
        if was_at_delivery or await repository.contains_commit(repo, tip, delivery.branch_commit):
            return tip
        is_name_unrelated |= branch == delivery.branch
    if is_name_unrelated:
        raise HaltError(
            f"the branch {delivery.branch} does not derive from the delivered commit "
            f"{delivery.branch_commit[:10]}: publish it with git, or rename it to publish the delivered commit"
        )
    return ""


async def _find_new_names(repo: Path, branch: str) -> list[str]:
    """Return the branches whose reflog shows that they were renamed from `branch`."""
    pattern = f"--grep-reflog=Branch: renamed refs/heads/{branch} to "
    options = ("--walk-reflogs", "--branches", "--format=%gD", "--fixed-strings")
    selectors = decode_output(await run_git(repo, "log", *options, pattern)).split()
    return [selector.rpartition("@{")[0].removeprefix("refs/heads/") for selector in selectors]


async def get_branch_tip(context: TaskContext, repo: Path) -> BranchTip:
    """Return the commit to publish. Restore the delivered commit if `repo` has pruned it."""
    run = context.run
    delivery = run.delivery
    assert delivery
    if tip := await find_modified_tip(repo, delivery):
        return BranchTip(tip, is_modified=True)
    if await repository.resolve_commit(repo, delivery.branch_commit):
        return BranchTip(delivery.branch_commit, is_modified=False)
    edit_messages = await find_message_editor(context)
    commit = await export.export_run(repo, context.store, run.start_event.base, delivery.commit, edit_messages)
    return BranchTip(commit, is_modified=False)


async def restore_unfiltered_files(run: RunState, store: CommitStore, repo: Path, commit: str) -> str:
    """Return a commit in the store like `commit`, in which the run's filtered files have their gated content."""
    delivery = run.delivery
    assert delivery
    if commit == delivery.filtered_commit:
        return delivery.commit
    await store.import_commit(repo, commit)
    if not (delivery.filtered_commit and await repository.resolve_commit(repo, delivery.filtered_commit)):
        return commit
    await store.import_commit(repo, delivery.filtered_commit)
    await store.fetch_commits(delivery.commit)
    unfiltered_files = await export.get_changed_files(store, delivery.filtered_commit, delivery.commit)
    user_changes = await export.get_changed_files(store, delivery.filtered_commit, commit)
    listing = await store.list_tree(commit)
    entries = {
        path: entry for path, entry in unfiltered_files.items() if path in listing and path not in user_changes
    }
    tree_id = await export.replace_entries(store, commit, entries)
    return await store.create_commit(tree_id, commit, "Restore unfiltered files", run.start_event.author)


async def run_gates_on_user_commit(
    context: TaskContext, repo: Path, commit: str, action: str
) -> tuple[GateRun, ...]:
    """Run the gates on `commit`, which the user changed. Raise HaltError, naming `action`, if one fails."""
    assert context.run.delivery
    unfiltered_commit = await restore_unfiltered_files(context.run, context.store, repo, commit)
    check_result = await run_gates(context, unfiltered_commit)
    if not check_result.passed:
        raise HaltError(
            f"{context.run.delivery.branch} has changed since delivery, and a gate fails with those changes, "
            f"so nothing was {action}. {check_result.summary}"
        )
    return check_result.gates
