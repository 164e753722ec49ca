"""Runs the embedded nats-server for as long as it has clients.

This standalone script imports only the standard library, so it starts in milliseconds. It outlives the client that
started it. Each client holds a shared lock on `users.lock`, which the kernel releases even if it is killed.
"""

import fcntl
import os
import subprocess
import sys
import threading


def supervise_server(executable: str, directory: str) -> int:
    """Run `executable` in `directory` until no client is left, and return its exit status.

    Return 0 immediately if another server holds the store.
    """
    os.chdir(directory)
    store_lock = os.open("server.lock", os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(store_lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return 0
    # The server inherits the lock, so no second server can open its store even if this process is killed.
    server = subprocess.Popen([executable, "-c", os.path.join(directory, "server.conf")], pass_fds=[store_lock])

    def stop_server_when_unused() -> None:
        fcntl.flock(os.open("users.lock", os.O_RDWR), fcntl.LOCK_EX)
        server.terminate()

    threading.Thread(target=stop_server_when_unused, daemon=True).start()
    return server.wait()


if __name__ == "__main__":
    os._exit(1 if supervise_server(sys.argv[1], sys.argv[2]) else 0)
