"""Executes a program in new user, mount, network, IPC and PID namespaces, without bubblewrap.

It takes the bubblewrap options that `mounts.build_options` emits, so that both build the same file system.
"""

import fcntl
import os
import signal
import socket
import struct
from collections.abc import Iterator

from . import kernel
from .kernel import AT_EMPTY_PATH, AT_FDCWD, AT_RECURSIVE, call_kernel

_OPERAND_COUNTS = {
    **dict.fromkeys(("--unshare-all", "--share-net", "--die-with-parent", "--new-session", "--as-pid-1"), 0),
    **dict.fromkeys(("--cap-drop", "--proc", "--dev", "--tmpfs", "--dir", "--remount-ro", "--chdir"), 1),
    **dict.fromkeys(("--bind", "--ro-bind", "--symlink"), 2),
}
_DEVICE_NAMES = ("null", "zero", "full", "random", "urandom", "tty")
_DEVICE_LINKS = {
    "fd": "/proc/self/fd",
    "stdin": "/proc/self/fd/0",
    "stdout": "/proc/self/fd/1",
    "stderr": "/proc/self/fd/2",
    "ptmx": "pts/ptmx",
}
# uid 0 can write these without any capability.
_READ_ONLY_PROC_ENTRIES = ("sys", "sysrq-trigger", "irq", "bus")

# These have the same values as flags of mount and as attributes of mount_setattr.
_READ_ONLY = 1
_NO_SETUID = 2
_NO_DEVICES = 4
_NO_EXECUTE = 8

_MS_REC = 1 << 14
_MS_PRIVATE = 1 << 18
_MNT_DETACH = 2
_OPEN_TREE_CLONE = 1
_MOVE_MOUNT_F_EMPTY_PATH = 4
_SIOCSIFFLAGS = 0x8914
_IFF_UP = 1

_CLONE_NEWNS = 0x20000
_CLONE_NEWIPC = 0x8000000
_CLONE_NEWUSER = 0x10000000
_CLONE_NEWPID = 0x20000000
_CLONE_NEWNET = 0x40000000


def main(arguments: list[str]) -> None:
    """Execute a program in new namespaces. `arguments` are a hexadecimal seccomp filter, options and its argv."""
    program, *command = arguments
    options = list(_pop_options(command))
    _enter_namespaces(shares_network=["--share-net"] in options)
    if child_pid := os.fork():  # Only a child enters the PID namespace.
        os.close(0)
        kernel.exit_with_child(child_pid)
    call_kernel("prctl", kernel.PR_SET_PDEATHSIG, signal.SIGKILL)
    os.setsid()
    _build_root(options)
    kernel.drop_capabilities()
    kernel.install_filter(bytes.fromhex(program))
    os.execv(command[0], command)


def _pop_options(arguments: list[str]) -> Iterator[list[str]]:
    """Remove the leading options from `arguments`, and yield each with its operands."""
    while arguments[0].startswith("--"):
        length = 1 + _OPERAND_COUNTS[arguments[0]]
        yield arguments[:length]
        del arguments[:length]


def _enter_namespaces(*, shares_network: bool) -> None:
    """Unshare the namespaces, map this user and group to themselves, and bring up a private loopback."""
    user_id = os.geteuid()
    group_id = os.getegid()
    clone_flags = _CLONE_NEWUSER | _CLONE_NEWNS | _CLONE_NEWIPC | _CLONE_NEWPID
    if not shares_network:
        clone_flags |= _CLONE_NEWNET
    call_kernel("unshare", clone_flags)
    mappings = {"setgroups": "deny", "uid_map": f"{user_id} {user_id} 1", "gid_map": f"{group_id} {group_id} 1"}
    for name, content in mappings.items():
        with open(f"/proc/self/{name}", "w") as file:
            file.write(content)
    if not shares_network:
        with socket.socket() as control_socket:
            fcntl.ioctl(control_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))


