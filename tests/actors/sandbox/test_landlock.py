"""Both variants of the Landlock backend, as root and as a user, against the test's own files and servers."""

import json
import os
import secrets
import select
import shutil
import socket
import subprocess
import sys
from functools import partial

import pytest

from shipfold.actors.sandbox import bubblewrap, landlock
from tests.support import isolation_probe
from tests.support.prerequisites import skip_if_unavailable
from tests.support.sandbox_runner import change_owner, get_runner_error, restrict_process, run_commands

pytestmark = pytest.mark.usefixtures("landlock_support")

OFFLINE_OPTIONS = {"backend": "landlock", "network": False}
VARIANTS = {
    "namespaces": {"restriction": "", "abi_version": 0},
    "container": {"restriction": "container", "abi_version": 0},
    "ubuntu-24.04": {"restriction": "apparmor", "abi_version": 4},
}


@pytest.fixture(params=VARIANTS)
def run_probes(request, sandbox_directory, user_id):
    """Return a function that runs `isolation_probe` once for each keyword argument, and returns its outcomes."""
    variant = VARIANTS[request.param]
    uses_namespaces = not variant["restriction"]
    if uses_namespaces:
        skip_if_unavailable(bubblewrap.probe_backend())  # It shows that the kernel allows namespaces.
    shutil.copy(isolation_probe.__file__, sandbox_directory / "readable/probe.py")
    change_owner(sandbox_directory, user_id)

    def run_probes(**arguments):
        commands = {name: f"python3 -IS ../readable/probe.py {argument}" for name, argument in arguments.items()}
        commands["variant"] = "test $(readlink /proc/self/ns/mnt) != " + repr(os.readlink("/proc/self/ns/mnt"))
        results = run_commands(sandbox_directory, commands, user_id=user_id, **variant, **OFFLINE_OPTIONS)
        assert (results.pop("variant").exit_status == 0) == uses_namespaces
        assert all(result.exit_status == 0 for result in results.values()), results
        return {name: json.loads(result.output) for name, result in results.items()}

    return run_probes


def list_successes(outcomes):
    return [name for name, outcome in outcomes.items() if outcome == "ok"]


def test_metadata_changes_only_under_writable_paths(sandbox_directory, run_probes):
    writable, readable, private = (
        sandbox_directory / name / "file" for name in ("writable", "readable", "private")
    )
    change_times = [path.stat().st_ctime_ns for path in (readable, private)]
    results = run_probes(
        writable=f"metadata {writable}",
        readable=f"metadata {readable}",
        private=f"metadata {private}",
        symlink=f"symlink {readable}",
        race=f"race {private}",
    )
    assert set(results["writable"].values()) == {"ok"}, results
    assert list_successes(results["readable"]) == list_successes(results["private"]) == []
    assert list_successes(results["symlink"]) == ["lutimes", "lchown"]
    assert [path.stat().st_ctime_ns for path in (readable, private)] == change_times
    assert (writable.stat().st_mode & 0o777, writable.stat().st_mtime_ns) == (0o750, 2)
    assert {name: os.getxattr(writable, name) for name in os.listxattr(writable) if name.startswith("user.")} == {
        "user.kept": b"value"
    }
    assert (sandbox_directory / "writable/symlink").lstat().st_mtime_ns == 4


def test_commands_reach_sandbox_servers_but_not_host_servers(run_probes):
    with socket.create_server(("127.0.0.1", 0)) as server, socket.socket(type=socket.SOCK_DGRAM) as udp_server:
        udp_server.bind(server.getsockname())
        port = server.getsockname()[1]
        results = run_probes(host=f"host {port}", sandbox=f"server {port}")
        assert select.select([server, udp_server], [], [], 0)[0] == []
    assert list_successes(results["host"]) == []
    assert results["host"]["after its own server"] == results["host"]["beside its own server"] == "ECONNREFUSED"
    assert results["sandbox"].pop("port in use") == "EADDRINUSE"
    assert set(results["sandbox"].values()) == {"ok"}, results


def test_commands_signal_only_sandbox_processes(run_probes, user_id):
    with subprocess.Popen(
        ["cat"], stdin=subprocess.PIPE, user=user_id, group=user_id, process_group=0
    ) as host_process:
        results = run_probes(process=f"process {host_process.pid}")
    assert list_successes(results["process"]) == ["kill its child"]


def test_system_v_ipc_objects_are_private(run_probes):
    key = 1 + secrets.randbelow(2**30)
    isolation_probe.check_result(host_id := isolation_probe.libc.shmget(key, 4096, 0o3666))
    try:
        results = run_probes(ipc=f"ipc {key}:{host_id}")
    finally:
        removal_status = isolation_probe.libc.shmctl(host_id, 0, None)
    assert list_successes(results["ipc"]) == ["own memory", "own semaphore", "own queue"]
    assert removal_status == 0


def test_children_that_exit_during_cleanup_do_not_fail_the_sandbox(sandbox_directory):
    commands = dict.fromkeys("abcde", "for index in $(seq 60); do setsid sleep 600 & done")
    results = run_commands(sandbox_directory, commands, **VARIANTS["ubuntu-24.04"], **OFFLINE_OPTIONS)
    assert [result.exit_status for result in results.values()] == [0] * 5


def test_granting_a_unix_socket_exposes_no_other_socket(sandbox_directory):
    with socket.socket(socket.AF_UNIX) as granted_server, socket.socket(socket.AF_UNIX) as denied_server:
        commands = {}
        for name, server in (("granted", granted_server), ("denied", denied_server)):
            path = str(sandbox_directory / "private" / name)
            server.bind(path)
            server.listen()
            commands[name] = f"python3 -ISc \"import socket; socket.socket(socket.AF_UNIX).connect('{path}')\""
        options = {
            "backend": "landlock",
            "restriction": "container",
            "abi_version": 4,
            "read": [granted_server.getsockname()],
        }
        results = run_commands(sandbox_directory, commands, network=False, **options)
        shared_network_error = get_runner_error(sandbox_directory, commands, network=True, **options)
    assert {name: result.exit_status for name, result in results.items()} == {"granted": 0, "denied": 1}
    assert "exposes every Unix socket" in shared_network_error


@pytest.mark.parametrize(
    ("restriction", "abi_version", "expected_hint"), [("container", 1, "lsm="), ("no-seccomp", 0, "ptrace_scope")]
)
def test_unusable_backend_is_not_selected(sandbox_directory, restriction, abi_version, expected_hint):
    error_output = get_runner_error(
        sandbox_directory,
        {"touch": ": > started"},
        restriction=restriction,
        abi_version=abi_version,
        network=False,
    )
    assert "no sandbox is available" in error_output
    assert expected_hint in error_output
    assert not (sandbox_directory / "writable/started").exists()


@pytest.mark.parametrize(("restriction", "variant"), [("", "namespaces"), ("container", "a supervisor")])
def test_doctor_reports_backend_variant(restriction, variant):
    skip_if_unavailable(landlock.probe_backend() if restriction else bubblewrap.probe_backend())
    command = [sys.executable, "-m", "shipfold", "doctor", "--set", "sandbox.backend=landlock"]
    result = subprocess.run(
        [*command, "--set", "chromium=/no/such/browser"],
        preexec_fn=partial(restrict_process, restriction) if restriction else None,
        capture_output=True,
        text=True,
    )
    assert f"landlock with {variant}, with the network restricted" in " ".join(result.stdout.split())
