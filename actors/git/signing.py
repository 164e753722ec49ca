"""Recreates commits in the user's repository with their final messages, signed if `commit.gpgsign` is set."""

import tempfile
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from pathlib import Path

from shipfold.actors.git.cli import GitCommandError, decode_output, run_git
from shipfold.actors.git.commit_store import CommitStore
from shipfold.actors.git.objects import build_tree
from shipfold.events.errors import HaltError
from shipfold.events.value_objects import compute_digest

# Returns the final version of each message.
type MessageEditor = Callable[[list[str]], Awaitable[list[str]]]


async def is_signing_enabled(repo: Path) -> bool:
    output = await run_git(repo, "config", "--type=bool", "--default=false", "commit.gpgsign")
    return decode_output(output) == "true"


async def check_signing_key(repo: Path) -> None:
    """Raise HaltError if `repo` requires signatures and git cannot create one. Nothing is written to `repo`."""
    if await is_signing_enabled(repo):
        with tempfile.TemporaryDirectory() as directory:
            env = {"GIT_OBJECT_DIRECTORY": directory}
            await _create_signed_commit(repo, [build_tree({}).object_id], "Test the signing key\n", env)


async def finalize_commits(
    repo: Path, store: CommitStore, base: str, head: str, edit_messages: MessageEditor | None = None
) -> str:
    """Apply `edit_messages` and signatures to `base..head`, which `repo` and `store` both have. Return the head.

    Raise HaltError if a signature cannot be created.
    """
    is_signed = await is_signing_enabled(repo)
    if not (is_signed or edit_messages):
        return head
    commits = decode_output(await store.run_git("rev-list", "--reverse", f"{base}..{head}")).split()
    messages = [await _read_message(store, commit) for commit in commits]
    if edit_messages:
        messages = await edit_messages(messages)
    parent = base
    for commit, message in zip(commits, messages, strict=True):
        parent = await recreate_commit(repo, store, commit, [parent], message)
    return parent


async def recreate_commit(
    repo: Path, store: CommitStore, commit: str, parents: Sequence[str], message: str
) -> str:
    """Create a commit in `repo` with the tree and author of `commit`, and return its id. Idempotent."""
    output = await store.run_git("log", "-1", "--format=%T%n%an%n%ae%n%ad", "--date=raw", commit)
    tree_id, name, email, date = decode_output(output).split("\n")
    arguments = [tree_id, *(argument for parent in parents for argument in ("-p", parent))]
    env = {"GIT_AUTHOR_NAME": name, "GIT_AUTHOR_EMAIL": email, "GIT_AUTHOR_DATE": date}
    if not await is_signing_enabled(repo):
        env |= {variable.replace("AUTHOR", "COMMITTER"): value for variable, value in env.items()}
        return await _run_commit_tree(repo, arguments, message, env)
    # Each signature differs, so the result is recorded. The committer is the user of `repo`, who owns the key.
    record = store.git_directory / f"signed-{compute_digest(str(repo), commit, *parents, message)}"
    with suppress(FileNotFoundError, GitCommandError):
        signed_commit = record.read_text()
        await run_git(repo, "cat-file", "-e", signed_commit)
        return signed_commit
    signed_commit = await _create_signed_commit(repo, arguments, message, env)
    record.write_text(signed_commit)
    return signed_commit


async def _read_message(store: CommitStore, commit: str) -> str:
    return (await store.run_git("cat-file", "commit", commit)).partition(b"\n\n")[2].decode(errors="replace")


async def _create_signed_commit(repo: Path, arguments: list[str], message: str, env: dict[str, str]) -> str:
    try:
        return await _run_commit_tree(repo, ["--gpg-sign", *arguments], message, env)
    except GitCommandError as error:
        raise HaltError(
            f"commit.gpgsign is set for {repo}, but git cannot sign a commit. Unlock the key in gpg-agent or "
            f"ssh-agent, or run `git config commit.gpgsign false` there.\n{error.cause}"
        ) from error


async def _run_commit_tree(repo: Path, arguments: list[str], message: str, env: dict[str, str]) -> str:
    options = ("-c", "core.fsync=all", "-c", "i18n.commitEncoding=UTF-8")
    return decode_output(await run_git(repo, *options, "commit-tree", *arguments, input=message.encode(), env=env))
