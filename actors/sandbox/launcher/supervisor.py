"""Executes a program under a seccomp filter, and handles the system calls that the filter suspends.

The supervisor is the program's parent, because Yama lets a process access only its descendants' memory. If it
dies, those calls fail with ENOSYS.
"""

import errno
import fcntl
import os
import select
import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from . import files, kernel, processes
from .ipc import IPC_CALLS, IpcBroker
from .kernel import call_kernel
from .notification import Notification
from .sockets import SOCKET_CALLS, SocketBroker

# Once a call is being handled only SIGKILL interrupts it, so no operation is performed twice.
_FLAG_WAIT_KILLABLE_RECV = 32
_SET_FLAGS = 0x40082104
_FLAG_SYNC_WAKE_UP = 1


def main(arguments: list[str]) -> None:
    """Run a program under a seccomp filter, and exit with its status.

    `arguments` are a hexadecimal filter, `is_connect_restricted`, `ACCESS:PATH` rules, `--` and its argv.
    """
    separator_index = arguments.index("--")
    program, is_connect_restricted, *rule_arguments = arguments[:separator_index]
    rules = {path: int(access) for access, path in (rule.split(":", 1) for rule in rule_arguments)}
    kernel.drop_capabilities()  # An operation on a command's behalf has no more privilege than the command.
    child_pid, listener = _start_child(bytes.fromhex(program), arguments[separator_index + 1 :])
    os.close(0)
    call_kernel("prctl", kernel.PR_SET_NAME, "shipfold-broker")
    call_kernel("prctl", kernel.PR_SET_DUMPABLE, 0)
    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # It exits when the child does.
        signal.signal(signal_number, signal.SIG_IGN)
    if listener is not None:
        socket_broker = SocketBroker(rules, is_connect_restricted=is_connect_restricted == "True")
        ipc_broker = IpcBroker()
        handlers: dict[str, Callable[[Notification], None]] = {
            **dict.fromkeys(files.METADATA_CALLS, partial(files.change_metadata, rules)),
            **dict.fromkeys(("socket", *SOCKET_CALLS), socket_broker.handle_call),
            **dict.fromkeys(IPC_CALLS, ipc_broker.handle_call),
            **dict.fromkeys(processes.PROCESS_CALLS, partial(processes.check_target, child_pid)),
        }
        _serve_calls(listener, child_pid, handlers)
        ipc_broker.remove_objects()
    kernel.exit_with_child(child_pid)


def _start_child(program: bytes, command: list[str]) -> tuple[int, int | None]:
    """Return the child's pid, and its notification descriptor unless it failed to install the filter."""
    parent_socket, child_socket = socket.socketpair()
    if not (child_pid := os.fork()):
        flags = kernel.SECCOMP_FILTER_FLAG_NEW_LISTENER | _FLAG_WAIT_KILLABLE_RECV
        socket.send_fds(child_socket, [b"."], [kernel.install_filter(program, flags)])
        os.execv(command[0], command)
    child_socket.close()
    with parent_socket:
        descriptors = socket.recv_fds(parent_socket, 1, 1)[1]
    return child_pid, descriptors[0] if descriptors else None


def _serve_calls(listener: int, child_pid: int, handlers: dict[str, Callable[[Notification], None]]) -> None:
    """Dispatch each notification from `listener` to `handlers` by call name until `child_pid` exits."""
    with suppress(OSError):  # Linux 6.6 and later can switch directly between the caller and this process.
        fcntl.ioctl(listener, _SET_FLAGS, _FLAG_SYNC_WAKE_UP)
    child_descriptor = call_kernel("pidfd_open", child_pid)
    poller = select.poll()
    poller.register(listener, select.POLLIN)
    poller.register(child_descriptor, select.POLLIN)
    while poller.poll() == [(listener, select.POLLIN)]:
        with suppress(FileNotFoundError, InterruptedError):
            call = Notification(listener)
            try:
                handlers[call.name](call)
            except OSError as error:
                call.send_result(error.errno or errno.EIO)
