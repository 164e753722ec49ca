"""Confines the system calls that take a process id to the sandbox's own processes."""

import errno
import os
from contextlib import suppress

from .kernel import create_error
from .notification import Notification

SIGNAL_CALLS = ("kill", "tkill", "tgkill", "rt_sigqueueinfo", "rt_tgsigqueueinfo", "pidfd_open")
PROCESS_CALLS = (*SIGNAL_CALLS, "prlimit64", "fcntl")
_TRAVERSAL_ATTEMPTS = 8


def check_target(root_pid: int, call: Notification) -> None:
    """Continue the call if every process that it addresses descends from `root_pid`."""
    # The id is in a register, so it cannot change after the check.
    target = call.get_int(2 if call.name == "fcntl" else 0)
    pids = _list_group(-target) if target < 0 else [target]
    permitted_flags = []
    for pid in pids:
        with suppress(ProcessLookupError):
            permitted_flags.append(pid == 0 or _is_descendant(pid, root_pid))  # 0 is the caller's own group.
    if not permitted_flags:
        raise create_error(errno.ESRCH)
    if not all(permitted_flags):
        raise create_error(errno.EPERM)
    call.continue_call()


def _list_group(group_id: int) -> list[int]:
    """Return the pids in the process group `group_id`."""
    members = []
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with suppress(ProcessLookupError):
            if os.getpgid(pid) == group_id:
                members.append(pid)
    return members


def _is_descendant(pid: int, ancestor_pid: int) -> bool:
    """Return whether `pid` is `ancestor_pid` or descends from it. Raise ProcessLookupError if `pid` has exited."""
    # An ancestor that exits during a traversal leaves its children a new parent, so the traversal is repeated.
    for _ in range(_TRAVERSAL_ATTEMPTS):
        current_pid = _get_parent(pid)
        with suppress(ProcessLookupError):
            while current_pid not in (0, ancestor_pid):
                current_pid = _get_parent(current_pid)
            return current_pid == ancestor_pid
    return False


def _get_parent(pid: int) -> int:
    """Return the parent pid of `pid`. Raise ProcessLookupError if `pid` has exited."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            return int(file.read().rpartition(b")")[2].split()[1])
    except FileNotFoundError:
        raise create_error(errno.ESRCH) from None
