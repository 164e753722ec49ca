"""Adds the ancestors of a root commit, and the refs that point to them, to a commit store for workspaces to read.

The user's object directory is never shared, because it also has stashes and unmerged branches. The reachable
objects are packed once for each repository, and each store has hard links to those packs.
"""

import os
import tempfile
from contextlib import suppress
from pathlib import Path

import msgspec
lazy from filelock import AsyncFileLock

from shipfold.actors import safe_files
from shipfold.actors.git import repository
from shipfold.actors.git.cli import decode_output, run_git
from shipfold.actors.git.commit_store import CommitStore
from shipfold.events.value_objects import compute_digest

_MAX_CACHE_ENTRIES = 4
_MAX_PACKS_PER_ENTRY = 32  # An entry with more packs is not extended, because each pack slows down lookups.
_RECENT_SUBJECT_COUNT = 10
_REF_NAMESPACES = ("refs/heads", "refs/remotes", "refs/tags")


class GitHistory(msgspec.Struct, frozen=True):
    """The metadata of a root commit's ancestry."""

    refs: dict[str, str] = {}  # Object ids by ref name. No ref reaches a commit that is not an ancestor.
    shallow_commits: tuple[str, ...] = ()  # The commits whose parents are unavailable.
    recent_subjects: tuple[str, ...] = ()  # Newest first.

    def list_tags(self) -> list[str]:
        return [f"{name} {object_id}" for name, object_id in self.refs.items() if name.startswith("refs/tags/")]


def read_history(store: CommitStore, commit: str) -> GitHistory | None:
    """Return the history of `commit`, or None if it has not been added to `store`."""
    try:
        return msgspec.json.decode(_get_history_file(store, commit).read_bytes(), type=GitHistory)
    except FileNotFoundError:
        return None


async def import_history(store: CommitStore, repo: Path, commit: str, cache_directory: Path) -> GitHistory:
    """Add the history of `commit` in `repo` to `store`, and return it. Only uncached objects are copied."""
    git_directory = await repository.get_git_directory(repo)
    shallow_commits = repository.read_shallow_commits(git_directory)
    # Deepening a shallow clone, or fetching into a partial one, adds objects to the ancestry of a commit.
    promisor_packs = sorted(path.name for path in git_directory.glob("objects/pack/*.promisor"))
    clone_digest = compute_digest(*shallow_commits, *promisor_packs)
    cache_directory.mkdir(parents=True, exist_ok=True)
    async with AsyncFileLock(cache_directory / "lock"):
        if history := read_history(store, commit):  # A concurrent task has imported it.
            return history
        entry = cache_directory / f"{clone_digest}-{commit}"
        if not entry.exists():
            await _create_cache_entry(repo, git_directory, entry)
        os.utime(entry)
        _link_packs(entry, store.git_directory / "objects")
        for stale_entry in _list_cache_entries(cache_directory)[_MAX_CACHE_ENTRIES:]:
            safe_files.remove_path(stale_entry.rename(cache_directory / "deleted"))

        refs = await _list_merged_refs(repo, commit)
        if tag_ids := [object_id for name, object_id in refs.items() if name.startswith("refs/tags/")]:
            object_list = await _list_objects(repo, [*tag_ids, f"^{commit}"], "--filter=tree:0")
            pack = await run_git(repo, "pack-objects", "--stdout", "--quiet", input=object_list)
            await store.run_git("index-pack", "--stdin", input=pack)
        history = GitHistory(refs, shallow_commits, await _list_recent_subjects(repo, commit))
        _write_history(store, commit, history)
    return history


async def serialize_history(store: CommitStore, commit: str, history: GitHistory) -> bytes:
    """Return `history` and a pack of its commits and tags, for a host that lacks the repository."""
    revisions = "".join(f"{object_id}\n" for object_id in (commit, *history.refs.values()))
    with tempfile.NamedTemporaryFile("w", dir=store.git_directory) as shallow_file:
        shallow_file.writelines(f"{shallow_commit}\n" for shallow_commit in history.shallow_commits)
        shallow_file.flush()
        pack = await store.run_git(
            *("pack-objects", "--revs", "--stdout", "--quiet", "--window=0", "--filter=tree:0"),
            input=revisions.encode(),
            env={"GIT_SHALLOW_FILE": shallow_file.name},
        )
    return msgspec.json.encode(history) + b"\n" + pack


