"""Converts the files of a workspace into a git tree, reading only those whose stat fingerprint has changed.

Git never traverses files that a command could modify. It would use the config of a nested repository, record that
repository as a gitlink, and could follow a symlink that replaces a directory during the traversal.
"""

import os
import re
import stat
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from shipfold.actors import safe_files
from shipfold.actors.git.gitignore import DEFAULT_IGNORE_PATTERNS, IgnoreRule, is_ignored, parse_ignore_rules
from shipfold.actors.git.line_endings import (
    AttributeRule,
    get_text_mode,
    normalize_line_endings,
    parse_attribute_rules,
)
from shipfold.actors.git.objects import (
    DIRECTORY_MODE,
    EXECUTABLE_MODE,
    FILE_MODE,
    SUBMODULE_MODE,
    SYMLINK_MODE,
    GitObject,
    TreeEntry,
    build_tree,
)
from shipfold.actors.safe_files import StatFingerprint
from shipfold.events.errors import InvalidInputError
from shipfold.events.limits import MAX_DIRECTORY_DEPTH, MAX_SNAPSHOT_BYTES, MIB

TIMESTAMP_RESOLUTION_NS = 12_000_000  # Two modifications within this interval may have the same timestamp.

_COARSE_TIMESTAMP_RESOLUTION_NS = 2_000_000_000  # For file systems that store only whole seconds.
# Git refuses to check out `.git`, in every spelling that some file system treats as that name.
_RESERVED_NAME = re.compile(r"(?is)(.*\\)?(\.git|git~1)[. ]*([:\\].*)?")
_GENERATED_DIRECTORY_MARKERS = {"pyvenv.cfg", "CACHEDIR.TAG"}  # They identify a venv or a build directory.
_MAX_DESCRIBED_FILES = 5

type _IgnoreRules = tuple[IgnoreRule, ...] | None  # None in an ignored directory: only committed files count.


@dataclass
class _DirectoryState:
    """A directory as of the last scan. Its dictionaries are keyed by base name."""

    tree_id: str = ""
    entries: dict[str, TreeEntry] = field(default_factory=dict)
    subdirectories: dict[str, _DirectoryState] = field(default_factory=dict)
    fingerprints: dict[str, StatFingerprint] = field(default_factory=dict)
    ignore_rules: _IgnoreRules = None
    attribute_rules: tuple[AttributeRule, ...] = ()


@dataclass(slots=True)
class _OpenDirectory:
    """A directory that the current scan is traversing."""

    descriptor: int
    prefix: str  # Its path relative to the root, with a trailing slash. Empty for the root.
    state: _DirectoryState
    ignore_rules: _IgnoreRules
    attribute_rules: tuple[AttributeRule, ...] = ()


