"""The restricted network on each Linux backend, against servers that the test starts on loopback."""

import os
import shlex
import socket
import socketserver
import sys
from contextlib import aclosing

import anyio
import pytest

from shipfold.actors.host_config import SandboxSettings
from shipfold.actors.network_addresses import parse_authority
from shipfold.actors.sandbox import bubblewrap, landlock, launcher_commands, toolchains
from shipfold.actors.sandbox.policy import Policy
from shipfold.actors.sandbox.shell import Shell
from tests.support.mock_llm import serve_in_thread
from tests.support.mock_site import serve_site
from tests.support.prerequisites import skip_if_unavailable
from tests.support.scripted_model import ScriptedModel
from tests.support.task_fixture import get_command_output, open_ready_workspace, open_task_context

PRELUDE = """
import os, socket, urllib.request
def exchange_data(address, data):
    client = socket.create_connection(address)
    client.sendall(data)
    print(client.makefile().read())
proxy = "127.0.0.1", int(os.environ.get("http_proxy", "0").rpartition(":")[2])
"""


@pytest.fixture(params=["bubblewrap", "namespaces", "supervisor"])
def backend(request, monkeypatch):
    if request.param == "bubblewrap":
        skip_if_unavailable(bubblewrap.probe_backend())
        return "bubblewrap"
    if request.param == "supervisor":
        monkeypatch.setattr(launcher_commands, "probe_namespaces", lambda: "disabled by the test")
    else:
        skip_if_unavailable(launcher_commands.probe_namespaces())
    skip_if_unavailable(landlock.probe_backend())
    return "landlock"


@pytest.fixture
def open_shell(backend, tmp_path, monkeypatch):
    """Return a factory of sandboxes. Outside them, `*.example` and 192.0.2.1 lead to loopback."""
    connect_tcp = anyio.connect_tcp

    def connect_to_loopback(host, port):
        assert host.endswith(".example") or host in ("localhost", "127.0.0.1", "192.0.2.1")
        return connect_tcp("127.0.0.1", port)

    monkeypatch.setattr(anyio, "connect_tcp", connect_to_loopback)
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)

    def open_shell(*hosts):
        addresses = tuple(address for host in hosts for address in parse_authority(host))
        policy = Policy(toolchains.SYSTEM_PATHS, (tmp_path,), network="restricted", allowed_addresses=addresses)
        return aclosing(Shell(SandboxSettings(backend=backend), policy, tmp_path, sys.__stderr__.fileno()))

    return open_shell


@pytest.fixture
def proxy_variables(open_shell, monkeypatch):
    """Give the user a proxy that no request uses, so that commands get the variables of shipfold's."""
    monkeypatch.setenv("https_proxy", "http://unused.invalid")
    monkeypatch.setenv("no_proxy", "*")


def build_command(source):
    return f"python3 -IS -c {shlex.quote(PRELUDE + source)}"


async def run_python(shell, source):
    return (await shell.run_command(build_command(source), {}, 60)).output


def serve_tcp(handler_function):
    """Serve `handler_function(reader, writer)`, and record what it returns in the server's `requests`."""

    class RecordingRequestHandler(socketserver.StreamRequestHandler):
        def handle(self):
            server.requests.append(handler_function(self.rfile, self.wfile))

    server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), RecordingRequestHandler)
    server.requests = []
    server.port = server.server_address[1]
    return serve_in_thread(server)


def echo_upper_case(reader, writer):
    writer.write(reader.read().upper())


def read_request_head(reader):
    return b"".join(iter(reader.readline, b"\r\n")).decode()


@pytest.mark.parametrize("host", ["localhost", "127.0.0.1", "db.example", "192.0.2.1"])
async def test_granted_address_is_forwarded_as_plain_tcp(open_shell, host):
    with serve_tcp(echo_upper_case) as database, serve_tcp(echo_upper_case) as denied_server:
        async with open_shell(f"{host}:{database.port}") as shell:
            source = (
                "client = socket.create_connection(({!r}, {})); client.sendall(b'row' * 100_000); "
                "client.shutdown(socket.SHUT_WR); print(client.makefile().read().count('ROW'))"
            )
            assert await run_python(shell, source.format(host, database.port)) == "100000\n"
            assert "Error" in await run_python(shell, source.format(host, denied_server.port))
    assert denied_server.requests == []