async def restore_history(store: CommitStore, commit: str, data: bytes) -> GitHistory:
    """Add `data`, which `serialize_history` returned for `commit`, to `store`, and return the history."""
    header, _, pack = data.partition(b"\n")
    await store.run_git("index-pack", "--stdin", input=pack)
    history = msgspec.json.decode(header, type=GitHistory)
    _write_history(store, commit, history)
    return history


async def _create_cache_entry(repo: Path, git_directory: Path, entry: Path) -> None:
    """Create `entry`, an object directory with the packs of a cached ancestor and a pack of newer objects."""
    clone_digest, _, commit = entry.name.partition("-")
    revisions = [commit]
    draft_directory = entry.with_name("draft")
    safe_files.remove_path(draft_directory)
    for subdirectory in ("info", "pack"):
        (draft_directory / subdirectory).mkdir(parents=True)
    for candidate in _list_cache_entries(entry.parent):
        candidate_digest, _, candidate_commit = candidate.name.partition("-")
        if (
            candidate_digest == clone_digest
            and len(list(candidate.glob("pack/*.pack"))) < _MAX_PACKS_PER_ENTRY
            and await repository.contains_commit(repo, commit, candidate_commit)
        ):
            _link_packs(candidate, draft_directory)
            revisions.append(f"^{candidate_commit}")
            break
    # Git writes its temporary pack in the primary object directory, which must not be the user's.
    alternates_file = draft_directory / "info/alternates"
    alternates_file.write_bytes(os.fsencode(git_directory / "objects"))
    await run_git(
        repo,
        *("pack-objects", "--quiet", "--window=0", str(draft_directory / "pack/pack")),
        input=await _list_objects(repo, revisions),
        env={"GIT_OBJECT_DIRECTORY": str(draft_directory)},
    )
    alternates_file.unlink()
    draft_directory.rename(entry)


async def _list_objects(repo: Path, revisions: list[str], *options: str) -> bytes:
    """Return the ids of the objects in `revisions`, one on each line. A partial clone downloads nothing."""
    arguments = ("rev-list", "--objects", "--no-object-names", "--missing=allow-any", *options, "--stdin")
    return await run_git(repo, *arguments, input="".join(f"{revision}\n" for revision in revisions).encode())


async def _list_merged_refs(repo: Path, commit: str) -> dict[str, str]:
    """Return the object id of each branch and tag that refers to `commit` or to an ancestor of it."""
    options = (f"--merged={commit}", "--format=%(objectname) %(refname)")
    rows = decode_output(await run_git(repo, "for-each-ref", *options, *_REF_NAMESPACES)).split("\n")
    return {name: object_id for object_id, _, name in (row.partition(" ") for row in rows) if name}


async def _list_recent_subjects(repo: Path, commit: str) -> tuple[str, ...]:
    options = (f"--max-count={_RECENT_SUBJECT_COUNT}", "--no-merges", "--no-commit-header", "--encoding=UTF-8")
    output = await run_git(repo, "rev-list", *options, "--format=%<(120,trunc)%s", commit, "--")
    return tuple(subject.rstrip() for subject in decode_output(output).splitlines())


def _list_cache_entries(cache_directory: Path) -> list[Path]:
    """Return the entries of `cache_directory`, the most recently used first."""
    return sorted(cache_directory.glob("*-*"), key=lambda entry: entry.stat().st_mtime_ns, reverse=True)


def _link_packs(source_directory: Path, target_directory: Path) -> None:
    """Create a hard link in one object directory to each pack file of another."""
    # Git finds a pack through its index file, so that is linked last.
    for path in sorted(source_directory.glob("pack/pack-*"), key=lambda path: path.suffix == ".idx"):
        with suppress(FileExistsError):
            (target_directory / "pack" / path.name).hardlink_to(path)


def _get_history_file(store: CommitStore, commit: str) -> Path:
    return store.git_directory / f"history-{commit}.json"


def _write_history(store: CommitStore, commit: str, history: GitHistory) -> None:
    with tempfile.NamedTemporaryFile(dir=store.git_directory, delete=False) as file:
        file.write(msgspec.json.encode(history))
    os.replace(file.name, _get_history_file(store, commit))
