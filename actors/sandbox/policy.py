"""The access policy for sandboxed commands, and the result of translating it for a backend."""

import os
import stat
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cache
from pathlib import Path
from typing import Literal

from shipfold.actors.network_addresses import Address

# True: the host's network. False: a private loopback only. "restricted": that and `Policy.allowed_addresses`.
type NetworkMode = bool | Literal["restricted"]


class Access(IntEnum):
    """The level of access to a path. A higher value includes the lower ones."""

    NONE = 0
    READ = 1
    WRITE = 2


@dataclass(frozen=True)
class Policy:
    """The files and network addresses that commands may access."""

    read_paths: tuple[Path, ...] = ()
    write_paths: tuple[Path, ...] = ()
    hidden_paths: tuple[Path, ...] = ()  # Inaccessible even if a parent directory is granted.
    network: NetworkMode = True
    temp_directory: Path | None = None  # The element of `write_paths` that is $TMPDIR.
    # What a restricted network reaches. shipfold relays these through listeners on the `LoopbackInterface`,
    # so a backend only has to confine commands to those listeners and to their own servers.
    allowed_addresses: tuple[Address, ...] = ()
    # Python packages that are hidden like `hidden_paths`, while their parent directories can still be listed.
    installed_copies: tuple[Path, ...] = ()

    @property
    def shares_network(self) -> bool:
        return self.network is True

    def build_rules(self) -> dict[Path, Access]:
        """Return the access by real path, with parents before children. A path's nearest rule applies to it.

        Paths that do not exist are omitted, and so are grants that a parent's rule already covers.
        """
        paths_by_access = {
            Access.NONE: (*self.hidden_paths, *self.installed_copies),
            Access.READ: self.read_paths,
            Access.WRITE: self.write_paths,
        }
        requested_access = {}
        for access, paths in paths_by_access.items():
            for path in paths:
                real_path = Path(os.path.realpath(path))
                if os.path.exists(real_path):
                    requested_access[real_path] = access
        rules: dict[Path, Access] = {}
        for path, access in sorted(requested_access.items()):
            inherited_access = get_access(path, rules)
            revokes_access = access == Access.NONE and inherited_access != Access.NONE
            if access > inherited_access or revokes_access:
                rules[path] = access
        return rules


@dataclass(frozen=True)
class Confinement:
    """The command prefixes, variables and kernel filters with which a backend enforces a policy."""

    supervisor_prefix: list[str] = field(default_factory=list)  # Prepended to the process supervisor's argv.
    command_prefix: list[str] = field(default_factory=list)  # Prepended to each command's argv.
    env: dict[str, str] = field(default_factory=dict)
    ruleset_descriptor: int = -1  # A Landlock ruleset, or -1.
    # With a filter, each command is restricted separately, and the process supervisor is outside the ruleset.
    seccomp_filter: bytes = b""
    has_private_loopback: bool = False  # The sandbox does not share the host's loopback interface.
    has_emulated_loopback: bool = False  # The seccomp supervisor provides it, and not a network namespace.


def get_access(path: Path, rules: dict[Path, Access]) -> Access:
    """Return the access in the rule for `path` or its nearest parent, or Access.NONE if `rules` have none."""
    for candidate in (path, *path.parents):
        if candidate in rules:
            return rules[candidate]
    return Access.NONE


@cache
def list_private_files(directory: Path) -> tuple[Path, ...]:
    """Return the entries under `directory` that this user can read and other users cannot, such as host keys."""
    private_paths: list[Path] = []
    for entry in os.scandir(directory):
        if entry.is_symlink() or not os.access(entry, os.R_OK):
            continue
        entry_stat = entry.stat()
        if entry_stat.st_mode & stat.S_IROTH:
            if entry.is_dir() and os.access(entry, os.X_OK):
                private_paths += list_private_files(Path(entry.path))
        elif entry_stat.st_size:
            private_paths.append(Path(entry.path))
    return tuple(private_paths)
