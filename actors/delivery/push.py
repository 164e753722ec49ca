"""Pushes the delivered branch with the user's pre-push hook and LFS objects. A push is never forced."""

import shutil
from pathlib import Path

from shipfold.actors.delivery.delivered_branch import BranchTip
from shipfold.actors.delivery.pre_push import run_pre_push_hook
from shipfold.actors.git import repository
from shipfold.actors.git.cli import decode_output, run_git
from shipfold.actors.runtime.task_context import TaskContext
from shipfold.events.errors import HaltError
from shipfold.events.journal import EffectCompleted, EffectIntended
from shipfold.events.results import DeliveryResult
from shipfold.projections.state.run import RunState

_NULL_OBJECT_ID = "0" * 40


async def push_branch(context: TaskContext, repo: Path, tip: BranchTip) -> str:
    """Push `tip` unless the remote has it, and return the name of the remote branch."""
    delivery = context.run.delivery
    assert delivery
    remote = context.host_settings.ship.remote
    await get_remote_url(repo, remote)
    push_url = decode_output(await run_git(repo, "remote", "get-url", "--push", "--", remote))
    remote_branches = await _list_remote_branches(repo, push_url)
    pushed_names = [
        *_list_pushed_branches(context.run, remote),
        context.transcript.completed_effects.get("push", ""),
    ]
    branch = await _select_remote_branch(repo, delivery, tip, pushed_names, remote_branches)
    await context.append_journal_event(EffectIntended("push", branch))
    remote_commit = remote_branches.get(branch, "")
    if await _needs_push(context.run, repo, tip, f"{remote}/{branch}", remote_commit):
        ref = f"refs/heads/{branch}"
        ref_update = f"refs/heads/{delivery.branch} {tip.commit} {ref} {remote_commit or _NULL_OBJECT_ID}\n"
        await run_pre_push_hook(context, repo, remote, push_url, ref_update)
        if await _uses_lfs(repo, tip.commit):
            await run_git(repo, "lfs", "pre-push", remote, push_url, input=ref_update.encode())
        options = ("--quiet", "--no-verify", "--no-follow-tags", "--recurse-submodules=no")
        await run_git(repo, "push", *options, "--", remote, f"{tip.commit}:{ref}")
    await context.append_journal_event(EffectCompleted("push", branch))
    return branch


async def get_remote_url(repo: Path, remote: str) -> str:
    """Return the configured URL of `remote`, without `insteadOf` rewriting. Raise HaltError if it has none."""
    if url := await repository.query_git(repo, "config", f"remote.{remote}.url"):
        return url
    raise HaltError(f"{repo} has no remote named {remote}: add one, or name another with the setting ship.remote")


async def _list_remote_branches(repo: Path, url: str) -> dict[str, str]:
    """Return the commit of each branch at `url`, by name."""
    rows = decode_output(await run_git(repo, "ls-remote", "--heads", "--", url)).splitlines()
    return {ref.removeprefix("refs/heads/"): commit for commit, ref in map(str.split, rows)}


def _list_pushed_branches(run: RunState, remote: str) -> list[str]:
    """Return the branches of `remote` to which earlier tasks have pushed `run`."""
    refs = [publication.pushed_ref for publication in run.publications]
    return [ref.removeprefix(f"{remote}/") for ref in refs if ref.startswith(f"{remote}/")]


async def _select_remote_branch(
    repo: Path, delivery: DeliveryResult, tip: BranchTip, pushed_names: list[str], remote_branches: dict[str, str]
) -> str:
    """Return the remote branch to which shipfold or the user has pushed `delivery`, or else a free name."""
    for name in pushed_names:
        if name in remote_branches:
            return name
    if await repository.contains_commit(repo, remote_branches.get(delivery.branch, ""), delivery.branch_commit):
        return delivery.branch
    return repository.find_free_branch_name(delivery.branch, tip.commit, remote_branches)


async def _needs_push(run: RunState, repo: Path, tip: BranchTip, remote_ref: str, remote_commit: str) -> bool:
    """Return whether `remote_ref` lacks `tip`. Raise HaltError if only a forced push could add it."""
    if await repository.contains_commit(repo, remote_commit, tip.commit):
        return False
    if not remote_commit or await repository.contains_commit(repo, tip.commit, remote_commit):
        return True
    # Reviewers add commits to the branch of a pull request, and it is still the branch that this run pushed.
    pushed_tips = {
        publication.modified_tip for publication in run.publications if publication.pushed_ref == remote_ref
    }
    if tip.modified_tip in pushed_tips or not tip.is_modified:
        return False
    raise HaltError(
        f"{remote_ref} has commits that {tip.commit[:10]} lacks, and shipfold never forces a push: "
        "merge them into your branch, or run `git push --force-with-lease`"
    )


async def _uses_lfs(repo: Path, commit: str) -> bool:
    """Return whether git-lfs is installed and `repo` or `commit` has LFS files."""
    if not shutil.which("git-lfs"):
        return False
    if (await repository.get_git_directory(repo) / "lfs/objects").is_dir():
        return True
    return bool(await repository.query_git(repo, "grep", "-l", "filter=lfs", commit, "--", "*.gitattributes"))
