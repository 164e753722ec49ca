"""Runs inside a sandbox. Attempts a group of operations, and prints their error names or "ok" as JSON."""

import ctypes
import errno
import fcntl
import json
import os
import resource
import socket
import struct
import sys
import threading
from contextlib import suppress

libc = ctypes.CDLL(None, use_errno=True)


def check_result(result):
    if result < 0:
        raise OSError(ctypes.get_errno(), "")


def list_metadata_operations(path):
    os.symlink(path, link := f"link-{os.getpid()}")
    return {
        "chmod": lambda: os.chmod(path, 0o750),
        "chmod by symlink": lambda: os.chmod(link, 0o750),
        "chmod by /proc": lambda: os.chmod(f"/proc/self/fd/{os.open(path, os.O_PATH)}", 0o750),
        "fchmod": lambda: os.chmod(os.open(path, os.O_RDONLY), 0o750),
        "fchmodat": lambda: os.chmod(os.path.basename(path), 0o750, dir_fd=open_parent(path)),
        "chown": lambda: os.chown(path, os.getuid(), -1),
        "lchown": lambda: os.lchown(path, os.getuid(), -1),
        "fchown": lambda: os.chown(os.open(path, os.O_RDONLY), os.getuid(), -1),
        "setxattr": lambda: os.setxattr(path, "user.removed", b"value"),
        "fsetxattr": lambda: os.setxattr(os.open(path, os.O_RDONLY), "user.kept", b"value"),
        "removexattr": lambda: os.removexattr(path, "user.removed"),
        "futimens": lambda: os.utime(os.open(path, os.O_RDONLY)),
        "utimensat": lambda: os.utime(path, ns=(1, 2)),
    }


def open_parent(path):
    return os.open(os.path.dirname(path), os.O_PATH)


def list_symlink_operations(path):
    """Changes to a symlink itself, which must not reach its target."""
    os.symlink(path, "symlink")
    return {
        "lutimes": lambda: os.utime("symlink", ns=(3, 4), follow_symlinks=False),
        "lchown": lambda: os.lchown("symlink", os.getuid(), -1),
        "chattr": lambda: fcntl.ioctl(os.open(path, os.O_RDONLY), 0x40086602, struct.pack("l", 0x80040)),
    }


def list_race_operations(path):
    """Calls chmod while another thread alternates the operand between a writable file and `path`."""
    open("writable", "w").close()
    operand, finished = ctypes.create_string_buffer(4096), threading.Event()

    def alternate_operand():
        while not finished.is_set():
            for target in ("writable", path):
                os.symlink(target, "next")
                os.rename("next", "current")
                for value in (target, "current"):
                    ctypes.memmove(operand, f"{value}\0".encode(), len(value) + 1)

    def repeat_chmod():
        thread = threading.Thread(target=alternate_operand)
        thread.start()
        results = set()
        for attempt in range(100_000):
            results.add(libc.chmod(operand, 0o777))
            if attempt >= 1500 and len(results) == 2:
                break
        finished.set()
        thread.join()
        assert results == {0, -1}

    return {"race": repeat_chmod}


def list_host_operations(port):
    address = ("127.0.0.1", int(port))
    io_uring_parameters = ctypes.create_string_buffer(120)
    return {
        "tcp": lambda: socket.socket().connect(address),
        "wildcard": lambda: socket.socket().connect(("0.0.0.0", address[1])),
        "mapped": lambda: socket.socket(socket.AF_INET6).connect(("::ffff:127.0.0.1", address[1])),
        "fast open": lambda: socket.socket().sendto(b"x", socket.MSG_FASTOPEN, address),
        "mptcp": lambda: socket.socket(proto=262).connect(address),
        "udp": lambda: send_datagram(address),
        "raw": lambda: socket.socket(type=socket.SOCK_RAW, proto=socket.IPPROTO_TCP),
        "io_uring": lambda: check_result(libc.syscall(425, 1, io_uring_parameters)),
        "after its own server": lambda: connect_after_close(address),
        "beside its own server": lambda: connect_beside_server(address),
    }


def send_datagram(address):
    client = socket.socket(type=socket.SOCK_DGRAM)
    client.settimeout(10)
    client.connect(address)
    client.send(b"x")
    client.recv(1)


def connect_after_close(address):
    socket.create_server(address).close()
    socket.socket().connect(address)


def connect_beside_server(address):
    with socket.create_server(("127.0.0.2", address[1])):
        socket.socket().connect(address)


def list_server_operations(port):
    port = int(port)
    return {
        "free port": lambda: exchange_data(socket.create_server(("127.0.0.1", 0))),
        "the host's port": lambda: exchange_data(socket.create_server(("127.0.0.1", port)), port),
        "wildcard": lambda: exchange_data(socket.create_server(("", port)), port),
        "dual stack": lambda: exchange_data(
            socket.create_server(("::", port), family=socket.AF_INET6, dualstack_ipv6=True), port
        ),
        "unix": exchange_unix_data,
        "port in use": lambda: [socket.create_server(("127.0.0.1", port)) for _ in range(2)],
        "many unused sockets": lambda: [socket.socket().close() for _ in range(1500)],
    }


def exchange_data(server, expected_port=None):
    port = server.getsockname()[1]
    assert port == (expected_port or port)
    with server, socket.create_connection(("127.0.0.1", port), timeout=30) as client, server.accept()[0] as peer:
        client.sendall(b"ping")
        assert peer.recv(4) == b"ping"


def exchange_unix_data():
    with socket.socket(socket.AF_UNIX) as server, socket.socket(socket.AF_UNIX) as client:
        server.bind("server.sock")
        server.listen()
        client.connect("server.sock")
        client.sendall(b"ping")
        assert server.accept()[0].recv(4) == b"ping"


def list_process_operations(pid):
    if not (child_pid := os.fork()):
        with suppress(OSError):
            os.read(os.pipe()[0], 1)
    return {
        "kill": lambda: os.kill(int(pid), 0),
        "killpg": lambda: os.killpg(int(pid), 0),
        "prlimit": lambda: resource.prlimit(int(pid), resource.RLIMIT_CORE, (0, 0)),
        "kill its child": lambda: os.kill(child_pid, 9),
    }


def list_ipc_operations(key_and_id):
    key, host_id = map(int, key_and_id.split(":"))
    status, create_exclusively = ctypes.create_string_buffer(256), 0o3600

    def create_and_find():
        check_result(segment_id := libc.shmget(key, 4096, create_exclusively))
        assert libc.shmget(key, 0, 0) == segment_id
        check_result(libc.shmctl(segment_id, 2, status))
        check_result(libc.shmctl(segment_id, 0, None))

    return {
        "find the host's": lambda: check_result(libc.shmget(key, 0, 0)),
        "remove the host's": lambda: check_result(libc.shmctl(host_id, 0, None)),
        "own memory": create_and_find,
        "own semaphore": lambda: check_result(libc.semctl(libc.semget(key, 1, create_exclusively), 0, 12)),
        "own queue": lambda: check_result(libc.msgctl(libc.msgget(key, create_exclusively), 2, status)),
    }


def attempt_operation(operation):
    try:
        operation()
    except OSError as error:
        return errno.errorcode.get(error.errno, "timeout")
    return "ok"


if __name__ == "__main__":
    operations = globals()[f"list_{sys.argv[1]}_operations"](sys.argv[2])
    print(json.dumps({name: attempt_operation(operation) for name, operation in operations.items()}))
