"""The supervisor behind `up` and `down`, which keeps NATS and one process per role running."""

import fcntl
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import anyio
import msgspec
import psutil

from shipfold.actors.concurrency import run_until
from shipfold.events.errors import InvalidInputError
from shipfold.events.value_objects import ROLES
from shipfold.ops.paths import get_home_directory
from shipfold.ops.processes.signals import wait_for_termination_signal
from shipfold.ops.terminal import print_progress
lazy from shipfold.ops import bootstrap

# -E and -P prevent a file in the user's repository from shadowing a module.
SHIPFOLD_COMMAND = (sys.executable, "-E", "-P", "-m", "shipfold")
STOP_TIMEOUT_SECONDS = 10
MIN_RESTART_DELAY_SECONDS = 0.1
MAX_RESTART_DELAY_SECONDS = 30
_STOP_POLL_SECONDS = 0.02


class SupervisorInfo(msgspec.Struct):
    """The content of the supervisor's lock file."""

    pid: int  # Also the id of the process group that contains the actors.
    pool: str
    flags: list[str]

    @property
    def is_alive(self) -> bool:
        try:
            return psutil.Process(self.pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False


def get_log_path() -> Path:
    """Return the path of the file that receives the output of a detached supervisor and its actors."""
    return get_home_directory() / "up.log"


def find_supervisor() -> SupervisorInfo | None:
    """Return the supervisor's details while it or any of its actors holds the lock, and otherwise None."""
    with _get_lock_path().open("a+") as lock_file:
        try:
            fcntl.flock(lock_file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            lock_file.seek(0)
            with suppress(ValueError):  # The supervisor has the lock but has not written the file yet.
                return msgspec.json.decode(lock_file.read(), type=SupervisorInfo)
    return None


def spawn_detached(arguments: Sequence[str], log_path: Path) -> subprocess.Popen[bytes]:
    """Start shipfold with `arguments` in a new session, with its output appended to `log_path`."""
    with log_path.open("ab") as log_file:
        return subprocess.Popen(
            [*SHIPFOLD_COMMAND, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=log_file,
            stderr=log_file,
            start_new_session=True,
        )


async def supervise_actors(pool: str, actor_flags: list[str]) -> None:
    """Run one `shipfold actor` process per role with `actor_flags`, until SIGINT or SIGTERM.

    Raises InvalidInputError if another supervisor holds the lock.
    """
    with _get_lock_path().open("a+") as lock_file:
        try:
            fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InvalidInputError("the actors are already running: `shipfold down` stops them") from None
        with suppress(PermissionError):  # A session leader is already a process group leader.
            os.setpgid(0, 0)
        lock_file.truncate(0)
        info = SupervisorInfo(os.getpid(), pool, actor_flags)
        print(msgspec.json.encode(info).decode(), file=lock_file, flush=True)

        async def supervise_all_roles() -> None:
            async with anyio.create_task_group() as task_group:
                for role in ROLES:
                    task_group.start_soon(_supervise_role, role, actor_flags, lock_file.fileno())

        async with bootstrap.open_bus():
            await run_until(supervise_all_roles(), until=wait_for_termination_signal())


def stop_supervisor() -> bool:
    """Stop the supervisor's process group with SIGTERM, then SIGKILL. Return whether it was running."""
    info = find_supervisor()
    if info is None:
        return False
    for signal_number in (signal.SIGTERM, signal.SIGKILL):
        if not find_supervisor():
            break
        with suppress(ProcessLookupError):
            os.killpg(info.pid, signal_number)
        deadline = time.monotonic() + STOP_TIMEOUT_SECONDS
        while find_supervisor() and time.monotonic() < deadline:
            time.sleep(_STOP_POLL_SECONDS)
    return True


def _get_lock_path() -> Path:
    return get_home_directory() / "up.lock"


async def _supervise_role(role: str, actor_flags: list[str], lock_fd: int) -> None:
    """Run the actor for `role` until cancelled, restarting it with exponential backoff. It inherits `lock_fd`."""
    command = [*SHIPFOLD_COMMAND, "actor", role, *actor_flags]
    delay_seconds = MIN_RESTART_DELAY_SECONDS
    while True:
        start_time = time.monotonic()
        process = await anyio.open_process(command, stdin=None, stdout=None, stderr=None, pass_fds=[lock_fd])
        async with process:
            try:
                exit_status = await process.wait()
                print_progress(f"the {role} exited with status {exit_status}; restarting it")
            finally:
                if process.returncode is None:
                    process.terminate()
                    with anyio.move_on_after(STOP_TIMEOUT_SECONDS / 2, shield=True):
                        await process.wait()
        if time.monotonic() - start_time > MAX_RESTART_DELAY_SECONDS:
            delay_seconds = MIN_RESTART_DELAY_SECONDS
        else:
            delay_seconds = min(delay_seconds * 2, MAX_RESTART_DELAY_SECONDS)
        await anyio.sleep(delay_seconds)
