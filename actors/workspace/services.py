"""Starts, monitors and stops one workspace's instances of the run's `[services]`."""

import re
import shlex
import socket
import tempfile
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import anyio
from anyio.abc import ByteStream
from anyio.to_thread import run_sync

from shipfold.actors import safe_files
from shipfold.actors.concurrency import unwrap_exception_group
from shipfold.actors.network_addresses import LOCALHOST, Address
from shipfold.actors.sandbox.command import RunningCommand, truncate_middle
from shipfold.actors.sandbox.network.denials import describe_denial
from shipfold.actors.sandbox.network.relay import MAX_CONNECTIONS, relay_streams, serve_connections
from shipfold.actors.sandbox.policy import Policy
from shipfold.actors.sandbox.service import start_service_process
from shipfold.actors.sandbox.shell import Shell
from shipfold.actors.secrets.output import RedactedCommand
from shipfold.actors.secrets.redactor import Redactor
from shipfold.actors.workspace.environment import WorkspacePaths
from shipfold.events.errors import HaltError
from shipfold.events.settings import Service

POLL_INTERVAL_SECONDS = 0.1
_MAX_OUTPUT_CHARACTERS = 3000
_PORT_REFERENCE = re.compile(r"\$(PORT\b|\{PORT\})")


class ServiceStartError(HaltError):
    """A service did not become ready. The message includes its output."""


