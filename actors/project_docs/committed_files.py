"""Reads the files of one commit, following symlinks and `@file` imports only within that commit."""

import io
import os
import posixpath
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from shipfold.actors.analysis.markdown import MarkdownDocument
from shipfold.actors.git.commit_store import CommitStore
from shipfold.actors.git.objects import DIRECTORY_MODE, REGULAR_FILE_MODES, SYMLINK_MODE, TreeEntry
from shipfold.events.limits import KIB

MAX_SYMLINK_DEPTH = 8
MAX_IMPORTS_PER_FILE = 50
MAX_PARSED_BYTES = 256 * KIB
_CODE_SPAN = re.compile(r"(`+)[^`]+\1")
_IMPORT = re.compile(r"(?<![^\s(*])@((?:\\ |[^\s#*])+)")


@dataclass
class CommittedFiles:
    """The files of a commit. Paths are relative to its root."""

    store: CommitStore
    entries: dict[str, TreeEntry]
    _contents: dict[str, bytes] = field(default_factory=dict)  # By object id.

    async def load_contents(self, paths: Iterable[str]) -> None:
        """Read the files and symlinks at `paths` with one git process, for later calls to use."""
        object_ids = sorted({self.entries[path][1] for path in paths} - self._contents.keys())
        if not object_ids:
            return
        request = "".join(f"{object_id}\n" for object_id in object_ids).encode()
        response = io.BytesIO(await self.store.run_cached_git("cat-file", "--batch", input=request))
        for object_id in object_ids:
            size = int(response.readline().split()[-1])
            self._contents[object_id] = response.read(size + 1)[: min(size, MAX_PARSED_BYTES)]

    async def resolve_path(self, path: str) -> str | None:
        """Return `path` without symlinks, or None if it is missing, leaves the repository or has a cycle."""
        resolved_parts: list[str] = []
        pending_parts = path.split("/")
        symlink_count = 0
        while pending_parts:
            part = pending_parts.pop(0)
            if part in ("", "."):
                continue
            if part == ".." and resolved_parts:
                resolved_parts.pop()
                continue
            current_path = "/".join([*resolved_parts, part])
            if current_path not in self.entries:
                return None
            if self.entries[current_path][0] != SYMLINK_MODE:
                resolved_parts.append(part)
                continue
            symlink_count += 1
            target = os.fsdecode(await self._read_content(current_path))
            if symlink_count > MAX_SYMLINK_DEPTH or target.startswith("/"):
                return None
            pending_parts[:0] = target.split("/")
        return "/".join(resolved_parts)

    async def resolve_file(self, path: str) -> str | None:
        """Like `resolve_path`, and None unless the result is a regular file with a printable path."""
        real_path = await self.resolve_path(path)
        if real_path and real_path.isprintable() and self.entries[real_path][0] in REGULAR_FILE_MODES:
            return real_path
        return None

    async def list_linked_files(self, symlink_path: str) -> list[str]:
        """Return the paths below `symlink_path`, if it is a symlink to a directory."""
        target = await self.resolve_path(symlink_path)
        return [
            symlink_path + path.removeprefix(target)
            for path, (mode, _) in self.entries.items()
            if target and path.startswith(f"{target}/") and mode != DIRECTORY_MODE
        ]

    async def read_document(self, path: str) -> MarkdownDocument:
        """Return the file that `path` resolves to, or an empty document if it is missing or binary."""
        real_path = await self.resolve_file(path)
        document = MarkdownDocument.from_bytes(await self._read_content(real_path) if real_path else None)
        return MarkdownDocument("" if "\0" in document.text else document.text.replace("\r", "\n"))

    async def list_imports(self, document: MarkdownDocument, directories: Iterable[str]) -> list[str]:
        """Return the files that `document` imports with `@path` outside code, relative to one of `directories`."""
        if "@" not in document.text:
            return []
        paragraphs = (_CODE_SPAN.sub("", token.content) for token in document.tokens if token.type == "inline")
        references = dict.fromkeys(_IMPORT.findall("\n".join(paragraphs)))
        imported_paths = []
        for reference in references:
            relative_path = reference.replace("\\ ", " ").rstrip(".,;:!?)")
            if relative_path.startswith(("/", "~")):
                continue
            for directory in directories:
                if real_path := await self.resolve_file(posixpath.join(directory, relative_path)):
                    imported_paths.append(real_path)
                    break
        return imported_paths[:MAX_IMPORTS_PER_FILE]

    async def _read_content(self, path: str) -> bytes:
        await self.load_contents([path])
        return self._contents[self.entries[path][1]]
