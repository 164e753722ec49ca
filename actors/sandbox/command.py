"""The state of one sandboxed command: its process and output while it runs, and its result afterwards."""

import os
import socket
from contextlib import suppress
from dataclasses import dataclass
from typing import IO

import anyio
from anyio.abc import ByteReceiveStream, ByteSendStream

from shipfold.actors.sandbox.terminal_escapes import strip_escape_sequences
from shipfold.events.limits import MAX_OUTPUT_BYTES, MAX_TOOL_OUTPUT_CHARACTERS, MIB

MAX_EXIT_REPORT_BYTES = 64
_SIGKILL_EXIT_STATUS = 137


@dataclass(frozen=True)
class CommandResult:
    """The outcome of a command that has exited or been stopped."""

    exit_status: int | None  # None if the command was stopped at a limit.
    output: str
    duration_seconds: float
    exit_description: str  # For display, such as "exit status 1".


class CommandProcess:
    """A command's process tree, controlled through its command runner's socket (see process_supervisor.py)."""

    def __init__(self, command_socket: socket.socket) -> None:
        self.stdin: ByteSendStream | None = None
        self.stdout: ByteReceiveStream | None = None
        self.quota_error = ""  # Set when the sandbox exceeds its memory or disk limit.
        self._command_socket = command_socket
        self._wait_lock = anyio.Lock(fast_acquire=True)
        self._exit_report: str | None = None

    def request_kill(self) -> None:
        """Ask the command runner to kill the process tree. This may be called from any thread."""
        with suppress(OSError):
            self._command_socket.shutdown(socket.SHUT_WR)

    def stop_for_quota(self, error_message: str) -> None:
        """Kill the process tree and record the first `error_message`. This may be called from any thread."""
        self.quota_error = self.quota_error or error_message
        self.request_kill()

    @property
    def exit_report(self) -> str | None:
        """The exit status in decimal, or the reason why the command was stopped.

        It is None while the command runs, and empty if the command runner was killed.
        """
        if self._exit_report is None:
            try:
                message = self._command_socket.recv(MAX_EXIT_REPORT_BYTES, socket.MSG_PEEK | socket.MSG_DONTWAIT)
            except BlockingIOError:
                return None
            except OSError:
                message = b""
            self._exit_report = message.decode()
        return self._exit_report

    @property
    def returncode(self) -> int | None:
        """The exit status, or None while the command runs. A stopped command has the status of SIGKILL."""
        exit_report = self.exit_report
        if exit_report is None:
            return None
        return int(exit_report) if exit_report.isdigit() else _SIGKILL_EXIT_STATUS

    async def wait(self) -> int:
        """Wait until the command exits and return `returncode`, as the method of `anyio.abc.Process` does."""
        async with self._wait_lock:
            while (exit_status := self.returncode) is None:
                await anyio.wait_readable(self._command_socket)
        return exit_status


@dataclass(frozen=True)
class RunningCommand:
    """A started command and the file that captures its output."""

    process: CommandProcess
    log_file: IO[bytes]  # Unlinked, so that no command can replace it with a symlink.

    def get_output_size(self) -> int:
        """Return the number of bytes that the command has printed so far."""
        return os.fstat(self.log_file.fileno()).st_size

    def read_output(self, offset: int = 0) -> str:
        """Return at most MAX_OUTPUT_BYTES of the output from the byte `offset`, without escape sequences."""
        byte_count = min(self.get_output_size(), MAX_OUTPUT_BYTES)
        return strip_escape_sequences(
            os.pread(self.log_file.fileno(), byte_count, offset).decode(errors="replace")
        )

    def describe_exit(self) -> str:
        """Return the exit status or the exceeded limit as text, or "still running"."""
        match self.process.exit_report:
            case None:
                return "still running"
            case "cancelled":
                return self.process.quota_error or "stopped"
            case "output_limit":
                return f"stopped at the output limit of {MAX_OUTPUT_BYTES // MIB} MiB"
            case "process_limit":
                return "stopped for starting more processes than the setting sandbox.processes allows"
            case _:
                return f"exit status {self.process.returncode}"


def truncate_middle(text: str, limit: int = MAX_TOOL_OUTPUT_CHARACTERS) -> str:
    """Return `text` reduced to `limit` characters, with a marker that counts the omitted ones.

    The start and the end are retained, because a command prints its operation first and its result last.
    """
    if len(text) <= limit:
        return text
    head_length = limit // 3
    head = text[:head_length]
    tail = text[head_length - limit :]
    return f"{head}\n[... {len(text) - limit:,} characters omitted ...]\n{tail}"
