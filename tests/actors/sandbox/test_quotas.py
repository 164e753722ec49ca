"""Memory and disk limits, tested with small limits and with programs that allocate a bounded amount."""

import os
import shlex
import uuid
from contextlib import aclosing, asynccontextmanager
from pathlib import Path

import anyio
import psutil
import pytest

from shipfold.actors.host_config import SandboxSettings
from shipfold.actors.sandbox import bubblewrap, landlock, toolchains
from shipfold.actors.sandbox.policy import Policy
from shipfold.actors.sandbox.quotas import DiskQuota, MemoryQuota
from shipfold.actors.sandbox.shell import Shell
from shipfold.events.limits import DEFAULT_DISK_BYTES, MIB
from tests.support.prerequisites import skip_if_unavailable
from tests.support.sandbox_runner import NOBODY_USER_ID, run_commands

ENVIRONMENT = {"PATH": "/usr/bin:/bin"}
MEMORY_ERROR = "more than 100 MiB of memory, in-memory files included; the setting sandbox.memory_mb"
DISK_ERROR = "more than 8 MiB to disk; the setting sandbox.disk_mb"


@pytest.fixture(params=["bubblewrap", "landlock", "none"])
def open_shell(request, tmp_path):
    backends = {"bubblewrap": bubblewrap, "landlock": landlock}
    if request.param in backends:
        skip_if_unavailable(backends[request.param].probe_backend())
    options = {"backend": request.param} if request.param in backends else {"enabled": False}

    @asynccontextmanager
    async def open_with_limits():
        settings = SandboxSettings(memory_mb=100, disk_mb=8, **options)
        with open(tmp_path / "lock", "w") as lock_file:
            policy = Policy(toolchains.SYSTEM_PATHS, (tmp_path,))
            async with aclosing(Shell(settings, policy, tmp_path, lock_file.fileno())) as shell:
                yield shell

    return open_with_limits


def build_python_command(source, sleep_seconds=20):
    program = f"import mmap, os, time\n{source}\ntime.sleep({sleep_seconds})"
    return f"python3 -c {shlex.quote(program)}"


async def assert_stopped(shell, command, expected_error):
    result = await shell.run_command(command, ENVIRONMENT, 60)
    assert result.exit_status is None and expected_error in result.exit_description, result
    assert (await shell.run_command("sleep 0.25", ENVIRONMENT, 60)).exit_status == 0


async def test_memory_limit_stops_command(open_shell):
    async with open_shell() as shell:
        for source in (
            "data = b'x' * (150 << 20)",
            "os.fork(); os.fork(); data = b'x' * (40 << 20)",
            "os.posix_fallocate(os.memfd_create('data'), 0, 150 << 20)",
            "data = mmap.mmap(-1, 150 << 20)\nfor _ in range(150): data.write(bytes(1 << 20))",
        ):
            await assert_stopped(shell, build_python_command(source), MEMORY_ERROR)


async def test_shared_memory_file_counts_as_memory(open_shell):
    path = Path(f"/dev/shm/shipfold-test-{uuid.uuid4()}")
    try:
        async with open_shell() as shell:
            await assert_stopped(
                shell, f"exec 3> {path}; rm {path}; head -c 110M /dev/zero >&3; sleep 20", MEMORY_ERROR
            )
            await assert_stopped(shell, f"head -c 110M /dev/zero > {path}", MEMORY_ERROR)
    finally:
        path.unlink(missing_ok=True)


async def test_reserved_and_shared_pages_do_not_count(open_shell):
    source = "space = mmap.mmap(-1, 1 << 30, mmap.MAP_PRIVATE); data = b'x' * (30 << 20); os.fork(); os.fork()"
    async with open_shell() as shell:
        assert (await shell.run_command(build_python_command(source, 0.5), ENVIRONMENT, 60)).exit_status == 0


@pytest.mark.parametrize(
    "command",
    [
        "head -c 20M /dev/zero > data; sleep 20",
        "mkdir data; cd data; seq 4000 | xargs touch; sleep 20",
        "exec 3> data; rm data; head -c 20M /dev/zero >&3; sleep 20",
    ],
    ids=["large file", "empty files", "deleted open file"],
)
async def test_disk_limit_stops_command(open_shell, command):
    async with open_shell() as shell:
        await assert_stopped(shell, command, DISK_ERROR)


async def test_disk_limit_accumulates_over_commands_and_allows_cleanup(open_shell, tmp_path):
    (tmp_path / "existing").write_bytes(bytes(20 * MIB))
    await anyio.sleep(0.05)  # Longer than the resolution of file timestamps.
    async with open_shell() as shell:
        assert (
            await shell.run_command("head -c 6M /dev/zero > first; truncate -s 1G sparse", ENVIRONMENT, 60)
        ).exit_status == 0
        await assert_stopped(shell, "head -c 20M /dev/zero > second", DISK_ERROR)
        assert (
            await shell.run_command("rm second; head -c 1M /dev/zero > third", ENVIRONMENT, 60)
        ).exit_status == 0


async def test_background_command_is_stopped(open_shell):
    command = build_python_command("data = b'x' * (150 << 20)")
    async with open_shell() as shell, shell.start_command(command, ENVIRONMENT) as running_command:
        await running_command.process.wait()
        assert MEMORY_ERROR in running_command.describe_exit()


def test_default_limits_follow_machine_capacity(tmp_path):
    settings = SandboxSettings()
    assert MemoryQuota(settings.memory_mb, 0).limit_bytes == psutil.virtual_memory().total // 2
    assert 0 < DiskQuota(settings.disk_mb, [tmp_path]).limit_bytes <= DEFAULT_DISK_BYTES


def test_limits_apply_to_an_unprivileged_user(sandbox_directory, variant_options):
    path = f"/dev/shm/shipfold-test-{uuid.uuid4()}"
    commands = {
        "heap": build_python_command("data = b'x' * (150 << 20)"),
        "deleted file": "exec 3> data; rm data; head -c 20M /dev/zero >&3; sleep 20",
        "shared memory": f"exec 3> {path}; rm {path}; head -c 110M /dev/zero >&3; sleep 20",
    }
    user_id = os.geteuid() or NOBODY_USER_ID
    results = run_commands(
        sandbox_directory, commands, user_id=user_id, memory_mb=100, disk_mb=8, **variant_options
    )
    expected_errors = {"heap": MEMORY_ERROR, "deleted file": DISK_ERROR, "shared memory": MEMORY_ERROR}
    for name, result in results.items():
        assert result.exit_status is None and expected_errors.pop(name) in result.exit_description, results
    assert not expected_errors
