"""Operations on the user's repository. By default, a run reads one commit from it and adds one branch."""

import itertools
import os
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

lazy from filelock import AsyncFileLock

from shipfold.actors.git import signing
from shipfold.actors.git.cli import GitCommandError, decode_output, run_git
from shipfold.actors.git.commit_store import CommitStore
from shipfold.actors.git.objects import SUBMODULE_MODE
from shipfold.events.errors import InvalidInputError

DEFAULT_AUTHOR = "shipfold <shipfold@localhost>"
REFLOG_MESSAGE = "shipfold"

_FETCHED_REF = "refs/shipfold/base"


@dataclass(frozen=True)
class BaseCommit:
    """The commit from which a run starts."""

    commit: str
    branch: str  # Empty if the base is not a local branch.
    author: str  # For the commits of the run.
    notices: tuple[str, ...] = ()  # How workspaces differ from the user's checkout.


def is_url(repo: str) -> bool:
    """Return whether `repo` is a URL or an scp-style address, and not a local path."""
    host, colon, _ = repo.partition(":")
    return bool(colon) and "/" not in host and not Path(repo).exists()


def validate_url(url: str) -> None:
    """Raise InvalidInputError if `url` is malformed or contains credentials."""
    try:
        parts = urlsplit(url)
    except ValueError as error:
        raise InvalidInputError(f"invalid repository URL: {error}") from error
    # Over HTTP, forges accept a token as the user name.
    if parts.password or (parts.username and parts.scheme in ("http", "https")):
        raise InvalidInputError(
            "the repository URL contains credentials, which the event log would store: use a credential helper"
        )


async def find_repository_root(path: Path) -> Path | None:
    """Return the root of the repository that contains `path`, or None if `path` is missing or empty.

    Raise InvalidInputError if `path` is anything else.
    """
    if path.exists() and not path.is_dir():
        raise InvalidInputError(f"{path} is a file: --repo takes a git repository, or an empty or new directory")
    if not path.exists() or not any(path.iterdir()):
        return None
    try:
        is_bare = decode_output(await run_git(path, "rev-parse", "--is-bare-repository")) == "true"
        option = "--absolute-git-dir" if is_bare else "--show-toplevel"
        return Path(decode_output(await run_git(path, "rev-parse", option)))
    except GitCommandError as error:
        if os.path.lexists(path / ".git"):  # For example, another user owns the repository.
            raise InvalidInputError(f"git refuses to use {path}. {error}") from error
        raise InvalidInputError(
            f"{path} is not a git repository, and is not empty: run `git init` there and commit its files, "
            "or pass an empty or new directory to --repo"
        ) from error


async def query_git(repo: Path, *arguments: str) -> str:
    """Return the decoded output of a git command that exits with status 1 if it finds no result."""
    return decode_output(await run_git(repo, *arguments, allowed_statuses=(0, 1)))


async def get_git_directory(repo: Path) -> Path:
    """Return the git directory that all work trees of `repo` share."""
    return (repo / decode_output(await run_git(repo, "rev-parse", "--git-common-dir"))).resolve()


def read_shallow_commits(git_directory: Path) -> tuple[str, ...]:
    """Return the commits whose parents the repository at `git_directory` lacks."""
    shallow_file = git_directory / "shallow"
    return tuple(shallow_file.read_text().split()) if shallow_file.exists() else ()


async def resolve_commit(repo: Path, ref: str) -> str:
    """Return the id of the commit that `ref` refers to, or an empty string if there is none."""
    return await query_git(repo, "rev-parse", "--quiet", "--verify", "--end-of-options", f"{ref}^{{commit}}")


async def contains_commit(repo: Path, tip: str, commit: str) -> bool:
    """Return whether `commit` is `tip` or an ancestor of it. Return False if `repo` lacks either."""
    if not (tip and commit and await resolve_commit(repo, tip) and await resolve_commit(repo, commit)):
        return False
    return await query_git(repo, "merge-base", tip, commit) == commit


async def import_base(repo: Path, ref: str | None, store: CommitStore, *, is_remote: bool = False) -> BaseCommit:
    """Import `ref` of `repo` (by default HEAD) and its submodules into `store`.

    A repository without commits gets an empty base commit. `is_remote` means that `repo` is shipfold's clone of a
    URL. Raise InvalidInputError if `ref` does not exist or cannot be read, or if `repo` uses SHA-256.
    """
    name = await query_git(repo, "config", "user.name")
    email = await query_git(repo, "config", "user.email")
    author = f'"{name}" <{email}>' if name and email else DEFAULT_AUTHOR
    branch = "" if is_remote else await query_git(repo, "symbolic-ref", "--quiet", "--short", "HEAD")
    commit = await resolve_commit(repo, ref or "HEAD")
    if ref:
        if not commit:
            raise InvalidInputError(f"{repo} has no commit or branch named {ref}")
        branch = ref if await resolve_commit(repo, f"refs/heads/{ref}") else ""
    if decode_output(await run_git(repo, "rev-parse", "--show-object-format")) != "sha1":
        raise InvalidInputError(f"{repo} uses the SHA-256 object format, which shipfold does not support")
    if commit:
        try:
            await store.import_root_commit(repo, commit)
        except GitCommandError as error:  # For example, the remote of a partial clone is unreachable.
            raise InvalidInputError(f"cannot read the files of {ref or 'HEAD'} in {repo}: {error}") from error
    else:
        empty_tree_id = decode_output(await store.run_git("mktree"))
        commit = await store.create_commit(empty_tree_id, "", "Start the project", author)
        if not is_remote and await signing.is_signing_enabled(repo):
            commit = await signing.recreate_commit(repo, store, commit, [], "Start the project\n")
            await store.import_root_commit(repo, commit)
    notices = [
        f"the submodule {path} is empty in workspaces: run `git submodule update --init --recursive`"
        async for path in _import_submodules(repo, commit, store)
    ]
    if b"filter=lfs" in (await store.read_file(commit, ".gitattributes") or b""):
        notices.append("files stored in Git LFS are only pointers in workspaces")
    if await _has_uncommitted_changes(repo):
        notices.append("uncommitted changes in the repository are excluded")
    return BaseCommit(commit, branch, author, tuple(notices))


