"""Loads the changed files between two commits, once for all checks that inspect them."""

import io
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from shipfold.actors.git.commit_store import CommitStore
from shipfold.events.limits import MIB

MAX_TEXT_BYTES = 2 * MIB  # The text of a larger file is represented by its blob id.


@dataclass(frozen=True)
class FileVersion:
    """The git mode and blob id of a file on one side of a diff. Both are zeros if the file is absent."""

    mode: str
    blob_id: str

    @property
    def exists(self) -> bool:
        return int(self.mode) != 0


@dataclass(frozen=True)
class Diff:
    """The files that differ between the commits `base` and `commit`."""

    base: str
    commit: str
    files: set[str]  # All paths in `commit`.
    entries: dict[str, tuple[FileVersion, FileVersion]]  # The old and new version of each changed path.
    old_texts: dict[str, str]  # The changed files that exist in `base`.
    new_texts: dict[str, str]  # The changed files that exist in `commit`.

    @cached_property
    def base_files(self) -> set[str]:
        return self.files.difference(self.entries).union(self.old_texts)


async def read_diff(store: CommitStore, base: str, commit: str) -> Diff:
    """Return the diff from `base` to `commit`, with the text of every changed file."""
    entries = {
        path: (FileVersion(old_mode, old_blob_id), FileVersion(new_mode, new_blob_id))
        for path, (old_mode, new_mode, old_blob_id, new_blob_id) in (
            await store.diff_commits(base, commit)
        ).items()
    }
    texts = await _read_blob_texts(store, {version.blob_id for pair in entries.values() for version in pair})
    old_texts = {path: texts.get(old.blob_id, old.blob_id) for path, (old, _) in entries.items() if old.exists}
    new_texts = {path: texts.get(new.blob_id, new.blob_id) for path, (_, new) in entries.items() if new.exists}
    return Diff(base, commit, set(await store.list_files(commit)), entries, old_texts, new_texts)


async def read_text(store: CommitStore, commit: str, path: str) -> str:
    """Return the file `path` in `commit` decoded as UTF-8, or "" if it does not exist."""
    return (await store.read_file(commit, path) or b"").decode("utf-8-sig", "replace")


async def _read_blob_texts(store: CommitStore, object_ids: Iterable[str]) -> dict[str, str]:
    """Return, by id, the text of each object in `object_ids` that is a blob of at most MAX_TEXT_BYTES."""
    headers = await store.run_cached_git("cat-file", "--batch-check", input="\n".join(sorted(object_ids)).encode())
    blob_headers = [fields for fields in map(bytes.split, headers.splitlines()) if fields[1] == b"blob"]
    blob_ids = [blob_id for blob_id, _, size in blob_headers if int(size) <= MAX_TEXT_BYTES]
    stream = io.BytesIO(await store.run_cached_git("cat-file", "--batch", input=b"\n".join(blob_ids)))
    texts = {}
    for blob_id in blob_ids:
        size = int(stream.readline().split()[2])
        content = stream.read(size + 1)[:-1]  # git appends a newline to each object.
        texts[blob_id.decode()] = content.decode("utf-8-sig", errors="surrogateescape")
    return texts
