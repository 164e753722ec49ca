"""Finds the blobs that serialized events refer to."""

import re
from collections.abc import Iterable, Mapping

from shipfold.bus.blobs import BlobInfo, BlobStore

_HASH_PATTERN = re.compile(rb"[0-9a-f]{64}|[0-9a-f]{40}")


async def find_referenced_blobs(
    blobs: BlobStore, inventory: Mapping[str, BlobInfo], payloads: Iterable[bytes]
) -> set[str]:
    """Return the names in `inventory` that `payloads` refer to, including the ancestors of each commit.

    Every hash counts as a reference, regardless of its field, so that a new event field needs no change here.
    """
    pending_hashes = {match.decode() for payload in payloads for match in _HASH_PATTERN.findall(payload)}
    referenced_names: set[str] = set()
    while pending_hashes:
        digest = pending_hashes.pop()
        commit_name = f"commit-{digest}"
        new_names = {name for name in (digest, f"root-{digest}", commit_name) if name in inventory}
        new_names -= referenced_names
        referenced_names |= new_names
        if commit_name in new_names:
            first_chunk = await blobs.read_first_chunk(inventory[commit_name])
            parent_commit = first_chunk.partition(b"\n")[0].decode()
            pending_hashes.add(parent_commit)
    return referenced_names
