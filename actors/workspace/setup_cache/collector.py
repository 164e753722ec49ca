"""Collects the declared inputs of setup commands."""

import os
from collections.abc import Iterable
from pathlib import Path

from shipfold.actors import safe_files
from shipfold.actors.git.objects import DIRECTORY_MODE, TreeEntry
from shipfold.actors.workspace.setup_cache.key import InputScope


class UndeclaredInputsError(Exception):
    """A setup command may read files that no manifest or command declares."""


class InputCollector:
    """Reads the files of a workspace in which setup has run, and records which of them are inputs."""

    def __init__(self, root: Path, listing: dict[str, TreeEntry], output_paths: Iterable[str]) -> None:
        """`listing` has the tracked entries under `root`, and `output_paths` has the paths that setup created."""
        self.listing = listing
        self.output_paths = list(output_paths)
        self.scope: InputScope = "manifests"
        self.paths: set[str] = set()
        self._root = root

    def resolve_path(self, directory: str, path: str) -> str:
        """Return `path`, which is relative to `directory`, relative to the root. It must be inside the root."""
        resolved_path = os.path.normpath(os.path.join(directory, path))
        if os.path.isabs(resolved_path) or resolved_path.partition("/")[0] == "..":
            raise UndeclaredInputsError(f"{path} is outside the project")
        return resolved_path

    def add_path(self, directory: str, path: str) -> None:
        """Add `path`, which is relative to `directory`, as an input, whether or not it exists."""
        self.paths.add(os.path.normpath(os.path.join(directory, path)))

    def read_input(self, directory: str, path: str) -> str | None:
        """Add `path` as an input and return its text, or None if the commit has no such file."""
        path = self.resolve_path(directory, path)
        self.paths.add(path)
        entry = self.listing.get(path)
        if entry is None or entry[0] == DIRECTORY_MODE:
            return None
        return self.read_text(path)

    def read_text(self, path: str) -> str:
        """Return the text of the file at `path`, relative to the root. Raise OSError if it is a symlink."""
        with safe_files.open_parent_directory(self._root, path) as (parent, name):
            return safe_files.read_file(parent, name).decode("utf-8-sig")


def require_known_options(arguments: Iterable[str], known_options: Iterable[str]) -> None:
    """Raise UndeclaredInputsError unless each of `arguments`, without any `=VALUE`, is in `known_options`."""
    unknown_options = {argument.partition("=")[0] for argument in arguments}.difference(known_options)
    if unknown_options:
        raise UndeclaredInputsError(f"unknown arguments: {sorted(unknown_options)}")
