"""Finds changes that cannot pass through the user's filters without a leak or a loss of data."""

import re
from pathlib import Path

from shipfold.actors.git.commit_store import CommitStore
from shipfold.actors.git.filters import (
    LFS_DRIVER,
    FilterRunner,
    is_attributes_file,
    list_entries,
    open_filter_runner,
)
from shipfold.actors.git.objects import REGULAR_FILE_MODES, GitObject, TreeEntry

_LFS_POINTER_PREFIX = b"version https://git-lfs.github.com/spec/"
_FILTER_ATTRIBUTE = re.compile(rb"\s[-!]?filter(=|\s|$)")
_EMPTY_BLOB_ID = GitObject("blob", b"").object_id


async def find_filter_violations(repo: Path, store: CommitStore, base: str, commit: str) -> list[str]:
    """Return one message for each change from `base` to `commit` that must not reach `repo`."""
    before = await list_entries(store, base)
    after = await list_entries(store, commit)
    paths = before.keys() | after.keys()
    changed_paths = sorted(path for path in paths if before.get(path) != after.get(path))
    async with open_filter_runner(repo, store, base) as runner:
        violations = _check_filter_programs(runner, changed_paths)
        if attributes_files := list(filter(is_attributes_file, changed_paths)):
            async with open_filter_runner(repo, store, base, commit) as new_runner:
                has_same_drivers = await runner.get_drivers(paths) == await new_runner.get_drivers(paths)
            for path in attributes_files:
                old_rules, new_rules = [await _read_rules(store, version, path) for version in (base, commit)]
                if old_rules != new_rules or not has_same_drivers:
                    violations.append(f"{path} changes which files have a git filter. Only the user may do that.")
        new_blobs = {
            path: after[path][1]
            for path in changed_paths
            if path in after and after[path][0] in REGULAR_FILE_MODES
        }
        return violations + await _check_contents(runner, store, before, new_blobs)


async def _read_rules(store: CommitStore, commit: str, path: str) -> list[list[bytes]]:
    """Return the lines of the attributes file at `path` that set or unset a filter, split into fields."""
    lines = (await store.read_file(commit, path) or b"").splitlines()
    return [rule.split() for rule in lines if _FILTER_ATTRIBUTE.search(rule) and not rule.startswith(b"#")]


def _check_filter_programs(runner: FilterRunner, changed_paths: list[str]) -> list[str]:
    """Return a message for each of `changed_paths` that is a filter script or `.lfsconfig`.

    Git runs filter scripts outside the sandbox, and uploads LFS objects to the URL in `.lfsconfig`.
    """
    arguments = re.split(r"""[\s"';|&<>()]+""", " ".join(runner.commands.values()))
    protected_paths = {".lfsconfig", *(argument.removeprefix("./").removeprefix("/") for argument in arguments)}
    return [
        f"{path} is part of the user's git filter setup. Only the user may change it."
        for path in changed_paths
        if path in protected_paths
    ]


async def _check_contents(
    runner: FilterRunner, store: CommitStore, before: dict[str, TreeEntry], new_blobs: dict[str, str]
) -> list[str]:
    """Return a message for each of `new_blobs` that copies or edits the encoded form of a filtered file.

    A workspace has only that form, such as ciphertext or an LFS pointer.
    """
    blob_ids = set(new_blobs.values()) - {_EMPTY_BLOB_ID}
    copied_paths = [path for path, (_, blob_id) in before.items() if blob_id in blob_ids]
    drivers = await runner.get_drivers([*new_blobs, *copied_paths])
    sources = {before[path][1]: path for path in copied_paths if path in drivers}
    stored_blobs = {(drivers[path], before[path][1]) for path in copied_paths if path in drivers}

    async def is_file_encoded(path: str) -> bool:
        driver = drivers[path]
        _, blob_id = before[path]
        return driver == LFS_DRIVER or (await runner.smudge_blob(path, driver, blob_id)).object_id != blob_id

    violations = []
    for path, blob_id in new_blobs.items():
        driver = drivers.get(path)
        if (driver, blob_id) in stored_blobs:
            continue
        if (source := sources.get(blob_id)) and await is_file_encoded(source):
            violations.append(
                f"{path} is a copy of {source} as the git filter {drivers[source]} encodes it, "
                "but that filter does not apply to the new path."
            )
        elif driver == LFS_DRIVER:
            if (await store.run_git("cat-file", "blob", blob_id)).startswith(_LFS_POINTER_PREFIX):
                violations.append(f"{path} is an edited Git LFS pointer. Replace the whole file, or restore it.")
        elif driver and path in before and await is_file_encoded(path):
            violations.append(
                f"{path} is encoded by the git filter {driver}, so the workspace does not have its content "
                "and a change would destroy it. Restore the file."
            )
    return violations
