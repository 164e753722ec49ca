"""Finds the `sys.path` entries of editable installs that a sandbox policy hides.

Python 3.15 prints a warning at every start for each `.pth` entry that does not exist. A backend that removes
hidden paths from the file system creates an empty directory for each of these entries.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from shipfold.actors.sandbox.policy import Access, get_access

# Relative to a granted directory: a library directory, a prefix, /usr, or the root of a version manager.
_LIBRARY_PATTERNS = (".", "lib", "local/lib", "versions/*/lib", "installs/python/*/lib")


def find_hidden_entries(rules: dict[Path, Access]) -> list[Path]:
    """Return the directories that a readable `.pth` file lists and that `rules` give no access to."""
    entries = {
        entry
        for directory, access in rules.items()
        if access == Access.READ
        for site_directory in find_site_directories(directory)
        for pth_file in site_directory.glob("*.pth")
        for entry in _read_entries(pth_file)
    }
    return sorted(entry for entry in entries if get_access(entry.resolve(), rules) == Access.NONE)


def find_site_directories(directory: Path) -> Iterator[Path]:
    """Yield the site-packages directories of the Python installations in the granted `directory`."""
    if not os.path.isdir(directory):  # Most granted paths are single executables, and globbing is slow.
        return
    yield from directory.glob("site-packages")
    for pattern in _LIBRARY_PATTERNS:
        if os.path.isdir(directory / pattern.partition("/")[0]):
            yield from directory.glob(f"{pattern}/python3*/*-packages")


def _read_entries(pth_file: Path) -> Iterator[Path]:
    """Yield the existing directories that `pth_file` adds to `sys.path`."""
    with suppress(OSError):
        for line in os.fsdecode(pth_file.read_bytes()).splitlines():
            entry = os.path.normpath(pth_file.parent / line.strip())
            if not line.startswith(("#", "import ", "import\t")) and os.path.isdir(entry):
                yield Path(entry)
