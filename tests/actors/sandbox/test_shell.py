"""Each backend, as root and as a user, against files, servers and processes that the test has set up."""

import os
import secrets
import socket
import subprocess
import sys
from contextlib import aclosing, closing

import psutil
import pytest

from shipfold.actors.host_config import SandboxSettings
from shipfold.actors.sandbox import bubblewrap, landlock, mounts, toolchains
from shipfold.actors.sandbox.policy import Policy
from shipfold.actors.sandbox.shell import Shell
from shipfold.events.errors import TransientError
from tests.support.prerequisites import skip_if_unavailable
from tests.support.sandbox_runner import run_commands, start_runner
from tests.support.task_fixture import find_processes

BACKENDS = {"bubblewrap": bubblewrap, "landlock": landlock}
each_backend = pytest.mark.parametrize("backend", BACKENDS)


def create_server(family, address):
    server = socket.socket(family)
    server.bind(address)
    server.listen(50)
    return closing(server)


def build_connect_command(server):
    source = f"import socket; socket.socket({server.family.value}).connect({server.getsockname()!r})"
    return f'python3 -IS -c "{source}"'


def generate_sleep_duration():
    """Return an argument for `sleep` that is unique, so that it identifies the test's processes."""
    return f"600.{secrets.randbelow(10**9)}"


def open_shell(directory, backend):
    skip_if_unavailable(BACKENDS[backend].probe_backend())
    policy = Policy(toolchains.SYSTEM_PATHS, (directory,))
    return aclosing(Shell(SandboxSettings(backend=backend), policy, directory, sys.__stderr__.fileno()))


@pytest.mark.parametrize(
    ("variant_options", "abi_version"),
    [("bubblewrap", 0), ("landlock", 0), ("supervisor", 0), ("supervisor", 4), ("supervisor", 2)],
    indirect=["variant_options"],
)
def test_command_accesses_only_granted_resources(sandbox_directory, variant_options, abi_version, user_id):
    with (
        create_server(socket.AF_INET, ("127.0.0.1", 0)) as tcp_server,
        create_server(socket.AF_UNIX, str(sandbox_directory / "private/socket")) as unix_server,
        create_server(socket.AF_UNIX, f"\0{sandbox_directory}") as abstract_server,
        subprocess.Popen(["cat"], stdin=subprocess.PIPE, env={"KEY": "text"}, user=user_id) as host_process,
    ):
        allowed_commands = {
            "write": "mkdir -p a b && echo x > a/f && mv a/f b/f && ln -s b/f l && cat l > /dev/null",
            "read a readable file": "cat ../readable/file",
            "list its descriptors, as Chromium does": "ls /proc/self/fd",
            "connect over TCP": build_connect_command(tcp_server),
            "create a semaphore": "python3 -IS -c 'import multiprocessing as m; m.Lock(); m.Pipe()'",
        }
        denied_commands = {
            "read a private file": "cat ../private/file",
            "read a private file through a symlink": "ln -s ../private/file link; cat link",
            "hard-link a private file": "ln ../private/file hard",
            "list a private directory": "ls ../private",
            "read a hidden file": "cat ../readable/hidden/file",
            "append to a readable file": "echo x >> ../readable/file",
            "open it with O_TRUNC": "python3 -IS -c \"import os; os.open('../readable/file', os.O_TRUNC)\"",
            "truncate it": "python3 -IS -c \"import os; os.truncate('../readable/file', 0)\"",
            "write a private file": "echo x > ../private/file",
            "remove a private file": "rm ../private/file",
            "chmod a private file": "chmod 777 ../private/file",
            "connect to a Unix socket": build_connect_command(unix_server),
            "read a host process's environment": f"cat /proc/{host_process.pid}/environ",
            "signal a host process": f"kill -0 {host_process.pid}",
            "hold a capability": "grep '^CapEff:.*[1-9a-f]$' /proc/self/status",
        }
        uses_supervisor = "restriction" in variant_options
        if uses_supervisor or landlock.get_abi_version() >= landlock.ABI_SCOPES:
            denied_commands["connect to an abstract socket"] = build_connect_command(abstract_server)
        results = run_commands(
            sandbox_directory,
            allowed_commands | denied_commands,
            user_id=user_id,
            abi_version=abi_version,
            network=True,
            **variant_options,
        )
    assert {name for name, result in results.items() if result.exit_status == 0} == set(allowed_commands), results
    for name in ("readable/file", "private/file"):
        assert (sandbox_directory / name).read_text() == "text"