async def test_proxy_serves_allowed_host_with_its_own_host_header(open_shell, proxy_variables):
    with serve_site({"/page": "allowed"}) as server:
        authority = f"registry.example:{server.server_port}"
        requests = (
            f"GET http://{authority}/page HTTP/1.1\r\nHost: intranet.example\r\n\r\n",
            f"CONNECT {authority} HTTP/1.1\r\nHost: {authority}\r\n\r\nGET /page HTTP/1.0\r\n\r\n",
        )
        async with open_shell(authority) as shell:
            for request in requests:
                assert "\nallowed" in await run_python(shell, f"exchange_data(proxy, {request.encode()})")
    assert server.requests == [(authority, "/page"), (None, "/page")]


async def test_denial_message_names_host_and_setting(open_shell, proxy_variables):
    with serve_site({"/": "private"}) as server:
        port = server.server_port
        commands = {
            f"a.example:{port}": build_command(f"urllib.request.urlopen('http://a.example:{port}')"),
            "b.example:443": build_command("urllib.request.urlopen('https://b.example')") + " &>/dev/null || :",
            "c.example": build_command(f"socket.create_connection(('c.example', {port}))"),
            f"localhost:{port}": f": <>/dev/tcp/127.0.0.1/{port}",
        }
        async with open_shell() as shell:
            for target, command in commands.items():
                output = (await shell.run_command(command, {}, 60)).output
                assert f"""--set 'sandbox.hosts=["{target}"]'""" in output.splitlines()[-1]
                assert output.count("[The sandbox denies") == 1
            async with shell.start_command(commands["b.example:443"], {}) as background:
                await background.process.wait()
                assert "denies b.example:443" in background.read_output()
            for host in ("localhost", "127.0.0.1", "[::1]", "0.0.0.0", "127.1"):
                request = f"GET http://{host}:{port}/ HTTP/1.1\r\nHost: localhost\r\n\r\n".encode()
                assert (await run_python(shell, f"exchange_data(proxy, {request})"))[9:12] in ("403", "502")
            assert "400" in await run_python(shell, r"exchange_data(proxy, b'not http\r\n\r\n')")
    assert server.requests == []


async def test_namespace_needs_no_proxy_variable(open_shell):
    with serve_site({"/": "allowed"}) as server:
        port = server.server_port
        async with open_shell(f"registry.example:{port}") as shell:
            source = f"print(urllib.request.urlopen('http://registry.example:{port}').read(), os.environ)"
            output = await run_python(shell, source)
            assert "allowed" in output
            assert ("http_proxy" in output) == (await shell.get_loopback()).is_emulated
            output = (await shell.run_command(": <>/dev/tcp/registry.example/22", {}, 60)).output
            assert 'sandbox.hosts=["registry.example:22"]' in output


async def test_granted_loopback_port_is_free_while_the_host_does_not_use_it(open_shell):
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        port = placeholder.getsockname()[1]
    async with open_shell(f"localhost:{port}") as shell:
        assert await run_python(shell, f"socket.create_server(('127.0.0.1', {port}))") == ""
        with socket.create_server(("127.0.0.1", port)):
            assert await run_python(shell, f"socket.create_connection(('127.0.0.1', {port}))") == ""


