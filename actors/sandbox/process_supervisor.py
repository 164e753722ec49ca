"""Starts a sandbox's commands, and ensures that none outlives the client that requested it.

This script imports only the standard library. It runs inside the sandbox, so a command costs one `exec` and not a
new sandbox. Its stdin is the control socket, over which the client (supervisor_client.py) sends command sockets.
For each of those it forks a command runner, which runs one command at a time and adopts its orphaned processes.

The kernel closes the client's sockets however the client dies, so end of file is the signal to kill everything.
"""

import ctypes
import marshal
import os
import resource
import select
import signal
import socket
import struct
import subprocess
import sys
import time
from contextlib import suppress
from functools import partial

IS_LINUX = sys.platform == "linux"
POLL_INTERVAL_SECONDS = 0.1
RECEIPT_TIMEOUT_SECONDS = 5
SOCKET_REQUEST = b"s"
MAX_PIPE_CAPACITY_BYTES = 1 << 20

_PR_SET_DUMPABLE = 4
_PR_SET_NAME = 15
_PR_SET_SECCOMP = 22
_PR_SET_CHILD_SUBREAPER = 36
_PR_SET_NO_NEW_PRIVS = 38
_SECCOMP_MODE_FILTER = 2
_CAPABILITY_VERSION_3 = 0x20080522
_SYS_LANDLOCK_RESTRICT_SELF = 446

_libc = ctypes.CDLL(None, use_errno=True)


def main(ruleset_descriptor: int, seccomp_filter: bytes) -> None:
    """Serve the control socket until it closes or a command runner dies, then kill all descendants.

    `ruleset_descriptor` is a Landlock ruleset, or -1. With a `seccomp_filter`, both restrict each command.
    Without one, the ruleset restricts this process, and commands inherit it.
    """
    _configure_process()
    if ruleset_descriptor >= 0 and not seccomp_filter:
        _restrict_process(ruleset_descriptor, b"")
    control_socket = socket.socket(fileno=0)
    wakeup_pipe = _become_subreaper()
    try:
        # A command runner exits with status 0, and only after its command. Any other status leaves orphans.
        while not any(_reap_children().values()):
            if control_socket.fileno() not in _wait_readable(wakeup_pipe, None, control_socket.fileno()):
                continue
            try:
                request, descriptors, _, _ = socket.recv_fds(control_socket, 1, 1)
            except ConnectionResetError:  # The client closed the socket with an acknowledgement unread.
                return
            if not descriptors:
                return
            _acknowledge_receipt(control_socket.fileno())
            if request == SOCKET_REQUEST:
                _send_socket(descriptors[0])
            elif os.fork() == 0:
                control_socket.close()
                _serve_commands(socket.socket(fileno=descriptors[0]), ruleset_descriptor, seccomp_filter)
                return
            os.close(descriptors[0])
    finally:
        _kill_descendants()


