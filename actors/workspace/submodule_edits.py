"""Finds the submodule files that a command changed. A run commits to the superproject only."""

import os
from pathlib import Path

from shipfold.actors import safe_files
from shipfold.actors.git.objects import REGULAR_FILE_MODES, GitObject, TreeEntry
from shipfold.events.errors import InvalidInputError


def find_submodule_edits(
    root: Path, submodule_entries: dict[str, TreeEntry], fingerprints: dict[str, safe_files.StatFingerprint]
) -> dict[str, str]:
    """Return each file of `submodule_entries` that differs under `root`, with the reason for not committing it.

    `fingerprints` has the stat results of files that are known to be unchanged, which are not read.
    """
    return {
        path: "it is in a submodule, which this run cannot change"
        for path, (mode, blob_id) in submodule_entries.items()
        if mode in REGULAR_FILE_MODES and _is_modified(root, path, blob_id, fingerprints.get(path))
    }


def _is_modified(root: Path, path: str, blob_id: str, fingerprint: safe_files.StatFingerprint | None) -> bool:
    try:
        if safe_files.get_fingerprint(os.lstat(f"{root}/{path}")) == fingerprint:
            return False
        with safe_files.open_parent_directory(root, path) as (directory, name):
            content = safe_files.read_file(directory, name)
        # The submodule's attributes may have converted its line endings on checkout.
        return all(
            GitObject("blob", data).object_id != blob_id for data in (content, content.replace(b"\r\n", b"\n"))
        )
    except OSError, InvalidInputError:
        return True