class TreeScanner:
    """Scans one work tree incrementally, and collects the git objects for its next snapshot."""

    def __init__(
        self,
        root: Path,
        tree_id: str,
        listing: dict[str, TreeEntry],
        fingerprints: dict[str, StatFingerprint],
        file_mb: int,
    ) -> None:
        """`listing` has all entries of `tree_id`, and `fingerprints` has the files that are known to match it.

        A file that grows by more than `file_mb` MiB from its size in `listing` is omitted.
        """
        self.pending_objects: dict[str, GitObject] = {}  # For the pack of the next snapshot, by object id.
        self.omitted_files: dict[str, str] = {}  # The reason for each path that cannot be committed.
        self.secret_paths: set[str] = set()  # The paths of `omitted_files` that contain a secret.
        self.find_secret_name: Callable[[bytes], str | None] = lambda content: None
        self.read_blob: Callable[[str], bytes] = lambda blob_id: b""  # For the blobs of `committed_entries`.
        # Setup outputs and symlinks to granted files. They are excluded unless a command modifies them.
        self.excluded_files: dict[str, StatFingerprint] = {}
        # Ignore rules do not apply to these. A file that is only in snapshots is dropped once a rule matches it.
        self.committed_entries = listing

        self._root = root
        self._root_state = _DirectoryState(tree_id)
        self._file_mb = file_mb
        self._initial_sizes: dict[str, int] = {}
        self._scan_start_ns = 0
        self._remaining_bytes = 0
        self._paths_to_scan: set[str] | None = None  # None during a full scan.

        states = {"": self._root_state}
        for path, entry in listing.items():
            mode, object_id = entry
            parent_path, _, name = path.rpartition("/")
            parent_state = states[parent_path]
            parent_state.entries[name] = entry
            if mode == DIRECTORY_MODE:
                states[path] = parent_state.subdirectories[name] = _DirectoryState(object_id)
            elif path in fingerprints:
                parent_state.fingerprints[name] = fingerprints[path]
                _, _, self._initial_sizes[path], _ = fingerprints[path]
            elif mode != SUBMODULE_MODE:
                self._initial_sizes[path] = os.lstat(root / path).st_size

    @property
    def tree_id(self) -> str:
        """The id of the root tree as of the last scan."""
        return self._root_state.tree_id

    def describe_omitted_files(self) -> list[str]:
        """Return a message, with the reason, for each of the first files that the last scan omitted."""
        omitted_files = list(self.omitted_files.items())[:_MAX_DESCRIBED_FILES]
        return [f"{path} will not be committed: {reason}" for path, reason in omitted_files]

    def scan_tree(self, changed_paths: set[str] | None = None) -> str:
        """Scan the work tree and return its tree id. If `changed_paths` is given, scan only those paths."""
        self._scan_start_ns = time.time_ns()
        self._remaining_bytes = MAX_SNAPSHOT_BYTES
        if changed_paths is None:
            self.omitted_files = {}
            self.secret_paths = set()
            self._paths_to_scan = None
        else:
            for path in changed_paths:
                self.omitted_files.pop(path, None)
            self.secret_paths -= changed_paths
            # Each changed path and each of its ancestors.
            self._paths_to_scan = {
                path[: separator.start()] for path in changed_paths for separator in re.finditer("/|$", path)
            }
        default_rules = parse_ignore_rules("\n".join(DEFAULT_IGNORE_PATTERNS))
        with suppress(PermissionError), safe_files.open_directory(self._root) as descriptor:
            self._scan_directory(_OpenDirectory(descriptor, "", self._root_state, default_rules))
        return self.tree_id

    def _scan_directory(self, directory: _OpenDirectory) -> None:
        """Update `directory.state` from the files on disk."""
        state = directory.state
        prefix = directory.prefix
        names = os.listdir(directory.descriptor)
        is_new_directory = prefix and prefix[:-1] not in self.committed_entries
        if is_new_directory and not _GENERATED_DIRECTORY_MARKERS.isdisjoint(names):
            state.entries = {}
            return
        if directory.ignore_rules is not None and ".gitignore" in names:
            with suppress(OSError, InvalidInputError):
                text = os.fsdecode(safe_files.read_file(directory.descriptor, ".gitignore"))
                directory.ignore_rules += parse_ignore_rules(text, prefix.count("/"))
        if ".gitattributes" in names:
            with suppress(OSError, InvalidInputError):
                text = os.fsdecode(safe_files.read_file(directory.descriptor, ".gitattributes"))
                directory.attribute_rules += parse_attribute_rules(text, prefix.count("/"))
        if directory.attribute_rules != state.attribute_rules:  # Each modified file must be converted again.
            state.attribute_rules = directory.attribute_rules
            state.fingerprints = {
                name: fingerprint
                for name, fingerprint in state.fingerprints.items()
                if state.entries.get(name) == self.committed_entries.get(prefix + name)
            }

        entries = {name: entry for name, entry in state.entries.items() if entry[0] == SUBMODULE_MODE}
        has_same_rules = directory.ignore_rules == state.ignore_rules
        for name in names:
            path = prefix + name
            entry = state.entries.get(name)
            if name not in entries and (self._paths_to_scan is None or path in self._paths_to_scan):
                try:
                    stat_result = os.stat(name, dir_fd=directory.descriptor, follow_symlinks=False)
                    fingerprint = safe_files.get_fingerprint(stat_result)
                    is_unmodified = entry and state.fingerprints.get(name) == fingerprint
                    if not (is_unmodified and (has_same_rules or path in self.committed_entries)):
                        entry = self._scan_entry(directory, name, fingerprint)
                except FileNotFoundError:
                    entry = None
                except (OSError, InvalidInputError) as error:  # The previous entry remains.
                    self.omitted_files[path] = str(getattr(error, "strerror", error))
            if entry:
                entries[name] = entry

        if self._paths_to_scan is None:
            state.ignore_rules = directory.ignore_rules
        if entries != state.entries:
            state.subdirectories = {
                name: state.subdirectories[name] for name, (mode, _) in entries.items() if mode == DIRECTORY_MODE
            }
            state.entries = entries
            state.tree_id = self._add_pending_object(build_tree(entries))

    def _scan_entry(self, parent: _OpenDirectory, name: str, fingerprint: StatFingerprint) -> TreeEntry | None:
        """Return the tree entry for `name`, or None to exclude it. Raise InvalidInputError to omit a change."""
        path = parent.prefix + name
        _, _, _, file_mode = fingerprint
        is_directory = stat.S_ISDIR(file_mode)
        committed_entry = self.committed_entries.get(path)
        if committed_entry and (committed_entry[0] == DIRECTORY_MODE) != is_directory:
            committed_entry = None
        if not committed_entry and (
            _RESERVED_NAME.fullmatch(name) or self.excluded_files.get(path) == fingerprint
        ):
            return None
        if committed_entry and not is_directory:
            return self._scan_file(parent, name, fingerprint, committed_entry)

        rules = parent.ignore_rules
        if rules is None or is_ignored(rules, path, is_directory=is_directory):
            return self._scan_subdirectory(parent, name, None) if committed_entry else None
        if is_directory:
            return self._scan_subdirectory(parent, name, rules)
        return self._scan_file(parent, name, fingerprint, None)

    def _scan_subdirectory(self, parent: _OpenDirectory, name: str, rules: _IgnoreRules) -> TreeEntry | None:
        """Return the tree entry for the directory `name`, or None if it has no file to commit."""
        if parent.prefix.count("/") >= MAX_DIRECTORY_DEPTH:
            raise InvalidInputError(f"it is more than {MAX_DIRECTORY_DEPTH} directories deep")
        state = parent.state.subdirectories.get(name) or _DirectoryState()
        with safe_files.open_directory(name, parent.descriptor) as descriptor:
            prefix = f"{parent.prefix}{name}/"
            self._scan_directory(_OpenDirectory(descriptor, prefix, state, rules, parent.attribute_rules))
        if not state.entries:
            return None
        parent.state.subdirectories[name] = state
        return DIRECTORY_MODE, state.tree_id

    def _scan_file(
        self, parent: _OpenDirectory, name: str, fingerprint: StatFingerprint, committed_entry: TreeEntry | None
    ) -> TreeEntry | None:
        """Return the tree entry for the file `name`, or None if git cannot store a file of its type."""
        path = parent.prefix + name
        previous_entry = parent.state.entries.get(name)
        if previous_entry and parent.state.fingerprints.get(name) == fingerprint:
            return previous_entry

        _, _, size, file_mode = fingerprint
        if stat.S_ISLNK(file_mode) and name.lower() != ".gitmodules":  # Git refuses a symlink with that name.
            mode = SYMLINK_MODE
            content = os.fsencode(os.readlink(name, dir_fd=parent.descriptor))
        elif not stat.S_ISREG(file_mode):
            return None
        elif size - self._initial_sizes.get(path, 0) > self._file_mb * MIB:
            self.omitted_files[path] = (
                f"it adds more than {self._file_mb} MiB, the limit for one file (the user's setting file_mb)"
            )
            parent.state.fingerprints.pop(name, None)
            # Not `previous_entry`, which may be a snapshot of the partly written file.
            return committed_entry
        else:
            mode = EXECUTABLE_MODE if file_mode & stat.S_IXUSR else FILE_MODE
            content = safe_files.read_file(parent.descriptor, name)
            if parent.attribute_rules and b"\r\n" in content:
                content = normalize_line_endings(
                    content,
                    get_text_mode(parent.attribute_rules, path),
                    lambda: self.read_blob(committed_entry[1]) if committed_entry else b"",
                )

        blob = GitObject("blob", content)
        entry = (mode, blob.object_id)
        if entry != previous_entry:
            self._add_pending_blob(path, blob)
        if is_fingerprint_reliable(fingerprint, self._scan_start_ns):
            parent.state.fingerprints[name] = fingerprint
        return entry

    def _add_pending_blob(self, path: str, blob: GitObject) -> None:
        """Add `blob` to the next snapshot. Raise InvalidInputError if it has a secret or exceeds the limit."""
        if secret_name := self.find_secret_name(os.fsencode(path)) or self.find_secret_name(blob.content):
            self.secret_paths.add(path)
            raise InvalidInputError(f"it contains the secret {secret_name} or its placeholder")
        if len(blob.content) > self._remaining_bytes:
            raise InvalidInputError(f"one snapshot may add at most {MAX_SNAPSHOT_BYTES // MIB} MiB")
        self._remaining_bytes -= len(blob.content)
        self._add_pending_object(blob)

    def _add_pending_object(self, git_object: GitObject) -> str:
        self.pending_objects[git_object.object_id] = git_object
        return git_object.object_id


def is_fingerprint_reliable(fingerprint: StatFingerprint, now_ns: int) -> bool:
    """Return whether every modification of the file after `now_ns` changes `fingerprint`."""
    ctime_ns = fingerprint[0]
    resolution_ns = TIMESTAMP_RESOLUTION_NS if ctime_ns % 1_000_000_000 else _COARSE_TIMESTAMP_RESOLUTION_NS
    return now_ns - ctime_ns > resolution_ns
