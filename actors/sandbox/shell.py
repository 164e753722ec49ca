"""Runs commands in a sandbox. Every command of an agent or a gate goes through `Shell`."""

import socket
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from functools import partial
from pathlib import Path
from typing import IO

import anyio
from anyio.abc import UNIXSocketStream
from anyio.to_thread import run_sync

from shipfold.actors.host_config import SandboxSettings
from shipfold.actors.sandbox.command import CommandProcess, CommandResult, RunningCommand, truncate_middle
from shipfold.actors.sandbox.control_channel import RECEIPT_TIMEOUT_SECONDS
from shipfold.actors.sandbox.loopback import LoopbackInterface
from shipfold.actors.sandbox.policy import Policy
from shipfold.actors.sandbox.quotas import DiskQuota
from shipfold.actors.sandbox.supervisor_client import SHUTDOWN_TIMEOUT_SECONDS, SupervisorClient, start_supervisor
from shipfold.events.errors import TransientError
from shipfold.events.limits import KIB, MAX_COMMAND_BYTES

_DENIAL_SEARCH_CHARACTERS = 100_000


class Shell:
    """One sandbox, which starts with its first command. Its commands share /tmp and a loopback interface.

    The sandbox inherits `lock_descriptor`, and holds it open for as long as any command may be alive.
    """

    def __init__(self, settings: SandboxSettings, policy: Policy, cwd: Path, lock_descriptor: int) -> None:
        self._settings = settings
        self._policy = policy
        self._cwd = cwd
        self._lock_descriptor = lock_descriptor
        self._supervisor: SupervisorClient | None = None
        self._start_lock = anyio.Lock(fast_acquire=True)
        self._disk_quota = DiskQuota(settings.disk_mb, policy.write_paths)

    async def aclose(self) -> None:
        """Stop the sandbox. A later command starts a new one."""
        supervisor = self._supervisor
        self._supervisor = None
        if supervisor:
            await supervisor.aclose()

    async def get_loopback(self) -> LoopbackInterface:
        """Return the sandbox's loopback interface, starting the sandbox if necessary."""
        return (await self._ensure_supervisor()).loopback

    async def run_command(self, command: str, env: dict[str, str], timeout_seconds: float) -> CommandResult:
        """Run `command` in bash until it exits, exceeds a limit or has run for `timeout_seconds`.

        The result's output includes a message for each denied network address. Raise TransientError if the
        sandbox itself fails.
        """
        start_time = time.monotonic()
        if len(command.encode(errors="replace")) > MAX_COMMAND_BYTES:
            return CommandResult(None, "", 0, f"not run: the command exceeds {MAX_COMMAND_BYTES // KIB} KiB")
        denials: list[str] = []
        async with self.start_command(command, env, denials=denials) as running_command:
            process = running_command.process
            with anyio.move_on_after(timeout_seconds):
                await process.wait()
            exit_report = process.exit_report
            output = running_command.read_output()
            if exit_report is None:
                exit_description = f"stopped at its time limit of {timeout_seconds:g} s"
            else:
                exit_description = running_command.describe_exit()
            if self._supervisor:
                await run_sync(self._supervisor.monitor.check_files, abandon_on_cancel=True)
            if process.quota_error:
                exit_report = None
                exit_description = process.quota_error
        if self._supervisor and self._supervisor.gateway:
            denials += self._supervisor.gateway.infer_denials(truncate_middle(output, _DENIAL_SEARCH_CHARACTERS))
        exit_status = int(exit_report) if exit_report and exit_report.isdigit() else None
        messages = [f"[{denial}]" for denial in dict.fromkeys(denials)]
        # A stopped command can end in part of a secret, which redaction finds only at the end of the text.
        output = "\n".join([*messages, output] if exit_status is None else [output, *messages])
        return CommandResult(exit_status, output, time.monotonic() - start_time, exit_description)

    @asynccontextmanager
    async def start_command(
        self, command: str, env: dict[str, str], *, use_pipes: bool = False, denials: list[str] | None = None
    ) -> AsyncIterator[RunningCommand]:
        """Start `command` in bash, and kill its whole process tree when the block exits for any reason.

        With `use_pipes`, the process has `stdin` and `stdout` streams, and only stderr goes to the log file.
        Network denial messages are appended to `denials`, or to the log file if that is None. Raise
        TransientError if the sandbox itself fails.
        """
        supervisor = await self._ensure_supervisor()
        async with AsyncExitStack() as stack:
            log_file = stack.enter_context(tempfile.TemporaryFile("a+b", buffering=0))  # noqa: SIM115
            if supervisor.gateway:
                report_denial = partial(_write_denial, log_file) if denials is None else denials.append
                stack.enter_context(supervisor.gateway.watch_denials(report_denial))
            command_socket = await supervisor.acquire_command_socket()
            process = CommandProcess(command_socket)
            stack.push_async_callback(self._finish_command, supervisor, command_socket, process)
            with ExitStack() as remote_sockets:
                if use_pipes:
                    stdin_stream, stdin_descriptor = await _open_pipe(stack, remote_sockets)
                    process.stdin = stdin_stream
                    process.stdout, stdout_descriptor = await _open_pipe(stack, remote_sockets)
                    descriptors = [log_file.fileno(), stdin_descriptor, stdout_descriptor]
                else:
                    descriptors = [log_file.fileno(), supervisor.null_descriptor]
                supervisor.send_command(
                    command_socket, command, self._cwd, env, descriptors, max_processes=self._settings.processes
                )
                if use_pipes:
                    with anyio.move_on_after(RECEIPT_TIMEOUT_SECONDS):
                        await stdin_stream.receive(1)  # The command runner acknowledges `remote_sockets`.
            stack.enter_context(supervisor.monitor.watch_command(process.stop_for_quota))
            yield RunningCommand(process, log_file)
            if process.exit_report == "" and (error_output := supervisor.read_error_output()):
                raise TransientError(f"the sandbox failed: {error_output}")

    async def _ensure_supervisor(self) -> SupervisorClient:
        """Return the process supervisor, starting or replacing it if necessary."""
        async with self._start_lock:
            if self._supervisor and not self._supervisor.is_usable():
                await self.aclose()
            if not self._supervisor:
                self._supervisor = await start_supervisor(
                    self._settings, self._policy, self._lock_descriptor, self._disk_quota
                )
            if self._supervisor.gateway:
                await self._supervisor.gateway.update_forwards()
            return self._supervisor

    async def _finish_command(
        self, supervisor: SupervisorClient, command_socket: socket.socket, process: CommandProcess
    ) -> None:
        """Release `command_socket` for reuse if `process` has exited, and otherwise kill `process`."""
        if process.exit_report and not process.quota_error:
            supervisor.release_command_socket(command_socket)
            return
        with command_socket, anyio.move_on_after(SHUTDOWN_TIMEOUT_SECONDS, shield=True):
            process.request_kill()
            await process.wait()
        if not process.exit_report and supervisor is self._supervisor:
            await self.aclose()


async def _open_pipe(local_streams: AsyncExitStack, remote_sockets: ExitStack) -> tuple[UNIXSocketStream, int]:
    """Return the local stream and the remote descriptor of a new socket pair. Each stack closes its end."""
    local_socket, remote_socket = socket.socketpair()
    remote_sockets.enter_context(remote_socket)
    stream = await local_streams.enter_async_context(await UNIXSocketStream.from_socket(local_socket))
    return stream, remote_socket.fileno()


def _write_denial(log_file: IO[bytes], message: str) -> None:
    log_file.write(f"\n[{message}]\n".encode())
