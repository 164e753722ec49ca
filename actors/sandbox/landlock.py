"""The Landlock backend, which requires no package and no privilege. See the kernel's userspace-api/landlock.

Landlock cannot filter by address or protect a file's metadata. Namespaces do that where the kernel allows them,
and a seccomp supervisor does it elsewhere.
"""

import ctypes
import os
import struct
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from shipfold.actors.sandbox import launcher_commands, mounts, seccomp
from shipfold.actors.sandbox.launcher import kernel
from shipfold.actors.sandbox.policy import Access, Confinement, Policy
from shipfold.events.errors import HaltError

# The ABI version that introduced each feature.
ABI_RENAME = 2
ABI_TRUNCATE = 3
ABI_TCP = 4
ABI_SCOPES = 6
ABI_UNIX_SOCKETS = 9

# These system call numbers are the same on every architecture.
_SYS_CREATE_RULESET = 444
_SYS_ADD_RULE = 445
_CREATE_RULESET_VERSION = 1
_RULE_PATH_BENEATH = 1

_EXECUTE = 1 << 0
_WRITE_FILE = 1 << 1
_READ_FILE = 1 << 2
_READ_DIR = 1 << 3
_MAKE_CHAR = 1 << 6
_MAKE_BLOCK = 1 << 11
_TRUNCATE = 1 << 14
_RESOLVE_UNIX = 1 << 16
_BASE_RIGHTS = (1 << 14) - 1  # All file system rights of ABI_RENAME.
_FILE_RIGHTS = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE | _RESOLVE_UNIX
_READ_RIGHTS = _EXECUTE | _READ_FILE | _READ_DIR | _RESOLVE_UNIX
_WRITE_RIGHTS = ~(_MAKE_CHAR | _MAKE_BLOCK)

_SCOPE_ABSTRACT_SOCKETS = 1 << 0
_SCOPE_SIGNALS = 1 << 1
_BIND_TCP = 1 << 0
_CONNECT_TCP = 1 << 1

_DEVICE_PATHS = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom")

_libc = ctypes.CDLL(None, use_errno=True)


def get_abi_version() -> int:
    """Return the kernel's Landlock ABI version, or 0 if Landlock is unavailable."""
    if sys.platform != "linux":
        return 0
    return max(0, _make_syscall(_SYS_CREATE_RULESET, None, 0, _CREATE_RULESET_VERSION))


def probe_backend() -> str:
    """Return why neither namespaces nor the seccomp supervisor can be used, or an empty string."""
    if sys.platform != "linux" or kernel.MACHINE not in kernel.AUDIT_ARCHITECTURES:
        return "the Landlock backend requires Linux on x86-64 or arm64"
    if not (namespace_error := launcher_commands.probe_namespaces()):
        return ""
    prefix = f"user namespaces are unavailable ({namespace_error}), and"
    if get_abi_version() < ABI_RENAME:
        return f"{prefix} Landlock is absent or older than Linux 5.19 (add it to the kernel's lsm= parameter)"
    if supervisor_error := launcher_commands.probe_supervisor():
        return (
            f"{prefix} the seccomp supervisor does not work ({supervisor_error}); it requires "
            "kernel.yama.ptrace_scope of at most 1, the tcp_diag module, and no other supervisor above shipfold"
        )
    return ""


def requires_supervisor() -> bool:
    """Return whether the seccomp supervisor is required because namespaces are unavailable."""
    return bool(launcher_commands.probe_namespaces())


def build_confinement(policy: Policy) -> Confinement:
    """Return the confinement for `policy`. Raise HaltError if this kernel cannot enforce it."""
    if requires_supervisor():
        return _build_supervised_confinement(policy)
    return Confinement(
        supervisor_prefix=launcher_commands.build_namespace_command(mounts.build_options(policy)),
        env=mounts.build_variables(policy),
        ruleset_descriptor=build_abstract_socket_ruleset(),
        has_private_loopback=not policy.shares_network,
    )


def build_abstract_socket_ruleset() -> int:
    """Return a ruleset descriptor that denies only the host's abstract sockets, or -1 before ABI_SCOPES."""
    if get_abi_version() < ABI_SCOPES:
        return -1
    return _create_ruleset(scopes=_SCOPE_ABSTRACT_SOCKETS)


def _build_supervised_confinement(policy: Policy) -> Confinement:
    """Return the confinement that combines Landlock with the seccomp supervisor."""
    abi_version = get_abi_version()
    restricts_unix_sockets = abi_version >= ABI_UNIX_SOCKETS
    rules = policy.build_rules()
    granted_socket = next((path for path in rules if rules[path] and path.is_socket()), None)
    if granted_socket and policy.shares_network and not restricts_unix_sockets:
        raise HaltError(
            f"with sandbox.network = true, granting {granted_socket} exposes every Unix socket on this kernel. "
            "Remove that setting and list hosts in sandbox.hosts, allow user namespaces, or use Linux 7.1 or later"
        )
    supervisor_filter = seccomp.build_supervisor_filter(
        shares_network=policy.shares_network,
        restricts_unix_sockets=restricts_unix_sockets,
        restricts_signals=abi_version >= ABI_SCOPES,
    )
    return Confinement(
        supervisor_prefix=launcher_commands.build_supervisor_command(
            supervisor_filter, rules, is_connect_restricted=restricts_unix_sockets
        ),
        ruleset_descriptor=_build_ruleset(policy, abi_version),
        seccomp_filter=seccomp.build_command_filter(
            shares_network=policy.shares_network,
            restricts_unix_sockets=restricts_unix_sockets,
            restricts_truncation=abi_version >= ABI_TRUNCATE,
        ),
        has_private_loopback=not policy.shares_network,
        has_emulated_loopback=not policy.shares_network,
    )


