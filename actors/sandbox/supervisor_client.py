"""Starts process_supervisor.py inside a sandbox, and implements the client side of its protocol."""

import marshal
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO

import anyio
import anyio.abc

from shipfold.actors.host_config import SandboxSettings
from shipfold.actors.sandbox import backends
from shipfold.actors.sandbox.command import MAX_EXIT_REPORT_BYTES
from shipfold.actors.sandbox.control_channel import ControlChannel
from shipfold.actors.sandbox.loopback import LoopbackInterface
from shipfold.actors.sandbox.network.gateway import Gateway
from shipfold.actors.sandbox.policy import Policy
from shipfold.actors.sandbox.quotas import DiskQuota, MemoryQuota
from shipfold.actors.sandbox.resource_monitor import ResourceMonitor
from shipfold.actors.sandbox.toolchains import list_installation
from shipfold.events.errors import HaltError, TransientError
from shipfold.events.limits import MAX_OUTPUT_BYTES

SUPERVISOR_SCRIPT = Path(__file__).resolve().with_name("process_supervisor.py")
SHUTDOWN_TIMEOUT_SECONDS = 20
_MAX_ERROR_OUTPUT_BYTES = 4000


@dataclass
class SupervisorClient:
    """A running process supervisor, with the resources that live as long as its sandbox."""

    process: anyio.abc.Process
    control_channel: ControlChannel
    stderr_file: IO[bytes]
    null_descriptor: int  # /dev/null, the default stdin of commands.
    shell_argv: list[str]
    env: dict[str, str]  # Overrides the variables of every command.
    loopback: LoopbackInterface
    monitor: ResourceMonitor
    gateway: Gateway | None = None
    _idle_sockets: list[socket.socket] = field(default_factory=list)
    _link_directory: tempfile.TemporaryDirectory[str] | None = None

    def is_usable(self) -> bool:
        return self.process.returncode is None and not self.monitor.memory_quota.requires_restart

    def link_temp_directory(self, temp_directory: Path) -> None:
        """Set TMPDIR to a short symlink to `temp_directory`.

        Chromium binds a Unix socket there, and the length of a socket's path is limited.
        """
        self._link_directory = tempfile.TemporaryDirectory(prefix="shipfold-", dir="/tmp")
        self.env["TMPDIR"] = os.path.join(self._link_directory.name, "tmp")
        os.symlink(temp_directory, self.env["TMPDIR"])

    async def start_gateway(self, policy: Policy) -> None:
        """Start relaying connections to `policy.allowed_addresses`.

        On any failure the sandbox is closed. Raise TransientError if it provides no listener.
        """
        self.gateway = Gateway(self.loopback, policy.allowed_addresses)
        try:
            await self.gateway.start_services()
        except BaseException as error:
            error_output = self.read_error_output()
            await self.aclose()
            if isinstance(error, OSError):
                raise TransientError(f"the sandbox failed: {error_output or error}") from error
            raise
        self.env |= self.gateway.variables

    async def acquire_command_socket(self) -> socket.socket:
        """Return the socket of an idle command runner, or of a new one."""
        if self._idle_sockets:
            return self._idle_sockets.pop()
        local_socket, remote_socket = socket.socketpair()
        # Shielded, because only the caller closes `local_socket`. The wait has its own timeout.
        with remote_socket, suppress(ConnectionError), anyio.CancelScope(shield=True):
            await self.control_channel.send_socket(b".", remote_socket)
        return local_socket

    def release_command_socket(self, command_socket: socket.socket) -> None:
        """Consume the exit report that is pending on `command_socket`, and retain the socket for reuse."""
        command_socket.recv(MAX_EXIT_REPORT_BYTES)
        self._idle_sockets.append(command_socket)

    def send_command(
        self,
        command_socket: socket.socket,
        command: str,
        cwd: Path,
        env: dict[str, str],
        descriptors: list[int],
        *,
        max_processes: int,
    ) -> None:
        """Ask a command runner to start `command`. `descriptors` are the log, stdin and optionally stdout."""
        argv = [*self.shell_argv, "--norc", "-c", command.replace("\0", "")]
        request = marshal.dumps((argv, str(cwd), env | self.env, max_processes, MAX_OUTPUT_BYTES))
        with suppress(ConnectionError):  # The command runner has died, which an empty exit report will show.
            socket.send_fds(command_socket, [len(request).to_bytes(4)], descriptors)
            command_socket.sendall(request)

    def read_error_output(self) -> str:
        """Return the start of what the backend and the supervisor wrote to stderr, or "" after `aclose`."""
        if self.stderr_file.closed:
            return ""
        return os.pread(self.stderr_file.fileno(), _MAX_ERROR_OUTPUT_BYTES, 0).decode(errors="replace").strip()

    async def aclose(self) -> None:
        """Release all resources and wait for the supervisor, which exits when its control socket closes."""
        self.monitor.close()
        if self.gateway:
            await self.gateway.aclose()
        for command_socket in self._idle_sockets:
            command_socket.close()
        self.control_channel.close()
        if self._link_directory:
            self._link_directory.cleanup()
        self.stderr_file.close()
        os.close(self.null_descriptor)
        with anyio.move_on_after(SHUTDOWN_TIMEOUT_SECONDS, shield=True):
            await self.process.aclose()


