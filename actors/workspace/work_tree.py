"""Checks out a commit in a pool entry, writing only the files that the entry does not already have."""

import os
import shutil
import time

import anyio
from anyio.to_thread import run_sync

from shipfold.actors import safe_files
from shipfold.actors.git.commit_store import CommitStore, init_git_directory
from shipfold.actors.git.history import GitHistory
from shipfold.actors.git.objects import DIRECTORY_MODE, SUBMODULE_MODE, TreeEntry
from shipfold.actors.workspace.pool import PoolEntry
from shipfold.actors.workspace.snapshot import TIMESTAMP_RESOLUTION_NS, is_fingerprint_reliable

# Reading or writing this many files again is faster than waiting until their fingerprints are reliable.
_MAX_FILES_WITHOUT_FINGERPRINTS = 50
_SUBMODULE_INDEX_NAME = "submodules"


async def run_git_in_work_tree(
    pool_entry: PoolEntry,
    store: CommitStore,
    *arguments: str,
    input: bytes = b"",
    allowed_statuses: tuple[int, ...] = (0,),
    index_name: str = "index",
) -> bytes:
    """Run git on `store`, with the work tree of `pool_entry` and its index file `index_name`."""
    env = {"GIT_WORK_TREE": str(pool_entry.work_tree), "GIT_INDEX_FILE": str(pool_entry.directory / index_name)}
    return await store.run_git(
        *arguments, input=input, env=env, allowed_statuses=allowed_statuses, cwd=pool_entry.work_tree
    )


async def check_out_tree(
    pool_entry: PoolEntry,
    store: CommitStore,
    commit: str,
    commit_entries: dict[str, TreeEntry],
    submodule_entries: dict[str, TreeEntry],
) -> None:
    """Make the work tree of `pool_entry` match `commit` and its submodules. Valid setup outputs remain."""
    listing = commit_entries | submodule_entries
    previous_listing = {path: entry for path, (entry, _) in pool_entry.tracked_files.items()}
    if _select_attributes_files(previous_listing) != _select_attributes_files(listing):
        pool_entry.tracked_files = {}  # Any file may need other line endings.
    await run_sync(pool_entry.remove_unexpected_files, listing)
    await run_git_in_work_tree(pool_entry, store, "-c", "checkout.workers=0", "read-tree", "--reset", "-u", commit)
    await _check_out_submodules(pool_entry, store, submodule_entries)
    if len(_list_files(listing)) > len(pool_entry.tracked_files) + _MAX_FILES_WITHOUT_FINGERPRINTS:
        await anyio.sleep(TIMESTAMP_RESOLUTION_NS / 1e9)
    await run_sync(_record_fingerprints, pool_entry, listing)


def create_git_directory(pool_entry: PoolEntry, store: CommitStore, head: str, history: GitHistory) -> None:
    """Create the `.git` directory that sandboxed commands use, with HEAD at `head` and the refs of `history`.

    shipfold never reads that directory, so no hook or config that a command writes there runs outside the sandbox.
    """
    git_directory = pool_entry.work_tree / ".git"
    init_git_directory(git_directory, head)
    (git_directory / "objects/info/alternates").write_text(f"{store.git_directory / 'objects'}\n")
    refs = "".join(f"{object_id} {name}\n" for name, object_id in history.refs.items())
    (git_directory / "packed-refs").write_bytes(refs.encode())
    if history.shallow_commits:  # Even an empty file would make the repository shallow.
        (git_directory / "shallow").write_text("".join(f"{commit}\n" for commit in history.shallow_commits))
    shutil.copy2(pool_entry.directory / "index", git_directory / "index")


async def _check_out_submodules(pool_entry: PoolEntry, store: CommitStore, entries: dict[str, TreeEntry]) -> None:
    """Write the files of `entries` that `pool_entry` lacks, through a separate index file."""
    missing_paths = [path for path in _list_files(entries) if path not in pool_entry.tracked_files]
    if not missing_paths:
        return
    index_info = os.fsencode("".join(f"{' '.join(entries[path])}\t{path}\0" for path in missing_paths))
    (pool_entry.directory / _SUBMODULE_INDEX_NAME).unlink(missing_ok=True)
    await run_git_in_work_tree(
        pool_entry, store, "update-index", "-z", "--index-info", input=index_info, index_name=_SUBMODULE_INDEX_NAME
    )
    # With a prefix instead of a work tree, the attributes of the superproject do not apply.
    await store.run_git(
        *("checkout-index", "--all", "--force", f"--prefix={pool_entry.work_tree}/"),
        env={"GIT_INDEX_FILE": str(pool_entry.directory / _SUBMODULE_INDEX_NAME)},
    )


def _record_fingerprints(pool_entry: PoolEntry, listing: dict[str, TreeEntry]) -> None:
    """Set `pool_entry.tracked_files`. The work tree must match `listing`."""
    now_ns = time.time_ns()
    root = str(pool_entry.work_tree)
    tracked_files = {}
    for path in _list_files(listing):
        fingerprint = safe_files.get_fingerprint(os.lstat(f"{root}/{path}"))
        if is_fingerprint_reliable(fingerprint, now_ns):
            tracked_files[path] = (listing[path], fingerprint)
    pool_entry.tracked_files = tracked_files


def _select_attributes_files(listing: dict[str, TreeEntry]) -> dict[str, TreeEntry]:
    return {path: entry for path, entry in listing.items() if path.endswith(".gitattributes")}


def _list_files(listing: dict[str, TreeEntry]) -> list[str]:
    return [path for path, (mode, _) in listing.items() if mode not in (DIRECTORY_MODE, SUBMODULE_MODE)]