def _configure_process() -> None:
    """Protect this process from its commands, and set the resource limits that they inherit."""
    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # Sent by an agent's `pkill -f python`.
        signal.signal(signal_number, lambda *_: None)
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NPROC)
    if soft_limit != resource.RLIM_INFINITY:
        # A fork bomb between two polls must not exhaust the user's process limit.
        resource.setrlimit(resource.RLIMIT_NPROC, (soft_limit // 2, hard_limit))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if IS_LINUX:
        with suppress(OSError), open("/proc/self/oom_score_adj", "w") as score_file:
            score_file.write("500")  # The OOM killer then selects commands before the user's programs.
        _call_libc("prctl", _PR_SET_NAME, b"shipfold-reaper", 0, 0, 0)
        _call_libc("prctl", _PR_SET_DUMPABLE, 0, 0, 0, 0)  # No command can trace it or duplicate its sockets.


def _acknowledge_receipt(descriptor: int) -> None:
    """Tell the client, through `descriptor`, that it may close the sockets it sent. See control_channel.py."""
    with suppress(ConnectionError):
        os.write(descriptor, b".")


def _send_socket(reply_descriptor: int) -> None:
    """Create a socket in the sandbox's network namespace and pass it to the client. See loopback.py."""
    with suppress(OSError), socket.socket(fileno=os.dup(reply_descriptor)) as reply_socket:
        family, socket_type, operation, address = marshal.loads(reply_socket.recv(1024))
        with socket.socket(family, socket_type) as new_socket:
            if operation == "listen":
                new_socket.bind(address)
                new_socket.listen(socket.SOMAXCONN)
            elif operation == "connect":
                new_socket.setblocking(False)
                with suppress(BlockingIOError):
                    new_socket.connect(address)
            socket.send_fds(reply_socket, [b"."], [new_socket.fileno()])
            select.select([reply_socket], [], [], RECEIPT_TIMEOUT_SECONDS)  # The client closes it on receipt.


def _serve_commands(command_socket: socket.socket, ruleset_descriptor: int, seccomp_filter: bytes) -> None:
    """Act as a command runner: run each command from `command_socket`, and reply with its exit report.

    A request is a 4-byte length that carries the descriptors of the log, stdin and optionally stdout, followed by
    the marshalled parameters.
    """
    wakeup_pipe = _become_subreaper()
    restrict_command = partial(_restrict_process, ruleset_descriptor, seccomp_filter) if seccomp_filter else None
    # Commands write to a pipe, because `echo > /dev/stderr` would truncate the log file itself.
    output_reader, output_writer = os.pipe()
    os.set_blocking(output_reader, False)
    with suppress(ConnectionError):
        while True:
            length_prefix, descriptors, _, _ = socket.recv_fds(command_socket, 4, 3)
            if not descriptors:
                return
            request = command_socket.recv(int.from_bytes(length_prefix), socket.MSG_WAITALL)
            argv, cwd, env, max_processes, max_output_bytes = marshal.loads(request)
            log_descriptor = descriptors[0]
            if len(descriptors) > 2:  # stdin and stdout are sockets.
                _acknowledge_receipt(descriptors[1])
            os.set_blocking(output_writer, True)  # The previous command may have set O_NONBLOCK.
            try:
                process = subprocess.Popen(
                    argv,
                    bufsize=0,
                    stdin=descriptors[1],
                    stdout=descriptors[2] if len(descriptors) > 2 else output_writer,
                    stderr=output_writer,
                    preexec_fn=restrict_command,
                    cwd=cwd,
                    env=env,
                    start_new_session=True,
                )
            except (OSError, ValueError) as error:
                os.write(log_descriptor, f"the command could not be started: {error}\n".encode(errors="replace"))
                exit_report = "126"
            else:
                exit_report = _monitor_command(
                    process.pid,
                    command_socket,
                    wakeup_pipe=wakeup_pipe,
                    output_reader=output_reader,
                    log_descriptor=log_descriptor,
                    max_processes=max_processes,
                    max_output_bytes=max_output_bytes,
                )
                process.returncode = 0  # This module reaps the process, so Popen must not.
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
                _kill_descendants()
                _drain_pipe(output_reader, log_descriptor)
            for descriptor in descriptors:
                os.close(descriptor)
            command_socket.sendall(exit_report.encode())


def _monitor_command(
    pid: int,
    command_socket: socket.socket,
    *,
    wakeup_pipe: int,
    output_reader: int,
    log_descriptor: int,
    max_processes: int,
    max_output_bytes: int,
) -> str:
    """Copy the output of the command `pid` to the log until it exits or must be stopped.

    Return the exit report: the exit status in decimal, "output_limit", "process_limit" or "cancelled".
    """
    output_bytes = 0
    last_poll_time = time.monotonic()
    while True:
        readable = _wait_readable(wakeup_pipe, POLL_INTERVAL_SECONDS, command_socket.fileno(), output_reader)
        if command_socket.fileno() in readable:
            return "cancelled"
        output_bytes += _drain_pipe(output_reader, log_descriptor)
        if output_bytes > max_output_bytes:
            return "output_limit"
        exit_code = _reap_children().get(pid)
        if exit_code is not None:
            return str(exit_code if exit_code >= 0 else 128 - exit_code)
        if time.monotonic() - last_poll_time >= POLL_INTERVAL_SECONDS:
            if len(_list_descendants()) > max_processes:
                return "process_limit"
            last_poll_time = time.monotonic()


def _drain_pipe(pipe_reader: int, log_descriptor: int) -> int:
    """Copy everything that is buffered in `pipe_reader` to the log, and return the byte count."""
    try:
        return os.write(log_descriptor, os.read(pipe_reader, MAX_PIPE_CAPACITY_BYTES))
    except BlockingIOError:
        return 0


def _become_subreaper() -> int:
    """Make this process the parent of its orphaned descendants. Return a pipe that SIGCHLD makes readable."""
    if IS_LINUX:
        _call_libc("prctl", _PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    wakeup_reader, wakeup_writer = os.pipe()
    os.set_blocking(wakeup_writer, False)
    signal.set_wakeup_fd(wakeup_writer, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.siginterrupt(signal.SIGCHLD, False)  # A call that waits for the seccomp supervisor is restarted.
    return wakeup_reader


def _wait_readable(wakeup_pipe: int, timeout_seconds: float | None, *descriptors: int) -> list[int]:
    """Wait for a signal, one of `descriptors` or the timeout, and return the readable descriptors."""
    readable = select.select([wakeup_pipe, *descriptors], [], [], timeout_seconds)[0]
    if wakeup_pipe in readable:
        os.read(wakeup_pipe, 4096)
    return readable


def _reap_children() -> dict[int, int]:
    """Reap the children that have exited, and return their exit codes by pid."""
    exit_codes = {}
    with suppress(ChildProcessError):
        while True:
            pid, wait_status = os.waitpid(-1, os.WNOHANG)
            if not pid:
                break
            exit_codes[pid] = os.waitstatus_to_exitcode(wait_status)
    return exit_codes


def _list_descendants() -> list[int]:
    """Return the pids of this process's descendants. Without /proc, the list is empty."""
    if not IS_LINUX:
        return []
    children_by_parent: dict[int, list[int]] = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb", buffering=0) as stat_file:
            parent_pid = int(stat_file.read().rpartition(b")")[2].split()[1])
            children_by_parent.setdefault(parent_pid, []).append(int(name))
    descendants = children_by_parent.pop(os.getpid(), [])
    for pid in descendants:
        descendants += children_by_parent.pop(pid, [])
    return descendants


def _kill_descendants() -> None:
    """Kill and reap descendants until this process has no child."""
    with suppress(ChildProcessError):
        while True:
            reaped_pid, _ = os.waitpid(-1, os.WNOHANG)
            if reaped_pid:
                continue
            for pid in _list_descendants():
                with suppress(ProcessLookupError, PermissionError):
                    os.kill(pid, signal.SIGKILL)
            os.wait()


def _restrict_process(ruleset_descriptor: int, seccomp_filter: bytes) -> None:
    """Drop all capabilities, even root's, and apply the Landlock ruleset and any `seccomp_filter`."""
    _call_libc("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    _call_libc("capset", struct.pack("Ii", _CAPABILITY_VERSION_3, 0), bytes(24))
    _call_libc("syscall", _SYS_LANDLOCK_RESTRICT_SELF, ruleset_descriptor, 0)
    if seccomp_filter:
        instructions = ctypes.create_string_buffer(seccomp_filter)
        program = struct.pack("HP", len(seccomp_filter) // 8, ctypes.addressof(instructions))
        _call_libc("prctl", _PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, program, 0, 0)


def _call_libc(function_name: str, *arguments: int | bytes) -> None:
    """Call the C library's `function_name`. Raise OSError if it returns a negative value."""
    c_arguments = [ctypes.c_long(value) if isinstance(value, int) else value for value in arguments]
    if getattr(_libc, function_name)(*c_arguments) < 0:
        raise OSError(ctypes.get_errno(), f"{function_name}: {os.strerror(ctypes.get_errno())}")


if __name__ == "__main__":
    main(int(sys.argv[1]), bytes.fromhex(sys.argv[2]))
    os._exit(0)