def _build_ruleset(policy: Policy, abi_version: int) -> int:
    """Return the descriptor of a ruleset that enforces `policy` with the features of `abi_version`."""
    handled_rights = _BASE_RIGHTS
    if abi_version >= ABI_TRUNCATE:
        handled_rights |= _TRUNCATE
    if abi_version >= ABI_UNIX_SOCKETS:
        handled_rights |= _RESOLVE_UNIX
    network_rights = 0
    if abi_version >= ABI_TCP and not policy.shares_network:
        # No rule allows a port, so only the seccomp supervisor can bind or connect a TCP socket.
        network_rights = _BIND_TCP | _CONNECT_TCP
    scopes = (_SCOPE_ABSTRACT_SOCKETS | _SCOPE_SIGNALS) if abi_version >= ABI_SCOPES else 0
    ruleset_descriptor = _create_ruleset(file_rights=handled_rights, network_rights=network_rights, scopes=scopes)
    for path, rights in _build_path_rights(policy).items():
        _add_path_rule(ruleset_descriptor, path, rights & handled_rights)
    return ruleset_descriptor


def _build_path_rights(policy: Policy) -> dict[Path, int]:
    """Return the Landlock rights by path for `policy`, and for the system paths that every command requires."""
    rules = policy.build_rules()
    hidden_paths = [path for path, access in rules.items() if access == Access.NONE]
    path_rights: dict[Path, int] = {}
    for path, access in rules.items():
        if access != Access.NONE:
            rights = _WRITE_RIGHTS if access == Access.WRITE else _READ_RIGHTS
            path_rights |= dict.fromkeys(_split_grant(path, hidden_paths), rights)
    path_rights |= dict.fromkeys(map(Path, _DEVICE_PATHS), _WRITE_RIGHTS)
    path_rights.setdefault(Path("/etc"), _READ_DIR)  # For root, /etc has hidden files, so its grant is split.
    for installed_copy in policy.installed_copies:  # Python lists site-packages and the standard library.
        for directory in installed_copy.resolve().parents:
            if directory.name.startswith("python3"):
                path_rights.setdefault(directory, _READ_DIR)
                break
    path_rights[Path("/dev/shm")] = _WRITE_RIGHTS & ~_READ_DIR  # POSIX semaphores are files in it.
    path_rights[Path("/proc")] = _READ_FILE | _READ_DIR
    return path_rights


def _split_grant(path: Path, hidden_paths: list[Path]) -> Iterator[Path]:
    """Yield the largest subtrees of `path` that contain none of `hidden_paths`. Landlock has no deny rules."""
    path_prefix = os.path.join(path, "")
    contained_paths = [hidden_path for hidden_path in hidden_paths if f"{hidden_path}/".startswith(path_prefix)]
    if not contained_paths:
        yield path
    elif path not in contained_paths:
        with suppress(PermissionError):
            for entry in os.scandir(path):
                if not entry.is_symlink():
                    yield from _split_grant(Path(entry.path), contained_paths)


def _create_ruleset(*, file_rights: int = 0, network_rights: int = 0, scopes: int = 0) -> int:
    """Return the descriptor of a ruleset that denies these rights except where a rule allows them."""
    attributes = struct.pack("=QQQ", file_rights, network_rights, scopes)
    return _check_result(_make_syscall(_SYS_CREATE_RULESET, attributes, len(attributes), 0))


def _add_path_rule(ruleset_descriptor: int, path: Path, rights: int) -> None:
    """Allow `rights` under `path`. A missing or inaccessible path is skipped."""
    with suppress(FileNotFoundError, PermissionError):
        path_descriptor = os.open(path, os.O_PATH | os.O_CLOEXEC)
        try:
            rule = struct.pack("=Qi", rights if path.is_dir() else rights & _FILE_RIGHTS, path_descriptor)
            _check_result(_make_syscall(_SYS_ADD_RULE, ruleset_descriptor, _RULE_PATH_BENEATH, rule, 0))
        finally:
            os.close(path_descriptor)


def _make_syscall(*arguments: int | bytes | None) -> int:
    c_arguments = [ctypes.c_long(value) if isinstance(value, int) else value for value in arguments]
    return int(_libc.syscall(*c_arguments))


def _check_result(result: int) -> int:
    """Return a system call's `result`, or raise OSError if it is negative."""
    if result < 0:
        raise OSError(ctypes.get_errno(), f"Landlock system call failed: {os.strerror(ctypes.get_errno())}")
    return result
