"""Serializes git objects and packs in process, because git would need five processes for each snapshot."""

import hashlib
import os
import secrets
import struct
import time
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from email.utils import parseaddr
from functools import cached_property
from pathlib import Path

FILE_MODE = "100644"
EXECUTABLE_MODE = "100755"
SYMLINK_MODE = "120000"
DIRECTORY_MODE = "40000"
SUBMODULE_MODE = "160000"
REGULAR_FILE_MODES = (FILE_MODE, EXECUTABLE_MODE)

_PACK_TYPE_NUMBERS = {"commit": 1, "tree": 2, "blob": 3}
_PACK_VERSION = 2
_COMPRESSION_LEVEL = 1
_INVALID_IDENTITY_CHARACTERS = str.maketrans("", "", "<>\n\0")

type TreeEntry = tuple[str, str]  # A mode and an object id.


@dataclass(frozen=True)
class GitObject:
    """A blob, tree or commit."""

    object_type: str
    content: bytes

    @cached_property
    def object_id(self) -> str:
        return hashlib.sha1(self._encode_loose(), usedforsecurity=False).hexdigest()

    def write_loose(self, objects_directory: Path) -> None:
        """Write the object atomically under `objects_directory`, unless it already exists there."""
        directory = f"{objects_directory}/{self.object_id[:2]}"
        object_path = f"{directory}/{self.object_id[2:]}"
        if os.path.exists(object_path):
            return
        os.makedirs(directory, exist_ok=True)
        temp_path = f"{directory}/tmp_obj_{secrets.token_hex(8)}"
        with open(temp_path, "wb") as file:
            file.write(zlib.compress(self._encode_loose(), _COMPRESSION_LEVEL))
        os.replace(temp_path, object_path)

    def encode_pack_entry(self) -> bytes:
        """Return the object as a pack entry: its type and size as a varint, then its compressed content."""
        size = len(self.content)
        header = [(_PACK_TYPE_NUMBERS[self.object_type] << 4) | (size & 0x0F)]
        size >>= 4
        while size:
            header[-1] |= 0x80
            header.append(size & 0x7F)
            size >>= 7
        return bytes(header) + zlib.compress(self.content, _COMPRESSION_LEVEL)

    def _encode_loose(self) -> bytes:
        return f"{self.object_type} {len(self.content)}\0".encode() + self.content


def build_tree(entries: dict[str, TreeEntry]) -> GitObject:
    """Return the tree object that has `entries`, which are keyed by file name."""
    records = []
    for name, (mode, object_id) in entries.items():
        # Git sorts a directory as if its name ended with a slash.
        sort_key = os.fsencode(f"{name}/" if mode == DIRECTORY_MODE else name)
        records.append((sort_key, os.fsencode(f"{mode} {name}\0") + bytes.fromhex(object_id)))
    return GitObject("tree", b"".join(record for _, record in sorted(records)))


def build_commit(tree_id: str, parent: str, message: str, author: str) -> GitObject:
    """Return a commit object with the current time. `parent` is empty for a root commit."""
    name, email = (part.translate(_INVALID_IDENTITY_CHARACTERS).strip() for part in parseaddr(author))
    identity = f"{name or email} <{email}> {int(time.time())} {time.strftime('%z')}"
    lines = [f"tree {tree_id}"]
    if parent:
        lines.append(f"parent {parent}")
    lines += [f"author {identity}", f"committer {identity}", "", message.replace("\0", "").strip(), ""]
    return GitObject("commit", "\n".join(lines).encode(errors="replace"))


def build_pack(objects: Iterable[GitObject]) -> bytes:
    """Return a pack file that has `objects`, without deltas."""
    entries = [git_object.encode_pack_entry() for git_object in objects]
    pack = b"".join([struct.pack(">4sII", b"PACK", _PACK_VERSION, len(entries)), *entries])
    return pack + hashlib.sha1(pack, usedforsecurity=False).digest()
