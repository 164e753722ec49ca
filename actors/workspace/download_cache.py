"""Download and build caches of gates. Each gate gets a private copy of what the base commit's gates cached.

Agents write tests and build scripts too, so a gate on any other commit must not write a cache that others read.
"""

import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from shipfold.actors import safe_files


def seed_gate_cache(shared_directory: Path, private_directory: Path) -> None:
    """Copy the gate cache in `shared_directory` to `private_directory`, which is left empty on failure."""
    try:
        _copy_directory(shared_directory / "gate", private_directory)
    except OSError:  # The shared cache does not exist, or was replaced during the copy.
        safe_files.remove_path(private_directory)
        private_directory.mkdir()


def publish_gate_cache(private_directory: Path, shared_directory: Path) -> None:
    """Replace the gate cache in `shared_directory` with a copy of `private_directory`."""
    shared_directory.mkdir(parents=True, exist_ok=True)
    temp_directory = Path(tempfile.mkdtemp(dir=shared_directory, prefix="draft-"))
    with suppress(OSError):  # A missing cache only costs time.
        _copy_directory(private_directory, temp_directory / "new")
        with suppress(FileNotFoundError):
            (shared_directory / "gate").rename(temp_directory / "old")
        (temp_directory / "new").rename(shared_directory / "gate")
    safe_files.remove_path(temp_directory)


def _copy_directory(source: Path, target: Path) -> None:
    """Copy without timestamps. Go updates the mtime of an old cache file on use, which would invalidate setup."""
    shutil.copytree(source, target, symlinks=True, copy_function=shutil.copy, dirs_exist_ok=True)