async def test_proxy_chains_to_the_users_proxy(open_shell, monkeypatch):
    def answer_request(reader, writer):
        head = read_request_head(reader)
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 7\r\n\r\nchained")
        return head if head.startswith("CONNECT") else head + reader.read().decode()

    with serve_tcp(answer_request) as user_proxy, serve_site({"/": "direct"}) as intranet:
        for name in ("http_proxy", "https_proxy"):
            monkeypatch.setenv(name, f"http://me:p%40ss@127.0.0.1:{user_proxy.port}")
        monkeypatch.setenv("no_proxy", "intranet.example")
        intranet_authority = f"intranet.example:{intranet.server_port}"
        pipelined = b"".join(
            b"GET http://%s/ HTTP/1.1\r\nHost: x\r\n\r\n" % host for host in (b"a.example", b"denied.example")
        )
        async with open_shell("a.example", intranet_authority) as shell:
            for source in (
                f"exchange_data(proxy, {pipelined})",
                r"exchange_data(proxy, b'CONNECT a.example:443 HTTP/1.0\r\n\r\n')",
                "exchange_data(('a.example', 443), b'')",
            ):
                assert "chained" in await run_python(shell, source)
            source = f"print(urllib.request.urlopen('http://{intranet_authority}/').read(), os.environ)"
            output = await run_python(shell, source)
            assert "direct" in output and "p%40ss" not in output
    assert sorted(request.split()[1] for request in user_proxy.requests) == [
        *("a.example:443", "a.example:443", "http://a.example/")
    ]
    assert all("Basic bWU6cEBzcw==" in request and "denied" not in request for request in user_proxy.requests)


async def test_proxy_chains_to_a_socks_proxy(open_shell, monkeypatch):
    def accept_tunnel(reader, writer):
        received = b""
        for length, reply in ((4, b"\5\2"), (8, b"\1\0"), (16, b"\5\0\0\1" + bytes(6) + b"chained")):
            received += reader.read(length)
            writer.write(reply)
        return received

    with serve_tcp(accept_tunnel) as user_proxy:
        monkeypatch.setenv("ALL_PROXY", f"socks5h://me:pwd@127.0.0.1:{user_proxy.port}")
        async with open_shell("a.example") as shell:
            assert await run_python(shell, "exchange_data(('a.example', 443), b'')") == "chained\n"
    assert user_proxy.requests == [b"\5\2\0\2\1\2me\3pwd\5\1\0\3\x09a.example\1\xbb"]


async def test_workspace_reaches_the_url_of_a_granted_variable_only(environment, backend, monkeypatch):
    environment.commit_files({"README.md": "A project"})
    with serve_site({"/": "granted"}) as granted, serve_site({"/": "private"}) as private:
        monkeypatch.setenv("SERVICE_URL", granted.url)
        monkeypatch.setenv("OTHER_URL", private.url)
        settings = ("--set", 'sandbox.env=["SERVICE_URL"]', "--set", f"sandbox.backend={backend}")
        async with (
            open_task_context(environment, *settings) as context,
            open_ready_workspace(context) as workspace,
        ):
            await get_command_output(workspace, build_command("urllib.request.urlopen(os.environ['SERVICE_URL'])"))
            assert (
                await workspace.run_command(build_command(f"urllib.request.urlopen('{private.url}')"), 60)
            ).exit_status == 1
    assert (len(granted.requests), private.requests) == (1, [])


async def test_unix_socket_path_fits_in_tmpdir(backend, tmp_path):
    temp_directory = tmp_path / ("long" * 25)
    temp_directory.mkdir()
    policy = Policy(
        toolchains.SYSTEM_PATHS, (temp_directory,), network="restricted", temp_directory=temp_directory
    )
    source = "socket.socket(socket.AF_UNIX).bind(os.environ['TMPDIR'] + '/socket')"
    async with aclosing(
        Shell(SandboxSettings(backend=backend), policy, temp_directory, sys.__stderr__.fileno())
    ) as shell:
        assert (await shell.run_command(build_command(source), {"TMPDIR": str(temp_directory)}, 60)).output == ""
    assert (temp_directory / "socket").is_socket()


async def test_setup_failure_reports_required_host_grant(environment):
    environment.commit_files(
        {"download.py": "import urllib.request; urllib.request.urlopen('https://vendor.example')"}
    )
    run = await environment.execute_run(ScriptedModel("one"), "--set", "gates.setup=python3 download.py")
    assert (run.state, environment.model.requests) == ("halted", [])
    assert """--set 'sandbox.hosts=["vendor.example""" in run.stop_event.reason
