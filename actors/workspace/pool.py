"""The pool of workspace directories. An entry is locked by one worker at a time, and reused by later tasks."""

import fcntl
import itertools
import marshal
import os
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from shipfold.actors import safe_files
from shipfold.actors.git.boot_id import get_boot_id
from shipfold.actors.git.objects import DIRECTORY_MODE, SUBMODULE_MODE, TreeEntry
from shipfold.actors.safe_files import StatFingerprint
from shipfold.actors.workspace.setup_cache.key import SetupInputs
from shipfold.events.limits import WORKSPACE_RETENTION_DAYS

_WRITABLE_SUBDIRECTORIES = ("tree", "home", "tmp", "cache")  # Commands can write nowhere else in an entry.
_LOCK_FILE_NAME = "lock"
_SECONDS_PER_DAY = 86_400

# Keyed by path relative to the directory of a pool entry. The value for a directory is None.
type Fingerprints = dict[str, StatFingerprint | None]


@dataclass
class PoolEntry:
    """A locked workspace directory, and what is known about the files in it."""

    directory: Path
    lock_descriptor: int
    # Files that are known to match a commit, keyed by path relative to the work tree.
    tracked_files: dict[str, tuple[TreeEntry, StatFingerprint]] = field(default_factory=dict)
    setup_outputs: Fingerprints = field(default_factory=dict)
    setup_inputs: SetupInputs = field(default_factory=SetupInputs)
    setup_key: str = ""  # A digest of the setup inputs. Empty unless `setup_outputs` is from a complete setup.

    @property
    def work_tree(self) -> Path:
        return self.directory / "tree"

    def invalidate_setup(self) -> None:
        self.setup_outputs = {}
        self.setup_inputs = SetupInputs()
        self.setup_key = ""

    def remove_unexpected_files(self, listing: dict[str, TreeEntry]) -> None:
        """Remove everything except unmodified files of `listing` and setup outputs.

        If any setup output is missing, modified or replaced by a file of `listing`, remove all of them.
        """
        reusable_files = {
            path: (entry, fingerprint)
            for path, (entry, fingerprint) in self.tracked_files.items()
            if listing.get(path) == entry
        }
        expected: Fingerprints = dict.fromkeys(_WRITABLE_SUBDIRECTORIES) | self.setup_outputs
        for path, (mode, _) in listing.items():
            if mode in (DIRECTORY_MODE, SUBMODULE_MODE):
                expected[f"tree/{path}"] = None
        for path, (_, fingerprint) in reusable_files.items():
            expected[f"tree/{path}"] = fingerprint

        retained_paths = {path for name in _WRITABLE_SUBDIRECTORIES for path in self._prune_path(name, expected)}
        self.tracked_files = {
            path: record for path, record in reusable_files.items() if f"tree/{path}" in retained_paths
        }
        is_output_replaced = any(self.setup_outputs.get(f"tree/{path}") for path in listing)
        if is_output_replaced or not retained_paths.issuperset(self.setup_outputs):
            self.invalidate_setup()
            self.remove_unexpected_files(listing)
        for name in _WRITABLE_SUBDIRECTORIES:
            (self.directory / name).mkdir(exist_ok=True)

    def list_fingerprints(self, subdirectory: str) -> Iterator[tuple[str, StatFingerprint | None]]:
        """Yield the path and fingerprint of everything under `subdirectory`. No command may be running."""
        for entry in os.scandir(self.directory / subdirectory):
            path = f"{subdirectory}/{entry.name}"
            if not entry.is_dir(follow_symlinks=False):
                yield path, safe_files.get_fingerprint(entry.stat(follow_symlinks=False))
            elif path != "tree/.git":
                mode = entry.stat().st_mode
                if not _is_accessible_directory(mode):  # `remove_unexpected_files` would remove it.
                    os.chmod(entry.path, mode | stat.S_IRWXU)
                yield path, None
                yield from self.list_fingerprints(path)

    def save_state(self) -> None:
        """Write the state file atomically, for the next task that acquires this entry."""
        temp_file = self.directory / "draft"
        state = (self.tracked_files, self.setup_outputs, self.setup_key, *self.setup_inputs)
        temp_file.write_bytes(marshal.dumps(state))
        temp_file.replace(_get_state_file(self.directory))

    def load_state(self) -> None:
        """Read and delete the state file. Without a valid one, as after a crash or reboot, clear the directory."""
        state_file = _get_state_file(self.directory)
        try:
            state = marshal.loads(state_file.read_bytes())
            self.tracked_files, self.setup_outputs, self.setup_key, input_scope, input_paths = state
            self.setup_inputs = SetupInputs(input_scope, input_paths)
        except FileNotFoundError, EOFError, ValueError, TypeError:
            _clear_directory(self.directory)
        state_file.unlink(missing_ok=True)

    def _prune_path(self, path: str, expected: Fingerprints) -> Iterator[str]:
        """Remove everything at or under `path` that differs from `expected`, and yield the retained paths."""
        absolute_path = f"{self.directory}/{path}"
        with suppress(FileNotFoundError):
            stat_result = os.lstat(absolute_path) if path in expected else None
            if stat_result and expected[path] is None and _is_accessible_directory(stat_result.st_mode):
                yield path
                for name in os.listdir(absolute_path):
                    yield from self._prune_path(f"{path}/{name}", expected)
            elif stat_result and expected[path] == safe_files.get_fingerprint(stat_result):
                yield path
            else:
                safe_files.remove_path(absolute_path)