def test_granted_unix_socket_is_reachable_with_network_disabled(sandbox_directory, variant_options):
    with (
        create_server(socket.AF_INET, ("127.0.0.1", 0)) as tcp_server,
        create_server(socket.AF_UNIX, str(sandbox_directory / "private/socket")) as unix_server,
    ):
        commands = {"tcp": build_connect_command(tcp_server), "unix": build_connect_command(unix_server)}
        results = run_commands(
            sandbox_directory, commands, network=False, read=[unix_server.getsockname()], **variant_options
        )
    assert (results["tcp"].exit_status, results["unix"].exit_status) == (1, 0), results


def test_shell_recovers_after_process_and_output_limits(sandbox_directory, variant_options):
    duration = generate_sleep_duration()
    commands = {
        "processes": f"for i in $(seq 30); do sleep {duration} & done; wait",
        "output": "yes",
        "daemon": f"(setsid sleep {duration} &); read line; echo detached",
        "next": "printf f; printf i > /dev/stderr; echo ne > /dev/stdout",
    }
    results = run_commands(sandbox_directory, commands, processes=20, **variant_options)
    assert results["processes"].exit_status is None
    assert "sandbox.processes" in results["processes"].exit_description
    assert results["output"].exit_status is None
    assert "32 MiB" in results["output"].exit_description
    assert (results["daemon"].exit_status, results["daemon"].output) == (0, "detached\n")
    assert (results["next"].exit_status, results["next"].output) == (0, "fine\n")
    assert not find_processes(duration)


@pytest.mark.parametrize(
    ("variant_options", "is_enabled"),
    [("bubblewrap", True), ("landlock", True), ("supervisor", True), ("landlock", False)],
    indirect=["variant_options"],
)
def test_killing_the_client_kills_the_process_tree(sandbox_directory, variant_options, is_enabled):
    duration = generate_sleep_duration()
    fifo_path = sandbox_directory / "writable/started"
    os.mkfifo(fifo_path)
    command = f"(setsid bash -c 'trap \"\" TERM HUP; exec 3> started; sleep {duration}' &); sleep {duration}"
    with (
        start_runner(sandbox_directory, {"daemon": command}, enabled=is_enabled, **variant_options) as runner,
        fifo_path.open(),
    ):
        descendants = psutil.Process(runner.pid).children(recursive=True)
        runner.kill()
    _, survivors = psutil.wait_procs(descendants, timeout=60)
    assert len(descendants) >= 4
    assert not [process for process in survivors if process.status() != psutil.STATUS_ZOMBIE]
    assert not find_processes(duration)


@each_backend
async def test_timeout_stops_command_and_returns_partial_output(tmp_path, backend):
    duration = generate_sleep_duration()
    command = f"echo partial; (setsid sleep {duration} &); sleep {duration}"
    async with open_shell(tmp_path, backend) as shell:
        await shell.run_command("true", {}, 120)
        result = await shell.run_command(command, dict(os.environ), 1.5)
        assert (result.exit_status, result.output) == (None, "partial\n")
        assert result.exit_description == "stopped at its time limit of 1.5 s"
        assert not find_processes(duration)


@each_backend
async def test_shell_recovers_after_command_kills_its_parent(tmp_path, backend):
    duration = generate_sleep_duration()
    async with open_shell(tmp_path, backend) as shell:
        await shell.run_command(f"(setsid sleep {duration} &); kill -9 $PPID", dict(os.environ), 120)
        assert (await shell.run_command("echo again", {}, 120)).output == "again\n"
    assert not find_processes(duration)


@each_backend
async def test_pipes_carry_stdin_and_stdout_and_log_captures_stderr(tmp_path, backend):
    command = "echo warning >&2; read text; echo $text$text"
    async with open_shell(tmp_path, backend) as shell, shell.start_command(command, {}, use_pipes=True) as server:
        await server.process.stdin.send(b"ab\n")
        assert await server.process.stdout.receive() == b"abab\n"
        assert await server.process.wait() == 0
        assert server.read_output() == "warning\n"


async def test_sandbox_start_failure_raises_transient_error(tmp_path, monkeypatch):
    skip_if_unavailable(bubblewrap.probe_backend())
    invalid_options = (*mounts._PRIVATE_MOUNT_OPTIONS, "--bind", "/no/such/directory", "/x")
    monkeypatch.setattr(mounts, "_PRIVATE_MOUNT_OPTIONS", invalid_options)
    monkeypatch.setattr(bubblewrap, "probe_backend", lambda: "")
    async with open_shell(tmp_path, "bubblewrap") as shell:
        with pytest.raises(TransientError, match="/no/such/directory"):
            await shell.run_command("true", {}, 120)
