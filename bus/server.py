"""The embedded nats-server: one per SHIPFOLD_HOME, listening on loopback, shared by all of its processes."""

import fcntl
import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from shipfold.bus.atomic_write import write_text_atomically
from shipfold.bus.jetstream import UNRESPONSIVE_SECONDS
from shipfold.events.errors import BusUnavailableError, ShipfoldError

START_TIMEOUT_SECONDS = 60
STOP_TIMEOUT_SECONDS = 10
MIN_FREE_BYTES = 2 << 20  # A disk with less free space is reported as full.
POLL_INTERVAL_SECONDS = 0.003  # The server's only readiness signal is the creation of its ports file.


def find_server_executable(name: str = "") -> str:
    """Return the path of `name`, by default nats-server, from Python's script directories or PATH.

    Raise ShipfoldError if it is not found.
    """
    name = name or "nats-server"
    schemes = (sysconfig.get_default_scheme(), sysconfig.get_preferred_scheme("user"))
    script_directories = [sysconfig.get_path("scripts", scheme) for scheme in schemes]
    if executable := shutil.which(name, path=os.pathsep.join([*script_directories, os.environ["PATH"]])):
        return executable
    raise ShipfoldError(f"{name} was not found: install it, or set NATS_URL to a running server")


@contextmanager
def _open_lock_file(path: Path) -> Iterator[int]:
    """Yield a descriptor for `path`. Closing it on exit releases any lock acquired through it."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _try_exclusive_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


class EmbeddedServer:
    """Starts and stops the server whose store, configuration and lock files are in `directory`.

    The methods block briefly. Call them in a worker thread wherever blocking could delay a heartbeat.
    """

    def __init__(self, directory: Path, executable: str = "") -> None:
        self.directory = directory
        self._executable = executable
        self._supervisor: subprocess.Popen[bytes] | None = None

    @contextmanager
    def hold_client_lock(self) -> Iterator[None]:
        """Register this process as a client. On exit, stop the server if no other client remains."""
        self.directory.mkdir(parents=True, exist_ok=True, mode=0o700)
        with _open_lock_file(self.directory / "users.lock") as client_lock:
            fcntl.flock(client_lock, fcntl.LOCK_SH)
            try:
                yield
            finally:
                if _try_exclusive_lock(client_lock):
                    self._stop_server()

    def ensure_running(self) -> str:
        """Start the server unless it is running, and return its URL, including the token.

        Raise BusUnavailableError if it exits with an error or is not ready within START_TIMEOUT_SECONDS.
        """
        with _open_lock_file(self.directory / "start.lock") as start_lock:
            fcntl.flock(start_lock, fcntl.LOCK_EX)
            deadline = time.monotonic() + START_TIMEOUT_SECONDS
            supervisor: subprocess.Popen[bytes] | None = None
            while not (self._is_running() and self.find_pid()):
                if time.monotonic() > deadline or (supervisor and supervisor.poll()):
                    raise BusUnavailableError(self._describe_start_failure())
                is_starting = supervisor is not None and supervisor.poll() is None
                if not is_starting and not self._is_running():
                    supervisor = self._supervisor = self._spawn_supervisor()
                time.sleep(POLL_INTERVAL_SECONDS)
            config = json.loads((self.directory / "server.conf").read_bytes())
        return f"nats://{config['authorization']['token']}@{config['listen']}"

    def restart_if_unresponsive(self) -> str:
        """Kill a server that has stopped responding, so that the reconnecting clients restart it.

        After one failed write, the server stores nothing until it restarts. If the disk is still full, return an
        error message instead of killing it; otherwise return "".
        """
        if disk_error := self._check_disk_space():
            return disk_error
        for ports_file in self.directory.glob("*.ports"):
            with suppress(OSError):
                # Every client of an unresponsive server calls this, and later calls must not kill its replacement.
                uptime_seconds = time.time() - ports_file.stat().st_mtime
                if uptime_seconds > UNRESPONSIVE_SECONDS and self._is_running() and (pid := self.find_pid()):
                    os.kill(pid, signal.SIGKILL)
        return ""

    def find_pid(self) -> int | None:
        """Return the process id in the name of the server's ports file, or None if there is no such file."""
        ports_file = next(self.directory.glob("*.ports"), None)
        return int(ports_file.stem.rpartition("_")[2]) if ports_file else None

    def _check_disk_space(self) -> str:
        """Return an error message if less than MIN_FREE_BYTES is free, otherwise an empty string."""
        if shutil.disk_usage(self.directory).free < MIN_FREE_BYTES:
            return f"the disk that contains {self.directory} is full: free some space"
        return ""

    def _describe_start_failure(self) -> str:
        if disk_error := self._check_disk_space():
            return disk_error
        log_path = self.directory / "server.log"
        last_line = log_path.read_text(errors="replace").strip().rpartition("\n")[2]
        return f"nats-server did not start ({last_line}): see {log_path}"

    def _is_running(self) -> bool:
        with _open_lock_file(self.directory / "server.lock") as store_lock:
            return not _try_exclusive_lock(store_lock)

    def _spawn_supervisor(self) -> subprocess.Popen[bytes]:
        """Start server_supervisor.py in a new session, with its output in server.log."""
        for stale_ports_file in self.directory.glob("*.ports"):
            stale_ports_file.unlink()
        self._write_config()
        command = [sys.executable, "-I", "-S", str(Path(__file__).with_name("server_supervisor.py"))]
        with (self.directory / "server.log").open("wb") as log_file:
            return subprocess.Popen(
                [*command, find_server_executable(self._executable), str(self.directory)],
                stdin=subprocess.DEVNULL,
                stdout=log_file,
                stderr=log_file,
                env={},
                start_new_session=True,
            )

    def _write_config(self) -> None:
        """Write server.conf, reusing the previous token and, unless it is in use, the previous port."""
        config_path = self.directory / "server.conf"
        previous_config = json.loads(config_path.read_bytes()) if config_path.exists() else {}
        previous_port = int(previous_config.get("listen", ":0").rpartition(":")[2])
        config = {
            "listen": f"127.0.0.1:{_find_free_port(previous_port)}",
            "authorization": previous_config.get("authorization") or {"token": "s" + secrets.token_hex(20)},
            "ports_file_dir": ".",
            "jetstream": {"store_dir": "store", "sync_interval": "always", "max_file_store": 1 << 50},
        }
        if config != previous_config:
            write_text_atomically(config_path, json.dumps(config, indent=1))

    def _stop_server(self) -> None:
        """Terminate the server and wait for up to STOP_TIMEOUT_SECONDS.

        The supervisor would also terminate it, but the last client should not exit while the server is running.
        """
        if self._is_running() and (pid := self.find_pid()):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGTERM)
            deadline = time.monotonic() + STOP_TIMEOUT_SECONDS
            while self._is_running() and time.monotonic() < deadline:
                time.sleep(POLL_INTERVAL_SECONDS)
        if self._supervisor:
            self._supervisor.poll()


def _find_free_port(preferred_port: int) -> int:
    """Return `preferred_port` if it is nonzero and free on loopback, otherwise any free port."""
    with socket.socket() as probe_socket:
        probe_socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe_socket.bind(("127.0.0.1", preferred_port))
        except OSError:
            probe_socket.bind(("127.0.0.1", 0))
        return int(probe_socket.getsockname()[1])