@contextmanager
def acquire_pool_entry(pool_directory: Path, purpose: str) -> Iterator[PoolEntry]:
    """Lock and yield the first free entry. One is locked while its owner or any of its commands is running."""
    for number in itertools.count(1):
        directory = pool_directory / f"{purpose}{number}"
        with suppress(FileNotFoundError):  # `remove_stale_entries` removed it concurrently.
            directory.mkdir(parents=True, exist_ok=True)
        with _try_lock(directory) as lock_descriptor:
            if lock_descriptor is not None:
                yield PoolEntry(directory, lock_descriptor)
                return


def remove_stale_entries(home: Path, max_idle_days: float = WORKSPACE_RETENTION_DAYS) -> None:
    """Remove each unlocked entry under `home` that has no state file or was unused for `max_idle_days`."""
    for directory in list(home.glob("work/*/*")):
        if not _is_stale(directory, max_idle_days):
            continue
        with _try_lock(directory) as lock_descriptor:
            if lock_descriptor is not None and _is_stale(directory, max_idle_days):
                _clear_directory(directory)
                (directory / _LOCK_FILE_NAME).unlink()
                with suppress(OSError):  # Another worker has acquired the entry.
                    directory.rmdir()


def _is_accessible_directory(mode: int) -> bool:
    return stat.S_ISDIR(mode) and mode & stat.S_IRWXU == stat.S_IRWXU


def _get_state_file(directory: Path) -> Path:
    return directory / f"state-{get_boot_id()}"


def _is_stale(directory: Path, max_idle_days: float) -> bool:
    try:
        idle_seconds = time.time() - _get_state_file(directory).stat().st_mtime
    except FileNotFoundError:
        return True
    return idle_seconds >= max_idle_days * _SECONDS_PER_DAY


def _clear_directory(directory: Path) -> None:
    for path in directory.iterdir():
        if path.name != _LOCK_FILE_NAME:
            safe_files.remove_path(path)


@contextmanager
def _try_lock(directory: Path) -> Iterator[int | None]:
    """Yield the descriptor of the locked lock file of `directory`, or None if the lock is unavailable.

    The flock is never released explicitly, so it lasts until every process that inherited it has exited.
    """
    lock_file = directory / _LOCK_FILE_NAME
    descriptor = None
    is_locked = False
    try:
        with suppress(BlockingIOError, FileNotFoundError):
            descriptor = os.open(lock_file, os.O_RDONLY | os.O_CREAT, 0o600)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_locked = os.path.samestat(os.fstat(descriptor), os.stat(lock_file))
        yield descriptor if is_locked else None
    finally:
        if descriptor is not None:
            os.close(descriptor)