@asynccontextmanager
async def open_remote_clone(url: str, ref: str | None, clone: Path) -> AsyncIterator[tuple[Path, str | None]]:
    """Fetch `ref` and the tags of `url` into the bare repository `clone`, which is locked for the block.

    Yield `clone` and the local name of `ref`, or None if `url` has no refs. Raise InvalidInputError on failure.
    """
    validate_url(url)
    clone.mkdir(parents=True, exist_ok=True)
    async with AsyncFileLock(clone.with_suffix(".lock")):
        for lock_file in list(clone.rglob("*.lock")):  # An interrupted fetch has left it.
            lock_file.unlink()
        await run_git(clone, "init", "--quiet", "--bare")
        local_ref: str | None = _FETCHED_REF
        refspecs = (f"+{ref or 'HEAD'}:{_FETCHED_REF}", "+refs/tags/*:refs/tags/*")
        try:
            await run_git(clone, "fetch", "--quiet", "--update-shallow", "--end-of-options", url, *refspecs)
        except GitCommandError as error:
            with suppress(GitCommandError):
                if not ref and not await run_git(clone, "ls-remote", "--end-of-options", url):
                    local_ref = None
            if local_ref:
                cause = str(error).splitlines()[0]
                raise InvalidInputError(f"cannot read {ref or 'HEAD'} from {url}: {cause}") from error
        yield clone, local_ref


async def copy_commits(repo: Path, store: CommitStore, commit: str, base: str) -> None:
    """Copy `base..commit` into `repo` byte for byte. Use the module `export` for content that an agent wrote."""
    pack = await store.pack_commits(commit, base if await resolve_commit(repo, base) else "")
    await run_git(repo, "-c", "core.fsync=all", "unpack-objects", "-q", input=pack)


async def add_branch(repo: Path, commit: str, name: str) -> str:
    """Create a branch at `commit` with `name` or the next free name, and return that name. Idempotent."""
    output = await run_git(repo, "for-each-ref", "--format=%(refname:lstrip=2) %(objectname)", "refs/heads")
    branches = dict(row.split() for row in decode_output(output).splitlines())
    name = find_free_branch_name(name, commit, branches)
    if name not in branches:
        options = ("--create-reflog", "-m", REFLOG_MESSAGE)  # The reflog identifies the branch after a rebase.
        await run_git(repo, "-c", "core.fsync=all", "update-ref", *options, f"refs/heads/{name}", commit, "")
    return name


def find_free_branch_name(name: str, commit: str, branches: dict[str, str]) -> str:
    """Return the first of `name`, `name-2`, ... that is at `commit` or conflicts with no name in `branches`."""
    if any(name.startswith(f"{branch}/") for branch in branches):  # `feat` conflicts with every `feat/...`.
        name = name.replace("/", "-")
    candidates = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))

    def is_available(candidate: str) -> bool:
        if branches.get(candidate) == commit:
            return True
        return not any(f"{branch}/".startswith(f"{candidate}/") for branch in branches)

    return next(filter(is_available, candidates))


async def delete_unmodified_branch(repo: Path, name: str, commit: str) -> None:
    """Delete the branch `name` if it is still at `commit` and is not checked out in any work tree."""
    ref = f"refs/heads/{name}"
    if decode_output(await run_git(repo, "for-each-ref", "--format=%(objectname)%(worktreepath)", ref)) == commit:
        await run_git(repo, "update-ref", "-d", ref, commit)


async def find_work_tree(repo: Path, branch: str) -> Path | None:
    """Return the work tree of `repo` in which `branch` is checked out, or None if there is none."""
    output = await run_git(repo, "worktree", "list", "--porcelain", "-z")
    for record in os.fsdecode(output).split("\0\0"):
        attributes = record.split("\0")
        if f"branch refs/heads/{branch}" in attributes:
            return Path(attributes[0].removeprefix("worktree "))
    return None


async def _has_uncommitted_changes(repo: Path) -> bool:
    # Without `lfs.storage`, the LFS filter would write files in the repository.
    with tempfile.TemporaryDirectory() as temp_directory:
        arguments = ("status", "--porcelain", "-unormal", "--ignore-submodules=untracked")
        output = await run_git(repo, "-c", f"lfs.storage={temp_directory}", *arguments, allowed_statuses=(0, 128))
    return bool(output)


async def _import_submodules(repo: Path, commit: str, store: CommitStore, prefix: str = "") -> AsyncIterator[str]:
    """Import each submodule of `commit` from the user's clone of it, and yield the paths of unavailable ones."""
    if await store.read_file(commit, ".gitmodules") is None:
        return
    for path, (mode, object_id) in (await store.list_tree(commit, prefix)).items():
        if mode != SUBMODULE_MODE:
            continue
        if (repo / path / ".git").exists() and await resolve_commit(repo / path, object_id):
            await store.import_root_commit(repo / path, object_id)
            async for nested_path in _import_submodules(repo, object_id, store, f"{path}/"):
                yield nested_path
        else:
            yield os.fsencode(path).decode(errors="replace")