def _build_root(options: list[list[str]]) -> None:
    """Replace the root directory with a tmpfs that holds only the mounts and symlinks in `options`."""
    call_kernel("mount", None, "/", None, _MS_REC | _MS_PRIVATE)
    # Sources are cloned while the old root is still reachable by path.
    trees = {
        index: _clone_tree(option[1], _NO_DEVICES | (_READ_ONLY if option[0] == "--ro-bind" else 0))
        for index, option in enumerate(options)
        if option[0] in ("--bind", "--ro-bind")
    }
    devices = {name: _clone_tree(f"/dev/{name}", _READ_ONLY) for name in _DEVICE_NAMES}
    # Any existing directory can hold the new root until it is pivoted.
    if root_indexes := [index for index in trees if options[index][2] == "/"]:
        _attach_tree(trees[root_indexes[0]], "/dev")
    else:
        _mount_tmpfs("/dev")
    os.chdir("/dev")
    call_kernel("pivot_root", ".", ".")
    for index, option in enumerate(options):
        match option:
            case ["--bind" | "--ro-bind", _, target] if target != "/":
                _attach_tree(trees[index], target)
            case ["--symlink", destination, target]:
                os.makedirs(os.path.dirname(target), exist_ok=True)
                os.symlink(destination, target)
            case ["--dir", target]:
                os.makedirs(target, exist_ok=True)
            case ["--tmpfs", target]:
                _mount_tmpfs(target)
            case ["--proc", target]:
                _mount_proc(target)
            case ["--dev", target]:
                _mount_devices(target, devices)
            case ["--remount-ro", target]:
                _set_attributes(AT_FDCWD, target, 0, _READ_ONLY)
    # The old root is stacked on the new one. It stays until now because mounting /proc requires an existing one.
    call_kernel("umount2", ".", _MNT_DETACH)
    os.chdir("/")


def _mount_tmpfs(target: str) -> None:
    os.makedirs(target, exist_ok=True)
    call_kernel("mount", "tmpfs", target, "tmpfs", _NO_SETUID | _NO_DEVICES, "mode=0755")


def _mount_proc(target: str) -> None:
    """Mount procfs at `target`, with _READ_ONLY_PROC_ENTRIES read-only."""
    os.makedirs(target, exist_ok=True)
    call_kernel("mount", "proc", target, "proc", _NO_SETUID | _NO_DEVICES | _NO_EXECUTE)
    for name in _READ_ONLY_PROC_ENTRIES:
        if os.path.exists(path := f"{target}/{name}"):
            _attach_tree(_clone_tree(path, _READ_ONLY), path)


def _mount_devices(target: str, devices: dict[str, int]) -> None:
    """Create a minimal /dev at `target`. `devices` holds a detached mount for each device name."""
    _mount_tmpfs(target)
    for name, tree in devices.items():
        _attach_tree(tree, f"{target}/{name}")
    for name, destination in _DEVICE_LINKS.items():
        os.symlink(destination, f"{target}/{name}")
    os.mkdir(f"{target}/shm")
    os.mkdir(f"{target}/pts")
    call_kernel("mount", "devpts", f"{target}/pts", "devpts", _NO_SETUID | _NO_EXECUTE, "ptmxmode=0666,mode=620")


def _clone_tree(source: str, attributes: int) -> int:
    """Return a descriptor of a detached copy of the mounts at `source`."""
    tree = call_kernel("open_tree", AT_FDCWD, source, _OPEN_TREE_CLONE | AT_RECURSIVE | os.O_CLOEXEC)
    _set_attributes(tree, "", AT_EMPTY_PATH | AT_RECURSIVE, attributes | _NO_SETUID)
    return tree


def _set_attributes(directory: int, path: str, flags: int, attributes: int) -> None:
    request = struct.pack("=4Q", attributes, 0, 0, 0)
    call_kernel("mount_setattr", directory, path, flags, request, len(request))


def _attach_tree(tree: int, target: str) -> None:
    """Mount the detached `tree` at `target`, creating the mount point if necessary, and close `tree`."""
    if os.path.isdir(tree):
        os.makedirs(target, exist_ok=True)
    elif not os.path.exists(target):
        os.makedirs(os.path.dirname(target), exist_ok=True)
        os.mknod(target)
    call_kernel("move_mount", tree, "", AT_FDCWD, target, _MOVE_MOUNT_F_EMPTY_PATH)
    os.close(tree)