async def start_supervisor(
    settings: SandboxSettings, policy: Policy, lock_descriptor: int, disk_quota: DiskQuota
) -> SupervisorClient:
    """Start a sandbox that enforces `policy`, with a process supervisor that inherits `lock_descriptor`.

    Raise HaltError if bash or a usable backend is missing, and TransientError if the gateway cannot start.
    """
    supervisor = await _spawn_supervisor(settings, policy, lock_descriptor, disk_quota)
    if policy.temp_directory and "TMPDIR" not in supervisor.env:
        supervisor.link_temp_directory(policy.temp_directory)
    if settings.enabled and policy.network == "restricted":
        await supervisor.start_gateway(policy)
    return supervisor


async def _spawn_supervisor(
    settings: SandboxSettings, policy: Policy, lock_descriptor: int, disk_quota: DiskQuota
) -> SupervisorClient:
    """Spawn SUPERVISOR_SCRIPT under the selected backend, with read access to itself and its interpreter."""
    bash_path = shutil.which("bash")
    if not bash_path:
        raise HaltError("bash is not installed, or is not on PATH")
    python_path = Path(sys.executable).resolve()
    interpreter_paths = (python_path, *list_installation(python_path.parent), Path(sys.base_prefix, "lib"))
    read_paths = (*policy.read_paths, SUPERVISOR_SCRIPT, *interpreter_paths)
    confinement = backends.build_confinement(settings, replace(policy, read_paths=read_paths))
    ruleset_descriptors = [confinement.ruleset_descriptor] if confinement.ruleset_descriptor >= 0 else []
    script_arguments = [str(confinement.ruleset_descriptor), confinement.seccomp_filter.hex()]
    control_socket, remote_socket = socket.socketpair()
    stderr_file = tempfile.TemporaryFile()  # noqa: SIM115
    try:
        process = await anyio.open_process(
            [*confinement.supervisor_prefix, python_path, "-ISB", SUPERVISOR_SCRIPT, *script_arguments],
            stdin=remote_socket.fileno(),
            stdout=subprocess.DEVNULL,
            stderr=stderr_file,
            cwd="/",
            env={name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ},
            start_new_session=True,
            pass_fds=[lock_descriptor, *ruleset_descriptors],
        )
    finally:
        remote_socket.close()
        for descriptor in ruleset_descriptors:
            os.close(descriptor)
    control_channel = ControlChannel(control_socket)
    return SupervisorClient(
        process=process,
        control_channel=control_channel,
        stderr_file=stderr_file,
        null_descriptor=os.open(os.devnull, os.O_RDONLY),
        shell_argv=[*confinement.command_prefix, bash_path],
        env=confinement.env | {"SHELL": bash_path},  # Without SHELL, bash queries the user database at each start.
        loopback=LoopbackInterface(
            control_channel, confinement.has_private_loopback, confinement.has_emulated_loopback
        ),
        monitor=ResourceMonitor(process.pid, MemoryQuota(settings.memory_mb, process.pid), disk_quota),
    )
