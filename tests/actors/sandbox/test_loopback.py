"""Sockets that shipfold opens on a sandbox's private loopback interface."""

import socket
import sys
from contextlib import aclosing

import anyio
import pytest

from shipfold.actors.host_config import SandboxSettings
from shipfold.actors.sandbox import bubblewrap, toolchains
from shipfold.actors.sandbox.policy import Policy
from shipfold.actors.sandbox.shell import Shell
from tests.support.prerequisites import skip_if_unavailable

BACKENDS = {"bubblewrap": bubblewrap}
SERVER_SOURCE = (
    "import socket; server = socket.create_server(('127.0.0.1', 0)); "
    "print(server.getsockname()[1], flush=True); server.accept()[0].send(b'inside')"
)


@pytest.fixture(params=BACKENDS)
async def shell(request, tmp_path):
    skip_if_unavailable(BACKENDS[request.param].probe_backend())
    policy = Policy(toolchains.SYSTEM_PATHS, (tmp_path,), network=False)
    async with aclosing(
        Shell(SandboxSettings(backend=request.param), policy, tmp_path, sys.__stderr__.fileno())
    ) as shell:
        yield shell


async def test_command_reaches_sandbox_listener_but_not_host_listener(shell):
    loopback = await shell.get_loopback()
    with (
        await loopback.create_listener("127.0.0.1", 0) as sandbox_server,
        socket.create_server(("127.0.0.1", 0)) as host_server,
    ):
        for server, expected_status in ((sandbox_server, 0), (host_server, 1)):
            result = await shell.run_command(f": <>/dev/tcp/127.0.0.1/{server.getsockname()[1]}", {}, 60)
            assert result.exit_status == expected_status, result.output


async def test_connect_reaches_sandbox_server_but_not_host_server(shell):
    loopback = await shell.get_loopback()
    async with shell.start_command(f'python3 -IS -c "{SERVER_SOURCE}"', {}, use_pipes=True) as server:
        with anyio.fail_after(60):
            async with await loopback.connect_port(int(await server.process.stdout.receive())) as stream:
                assert await stream.receive() == b"inside"
    with socket.create_server(("127.0.0.1", 0)) as host_server, pytest.raises(OSError):
        await loopback.connect_port(host_server.getsockname()[1])