@dataclass
class ServiceGroup:
    """The services of one workspace. They run in `get_shell()`, the sandbox of the workspace's commands."""

    definitions: dict[str, Service]
    paths: WorkspacePaths
    base_variables: dict[str, str]
    redactor: Redactor
    get_shell: Callable[[], Shell]
    get_policy: Callable[[], Policy]
    # These two are empty except between `start_services` and `stop_services`.
    variables: dict[str, str] = field(default_factory=dict)  # The expanded `env` of all services.
    ports: dict[str, int] = field(default_factory=dict)  # By service name.
    _servers: dict[str, RunningCommand] = field(default_factory=dict)
    _exit_stack: AsyncExitStack = field(default_factory=AsyncExitStack)

    @property
    def variables_file(self) -> Path:
        """The path of a bash script that exports `variables`."""
        return self.paths.temp_directory / "services.env"

    async def start_services(self) -> None:
        """Start each service in order, with empty data, and wait until it is ready.

        Raise ServiceStartError if one is not, and HaltError if commands could reach another server instead.
        """
        if not self.definitions:
            return
        is_private = (await self.get_shell().get_loopback()).is_private
        for name, service in self.definitions.items():
            if not is_private and not any(map(_PORT_REFERENCE.search, (service.command, *service.env.values()))):
                raise HaltError(
                    f"services.{name}.command must listen on $PORT: commands share this machine's loopback "
                    "interface (sandbox.network = true, --no-sandbox or macOS), so concurrent instances on a "
                    "fixed port would share their data."
                )
            if name not in self.ports:  # A restart retains the ports, which running commands have in their env.
                self.ports[name] = service.port if service.port and is_private else _find_free_port()
            for variable, value in service.env.items():
                self.variables[variable] = _PORT_REFERENCE.sub(str(self.ports[name]), value)
        for name, service in self.definitions.items():
            await self._start_service(name, service, is_private=is_private)

    async def stop_services(self) -> None:
        """Stop the services, and delete their data."""
        await self._stop_servers()
        self.variables = {}
        self.ports = {}

    async def restart_exited_services(self) -> str:
        """Restart all services if one has exited or failed to start. Return a notice of that, or ""."""
        exit_report = self.describe_exited_services()
        if not self.ports or (not exit_report and len(self._servers) == len(self.definitions)):
            return ""
        await self._stop_servers()
        try:
            await self.start_services()
        except ServiceStartError as error:
            return f"{error}\n"
        return f"{exit_report}[The services were restarted with empty data.]\n"

    def describe_exited_services(self) -> str:
        """Return the output of each service that has exited since it became ready, or ""."""
        return "".join(
            f"The service {name} has exited:\n{_format_output(server.read_output(), server.describe_exit())}\n"
            for name, server in self._servers.items()
            if server.process.returncode is not None
        )

    def format_exports(self) -> str:
        """Return the content for `variables_file`."""
        return "".join(f"export {name}={shlex.quote(value)}\n" for name, value in self.variables.items())

    async def list_host_addresses(self) -> list[Address]:
        """Return the addresses at which the services listen on the host's loopback interface."""
        if not self.ports or (await self.get_shell().get_loopback()).is_private:
            return []
        return [Address(LOCALHOST, port) for port in self.ports.values()]

    @asynccontextmanager
    async def forward_ports(self, client_shell: Shell) -> AsyncIterator[None]:
        """Relay connections to `ports` from `client_shell`, which is another sandbox of the same workspace."""
        if not self.ports or not (loopback := await client_shell.get_loopback()).is_private:
            yield
            return
        semaphore = anyio.Semaphore(MAX_CONNECTIONS)
        with unwrap_exception_group():
            async with AsyncExitStack() as listeners, anyio.create_task_group() as task_group:
                for port in set(self.ports.values()):
                    listener = listeners.enter_context(await loopback.create_listener("127.0.0.1", port))
                    task_group.start_soon(
                        serve_connections, listener, partial(self._relay_client, port), semaphore
                    )
                yield
                task_group.cancel_scope.cancel()

    async def _relay_client(self, port: int, client: ByteStream) -> None:
        loopback = await self.get_shell().get_loopback()
        async with await loopback.connect_port(port) as server:
            await relay_streams(client, server)

    async def _stop_servers(self) -> None:
        self._servers = {}
        with anyio.CancelScope(shield=True):
            await self._exit_stack.aclose()

    async def _start_service(self, name: str, service: Service, *, is_private: bool) -> None:
        shell = self.get_shell()
        port = self.ports[name]
        granted_addresses = self.get_policy().allowed_addresses
        if is_private and Address(LOCALHOST, port) in granted_addresses:
            raise HaltError(
                f"services.{name}.port is {port}, but sandbox.hosts or a variable in sandbox.env forwards "
                f"localhost:{port} to your own server. Remove that grant, or change the port."
            )
        data_directory = Path(tempfile.mkdtemp(prefix=f"{name}-", dir=self.paths.temp_directory))
        self._exit_stack.push_async_callback(run_sync, safe_files.remove_path, data_directory)
        env = self.base_variables | self.variables
        env |= {"PORT": str(port), "PROJECT_DIRECTORY": str(self.paths.work_tree)}
        ready_command = f"cd {shlex.quote(str(data_directory))} || exit\n{service.ready}"
        may_reach_host = not is_private or any(address.host == LOCALHOST for address in granted_addresses)
        if (
            may_reach_host
            and (await shell.run_command(ready_command, env, service.ready_seconds)).exit_status == 0
        ):
            raise HaltError(
                f"services.{name}.ready (`{service.ready}`) passes before the service has started, so it checks "
                "another server or none. Make it connect to $PORT."
            )
        process = await self._exit_stack.enter_async_context(
            start_service_process(shell, service.command, data_directory, env)
        )
        server = RedactedCommand(process.process, process.log_file, self.redactor)
        await self._wait_until_ready(name, server, ready_command, env)
        self._servers[name] = server

    async def _wait_until_ready(
        self, name: str, server: RunningCommand, ready_command: str, env: dict[str, str]
    ) -> None:
        """Repeat `ready_command` until it passes. Raise ServiceStartError if `server` exits or times out first."""
        service = self.definitions[name]
        deadline = anyio.current_time() + service.ready_seconds
        while True:
            timeout_seconds = max(1, deadline - anyio.current_time())
            check = await self.get_shell().run_command(ready_command, env, timeout_seconds)
            if server.process.returncode == 0:
                problem = f"exited; services.{name}.command must keep it in the foreground"
            elif server.process.returncode is not None:
                problem = "exited before it was ready"
            elif check.exit_status == 0:
                return
            elif anyio.current_time() >= deadline:
                problem = f"was not ready within services.{name}.ready_seconds={service.ready_seconds:g}"
            else:
                await anyio.sleep(POLL_INTERVAL_SECONDS)
                continue
            check_output = self.redactor.redact_text(check.output, is_incomplete=check.exit_status is None)
            # The sandbox attributes a refused connection to a server that the user has on the same port.
            check_output = check_output.replace(f"[{describe_denial(Address(LOCALHOST, self.ports[name]))}]", "")
            raise ServiceStartError(
                f"The service {name} {problem}.\n"
                f"$ {service.command.strip()}\n{_format_output(server.read_output(), server.describe_exit())}\n"
                f"$ {service.ready.strip()}\n{_format_output(check_output, check.exit_description)}",
                f"--set services.{name}.command=COMMAND",
            )


def _find_free_port() -> int:
    with socket.socket() as probe_socket:
        probe_socket.bind(("127.0.0.1", 0))
        return int(probe_socket.getsockname()[1])


def _format_output(output: str, exit_description: str) -> str:
    return f"{truncate_middle(output, _MAX_OUTPUT_CHARACTERS).rstrip()}\n[{exit_description}]".lstrip()
