"""Copies a run's commits into the user's repository, with the user's clean filters applied to each.

In the store, a file that an agent wrote has its work tree content, which is what gates and deploys need. So a
commit with a filtered file has a different id in the store and in the repository, as does a signed commit.
"""

import os
from pathlib import Path

from shipfold.actors.git import repository
from shipfold.actors.git.cli import decode_output
from shipfold.actors.git.commit_store import CommitStore
from shipfold.actors.git.filter_validation import find_filter_violations
from shipfold.actors.git.filters import LFS_DRIVER, FilterRunner, open_filter_runner
from shipfold.actors.git.objects import REGULAR_FILE_MODES, GitObject, TreeEntry
from shipfold.actors.git.signing import MessageEditor, finalize_commits
from shipfold.events.errors import HaltError


async def export_run(
    repo: Path, store: CommitStore, base: str, commit: str, edit_messages: MessageEditor | None = None
) -> str:
    """Copy `base..commit` into `repo`, and return the id of `commit` there. Raise HaltError if that is unsafe."""
    await _validate_changes(repo, store, base, commit)
    async with open_filter_runner(repo, store, base) as runner:
        exported_commit = await _filter_commits(runner, store, base, commit, [base])
    await repository.copy_commits(repo, store, exported_commit, base)
    return await finalize_commits(repo, store, base, exported_commit, edit_messages)


async def export_rebased_run(
    repo: Path, store: CommitStore, base: str, new_base: str, commit: str, edit_messages: MessageEditor | None
) -> str:
    """Like `export_run`, for validated commits that were created on `base` and rebased onto `new_base`."""
    paths = await _list_changed_paths(store, new_base, commit)
    async with (
        open_filter_runner(repo, store, base) as old_runner,
        open_filter_runner(repo, store, new_base, commit) as runner,
    ):
        drivers = await runner.get_drivers(paths)
        for path, driver in (await old_runner.get_drivers(paths)).items():
            if path not in drivers:
                raise HaltError(
                    f"{path} has the git filter {driver} in the run, but no filter on the target branch"
                )
        exported_commit = await _filter_commits(runner, store, new_base, commit, [base, new_base])
    await repository.copy_commits(repo, store, exported_commit, new_base)
    return await finalize_commits(repo, store, new_base, exported_commit, edit_messages)


async def compute_checkout_tree(repo: Path, store: CommitStore, base: str, commit: str) -> str:
    """Return the tree of `commit` without the content that a lossy filter, such as nbstripout, would remove."""
    await _validate_changes(repo, store, base, commit)
    entries = await get_changed_files(store, base, commit)
    replacements = {}
    async with open_filter_runner(repo, store, base) as runner:
        drivers = await runner.get_drivers(entries)
        stored_blobs = await _find_stored_blobs(runner, store, [base]) if drivers else set()
        for path, driver in drivers.items():
            mode, blob_id = entries[path]
            if (driver, blob_id) in stored_blobs:
                continue
            cleaned_blob = await runner.clean_content(
                path, driver, await store.run_git("cat-file", "blob", blob_id)
            )
            if driver == LFS_DRIVER:  # It is lossless, and its smudge filter may be set to skip files.
                continue
            smudged_blob = await runner.smudge_blob(path, driver, cleaned_blob.object_id)
            if (
                smudged_blob.object_id != blob_id
                and await runner.compute_blob_id(path, driver, smudged_blob.content) == cleaned_blob.object_id
            ):
                store.write_objects([smudged_blob])
                replacements[path] = (mode, smudged_blob.object_id)
    return await replace_entries(store, commit, replacements)


async def get_changed_files(store: CommitStore, before: str, after: str) -> dict[str, TreeEntry]:
    """Return the regular files of commit `after` that differ in commit `before`."""
    fields = os.fsdecode(await store.run_git("diff-tree", "-r", "-z", "--raw", before, after)).split("\0")[:-1]
    headers = {path: header.split() for header, path in zip(fields[::2], fields[1::2], strict=True)}
    return {path: (header[1], header[3]) for path, header in headers.items() if header[1] in REGULAR_FILE_MODES}


