"""External NATS servers for tests: a single server, and a three-server cluster configured by examples/cluster."""

import json
import os
import secrets
import socket
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

from shipfold.bus.server import find_server_executable

EXAMPLE_DIRECTORY = Path(__file__).parents[2] / "examples/cluster"
SERVER_COUNT = 3


def find_free_ports(port_count):
    """Return `port_count` distinct loopback ports that are not in use."""
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(port_count)]
        return [listener.getsockname()[1] for listener in sockets]


class NatsCluster:
    """A context manager that runs the cluster in `directory`. `env` has the variables that clients need.

    `hosts` has one (IP address, command prefix) pair per server, where the prefix runs a command on that host.
    By default all servers listen on loopback.
    """

    def __init__(self, directory, hosts=None):
        self._directory = directory
        self._hosts = hosts or [("127.0.0.1", [])] * SERVER_COUNT
        self._processes = {}
        ports = iter(find_free_ports(2 * SERVER_COUNT))
        self._client_addresses = [f"{ip_address}:{next(ports)}" for ip_address, _ in self._hosts]
        self._route_addresses = [f"{ip_address}:{next(ports)}" for ip_address, _ in self._hosts]
        self.env = {
            "NATS_URL": ",".join(f"tls://{address}" for address in self._client_addresses),
            "NATS_USER": "shipfold",
            "NATS_PASSWORD": "p" + secrets.token_hex(20),
            "NATS_CA": str(directory / "ca.pem"),
        }

    def __enter__(self):
        self._directory.mkdir()
        ip_addresses = dict.fromkeys(ip_address for ip_address, _ in self._hosts)
        command = [EXAMPLE_DIRECTORY / "certificates.sh", *ip_addresses]
        subprocess.run(command, cwd=self._directory, check=True, capture_output=True)
        for index in range(SERVER_COUNT):
            self.start_server(index)
        return self

    def __exit__(self, *_):
        for index in list(self._processes):
            self.kill_server(index)

    def start_server(self, index):
        """Start server `index` with its existing store, if any."""
        routes = ", ".join(f"nats://{address}" for address in self._route_addresses)
        env = {
            "PATH": os.environ["PATH"],
            "NAME": f"nats{index}",
            "LISTEN": self._client_addresses[index],
            "CLUSTER_LISTEN": self._route_addresses[index],
            "ROUTES": f"[{routes}]",
            "STORE": f"store{index}",
            "NATS_PASSWORD": self.env["NATS_PASSWORD"],
        }
        _, command_prefix = self._hosts[index]
        command = [*command_prefix, find_server_executable(), "-c", EXAMPLE_DIRECTORY / "nats.conf"]
        with (self._directory / f"nats{index}.log").open("ab") as log_file:
            self._processes[index] = subprocess.Popen(
                command, cwd=self._directory, env=env, stdout=log_file, stderr=log_file
            )

    def kill_server(self, index):
        with self._processes.pop(index) as process:
            process.kill()


async def get_stream_info(bus):
    return await bus.log._jetstream.call_api("STREAM.INFO.SHIPFOLD")


@contextmanager
def run_external_server(directory, config):
    """Run one server with `config` in `directory`, yield its URL, and kill it on exit."""
    (port,) = find_free_ports(1)
    (directory / "nats.conf").write_text(json.dumps({"listen": f"127.0.0.1:{port}"} | config))
    command = [find_server_executable(), "-c", "nats.conf"]
    with subprocess.Popen(command, cwd=directory, stderr=subprocess.PIPE) as process:
        try:
            assert any(b"Server is ready" in line for line in process.stderr)
            yield f"nats://127.0.0.1:{port}"
        finally:
            process.kill()
