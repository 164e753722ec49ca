"""Accesses files in a directory that sandboxed commands can modify, without following symlinks.

Each path component is opened relative to its parent's descriptor, so a concurrently created symlink is safe too.
"""

import errno
import os
import shutil
import stat
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from operator import attrgetter
from pathlib import Path, PurePosixPath

from shipfold.events.errors import InvalidInputError
from shipfold.events.limits import MAX_FILE_BYTES, MIB

DISK_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.EROFS)

_OPEN_FLAGS = os.O_NOFOLLOW | os.O_NONBLOCK | os.O_CLOEXEC  # Without O_NONBLOCK, opening a FIFO would block.
_DIRECTORY_FLAGS = os.O_RDONLY | os.O_DIRECTORY | _OPEN_FLAGS

# The ctime in nanoseconds, inode, size and mode. Any modification changes it, because no process can set a ctime.
type StatFingerprint = tuple[int, int, int, int]

get_fingerprint: Callable[[os.stat_result], StatFingerprint] = attrgetter(
    "st_ctime_ns", "st_ino", "st_size", "st_mode"
)


@contextmanager
def open_directory(name: str | Path, parent_descriptor: int | None = None) -> Iterator[int]:
    """Yield a descriptor for the directory `name`, which is relative to `parent_descriptor` if that is given."""
    descriptor = os.open(name, _DIRECTORY_FLAGS, dir_fd=parent_descriptor)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def open_parent_directory(root: Path, path: str, *, create_parents: bool = False) -> Iterator[tuple[int, str]]:
    """Yield a descriptor for the parent directory of `path`, which is relative to `root`, and its base name."""
    *directory_names, base_name = PurePosixPath(path).parts or (".",)
    descriptor = os.open(root, _DIRECTORY_FLAGS)
    try:
        for name in directory_names:
            if create_parents:
                with suppress(FileExistsError):
                    os.mkdir(name, dir_fd=descriptor)
            parent_descriptor = descriptor
            descriptor = os.open(name, _DIRECTORY_FLAGS, dir_fd=parent_descriptor)
            os.close(parent_descriptor)
        yield descriptor, base_name
    finally:
        os.close(descriptor)


def read_file(directory_descriptor: int, name: str) -> bytes:
    """Return the content of `name`. Raise InvalidInputError if it is not a regular file or is too large."""
    with open(_open_regular_file(directory_descriptor, name, os.O_RDONLY), "rb") as file:
        if os.fstat(file.fileno()).st_size > MAX_FILE_BYTES:
            raise InvalidInputError(f"{name} exceeds the limit of {MAX_FILE_BYTES // MIB} MiB for one file")
        return file.read()


def write_file(directory_descriptor: int, name: str, data: bytes) -> None:
    """Write `name` in place, which preserves its mode. Raise InvalidInputError if it is not a regular file."""
    with open(_open_regular_file(directory_descriptor, name, os.O_WRONLY | os.O_CREAT), "wb") as file:
        file.truncate()
        file.write(data)


def remove_path(path: str | Path) -> None:
    """Remove a file or a directory tree, even if it is read-only. No command may be modifying `path`."""
    if not os.path.isdir(path) or os.path.islink(path):
        with suppress(FileNotFoundError):
            os.unlink(path)
        return
    try:
        shutil.rmtree(path)
    except OSError, RecursionError:  # For example, the directories of Go's module cache are read-only.
        subprocess.run(["chmod", "-R", "u+rwX", path], capture_output=True)
        subprocess.run(["rm", "-rf", path], capture_output=True)


def _open_regular_file(directory_descriptor: int, name: str, flags: int) -> int:
    descriptor = os.open(name, flags | _OPEN_FLAGS, 0o666, dir_fd=directory_descriptor)
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise InvalidInputError(f"{name} is not a regular file")
    return descriptor