async def replace_entries(store: CommitStore, commit: str, entries: dict[str, TreeEntry]) -> str:
    """Return the id of the tree of `commit` with `entries` written over it."""
    if not entries:
        return await store.get_tree_id(commit)
    rows = "".join(f"{mode} {blob_id}\t{path}\0" for path, (mode, blob_id) in entries.items())
    async with store.open_temporary_index() as run_git:
        await run_git("read-tree", commit)
        await run_git("update-index", "-z", "--index-info", input=os.fsencode(rows))
        return decode_output(await run_git("write-tree"))


async def _validate_changes(repo: Path, store: CommitStore, base: str, commit: str) -> None:
    """Raise HaltError if `repo` is missing, or if `base..commit` cannot pass through its filters."""
    if not repo.is_dir():
        raise HaltError(
            f"the repository {repo} is missing: restore it, or get the branch in a clone with `shipfold fetch`"
        )
    if violations := await find_filter_violations(repo, store, base, commit):
        raise HaltError(
            "\n- ".join(["the changes cannot pass through the repository's git filters:", *violations])
        )


async def _list_changed_paths(store: CommitStore, base: str, commit: str) -> set[str]:
    """Return the paths that any commit in `base..commit` changes, including intermediate commits."""
    await store.fetch_commits(base, commit)
    output = await store.run_git("log", "--format=", "--name-only", "--no-renames", "-z", f"{base}..{commit}")
    return set(os.fsdecode(output).split("\0")) - {""}


async def _find_stored_blobs(runner: FilterRunner, store: CommitStore, commits: list[str]) -> set[tuple[str, str]]:
    """Return the driver and blob id of each filtered file in `commits`. Cleaning one again could corrupt it."""
    stored_blobs = set()
    for commit in commits:
        listing = await store.list_tree(commit)
        drivers = await runner.get_drivers(listing)
        stored_blobs |= {(driver, listing[path][1]) for path, driver in drivers.items()}
    return stored_blobs


async def _filter_commits(
    runner: FilterRunner, store: CommitStore, base: str, commit: str, user_commits: list[str]
) -> str:
    """Rewrite `base..commit` in `store`, keeping authors, dates and messages, and return the new head."""
    drivers = await runner.get_drivers(await _list_changed_paths(store, base, commit))
    if not drivers:
        return commit
    stored_blobs = await _find_stored_blobs(runner, store, user_commits)
    cleaned_blobs: dict[tuple[str, str], str] = {}  # A filter's output may differ from one call to the next.
    head = base
    head_tree = await store.get_tree_id(base)
    for original_commit in decode_output(
        await store.run_git("rev-list", "--reverse", f"{base}..{commit}")
    ).split():
        replacements = {}
        for path, (mode, blob_id) in (await get_changed_files(store, base, original_commit)).items():
            if path not in drivers or (drivers[path], blob_id) in stored_blobs:
                continue
            if (path, blob_id) not in cleaned_blobs:
                content = await store.run_git("cat-file", "blob", blob_id)
                cleaned_blob = await runner.clean_content(path, drivers[path], content)
                store.write_objects([cleaned_blob])
                cleaned_blobs[path, blob_id] = cleaned_blob.object_id
            replacements[path] = (mode, cleaned_blobs[path, blob_id])
        tree = await replace_entries(store, original_commit, replacements)
        if tree != head_tree:
            _tree, _parent, metadata = (await store.run_git("cat-file", "commit", original_commit)).split(b"\n", 2)
            rewritten_commit = GitObject("commit", f"tree {tree}\nparent {head}\n".encode() + metadata)
            store.write_objects([rewritten_commit])
            head = rewritten_commit.object_id
            head_tree = tree
    return head
