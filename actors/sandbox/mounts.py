"""Describes a policy's namespaces and mounts as bubblewrap options, which `launcher.namespaces` also accepts."""

import os
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from shipfold.actors.sandbox import pth_files
from shipfold.actors.sandbox.policy import Access, Policy, get_access

_ISOLATION_OPTIONS = ("--unshare-all", "--die-with-parent", "--new-session", "--as-pid-1", "--cap-drop", "ALL")
_PRIVATE_MOUNT_OPTIONS = ("--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp")
# A second mount of `Policy.temp_directory`, with a path short enough for Unix sockets, such as Chromium's.
_TEMP_MOUNT_POINT = "/tmp/own"
PROBE_OPTIONS = [*_ISOLATION_OPTIONS, "--ro-bind", "/", "/", *_PRIVATE_MOUNT_OPTIONS]


def build_options(policy: Policy) -> list[str]:
    """Return the options that create the namespaces and the file system for `policy`."""
    options = list(_ISOLATION_OPTIONS)
    if policy.shares_network:
        options.append("--share-net")
    options += _PRIVATE_MOUNT_OPTIONS
    rules = policy.build_rules()
    read_only_tmpfs_paths = ["/"]
    for path, access in rules.items():
        if access != Access.NONE:
            options += ["--bind" if access == Access.WRITE else "--ro-bind", str(path), str(path)]
        elif path.is_dir():
            options += ["--tmpfs", str(path)]
            read_only_tmpfs_paths.append(str(path))
        else:
            options += ["--ro-bind", os.devnull, str(path)]
    placeholders = pth_files.find_hidden_entries(rules)
    for path in placeholders:
        options += ["--dir", str(path.resolve())]
    # Only real paths are mounted, so the symlinks that lead to them are recreated.
    visible_paths = (*policy.read_paths, *policy.write_paths, *placeholders)
    for symlink in _list_symlinks(visible_paths):
        if get_access(symlink, rules) == Access.NONE:
            options += ["--symlink", os.readlink(symlink), str(symlink)]
    if policy.temp_directory:
        options += ["--bind", str(policy.temp_directory), _TEMP_MOUNT_POINT]
    for mount_point in read_only_tmpfs_paths:
        options += ["--remount-ro", mount_point]
    return [*options, "--chdir", "/"]


def build_variables(policy: Policy) -> dict[str, str]:
    """Return the environment variables that refer to the mounts of `build_options`."""
    return {"TMPDIR": _TEMP_MOUNT_POINT} if policy.temp_directory else {}


def _list_symlinks(paths: Iterable[Path]) -> list[Path]:
    """Return every symlink that resolving the existing ones of `paths` follows, in sorted order."""
    symlinks: set[Path] = set()

    @cache  # Hundreds of executables share a few parent directories.
    def resolve_path(path: str) -> str:
        parent, name = os.path.split(path)
        if parent == path:
            return path
        resolved_parent = resolve_path(parent)
        component = os.path.normpath(os.path.join(resolved_parent, name))
        if not os.path.islink(component):
            return component
        symlinks.add(Path(component))
        return resolve_path(os.path.join(resolved_parent, os.readlink(component)))

    for path in filter(os.path.exists, paths):
        resolve_path(str(path))
    return sorted(symlinks)
