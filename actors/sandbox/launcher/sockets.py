"""Emulates a private loopback interface by creating, binding and connecting sockets on the commands' behalf.

A listener gets a free port of the host's loopback, whatever address it requested, and connections to the
requested address are redirected there. So sandboxes never compete for a port, with one another or with the user.

The supervisor creates each socket and keeps a duplicate until it listens or connects. pidfd_getfd would be
simpler, but Docker's default seccomp profile refuses it.
"""

import errno
import os
import socket
import struct
import threading

from . import addresses
from .files import READ_ACCESS, require_access
from .kernel import AT_FDCWD, call_kernel, create_error
from .notification import Notification, get_inode

SOCKET_CALLS = ("bind", "listen", "connect", "getsockname")
# The supervisor is not notified when a command closes a socket, so the oldest duplicates are discarded.
MAX_PENDING_SOCKETS = 512
_SOCKET_TYPE_MASK = 0xF
_SOCKADDR_SIZE_MAX = 128


class SocketBroker:
    """Handles `socket` and SOCKET_CALLS so that commands can reach only the sandbox's own listeners."""

    def __init__(self, rules: dict[str, int], *, is_connect_restricted: bool) -> None:
        """`is_connect_restricted` means that Landlock checks every `connect` that the kernel executes."""
        self._rules = rules
        self._is_connect_restricted = is_connect_restricted
        self._pending: dict[tuple[int, int], socket.socket] = {}  # By inode, as are the next two.
        self._bound_addresses: dict[tuple[int, int], tuple[bytes, int]] = {}  # What getsockname reports.
        self._listening: set[tuple[int, int]] = set()
        # By alias and port, the host's port and the cookie of each listener, newest first.
        self._listeners: dict[tuple[bytes, int], list[tuple[int, bytes]]] = {}

    def handle_call(self, call: Notification) -> None:
        if call.name == "socket":
            self._create_socket(call)
            return
        inode = call.get_inode(call.get_int(0))
        match call.name:
            case "bind":
                self._bind_socket(call, inode)
            case "listen":
                self._start_listening(call, inode)
            case "connect":
                self._connect_socket(call, inode)
            case "getsockname":
                self._report_address(call, inode)

    def _create_socket(self, call: Notification) -> None:
        """Create the requested socket, restricted to the loopback device, and retain a duplicate."""
        family = call.get_int(0)
        flags = call.get_int(1)
        endpoint = socket.socket(family, flags & _SOCKET_TYPE_MASK, call.get_int(2))
        os.set_blocking(endpoint.fileno(), not flags & socket.SOCK_NONBLOCK)
        if family != socket.AF_UNIX:
            # Keeps a wildcard listener off the other interfaces. Only CAP_NET_RAW can undo it.
            endpoint.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
        call.send_descriptor(endpoint.fileno(), flags & os.O_CLOEXEC)
        self._retain_socket(endpoint)

    def _retain_socket(self, endpoint: socket.socket) -> None:
        self._pending[get_inode(endpoint.fileno())] = endpoint
        for inode in list(self._pending)[:-MAX_PENDING_SOCKETS]:
            self._pending.pop(inode, None)

    def _bind_socket(self, call: Notification, inode: tuple[int, int]) -> None:
        """Bind a TCP socket to a free port of the host, and record the address that `call` requested."""
        endpoint = self._pending.get(inode)
        if not endpoint or endpoint.family == socket.AF_UNIX:
            # Landlock checks the path. A TCP socket that is substituted meanwhile is refused by `listen`.
            call.continue_call()
            return
        host, port = addresses.decode_address(endpoint.family, _read_sockaddr(call))
        shares_port = endpoint.getsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT)
        if port and not shares_port and self._find_destination(host, port):
            raise create_error(errno.EADDRINUSE)
        loopback_host, alias = addresses.map_to_loopback(host)
        sockaddr = addresses.encode_address(loopback_host if alias else host, 0)
        call_kernel("bind", endpoint.fileno(), sockaddr, len(sockaddr))
        self._bound_addresses[inode] = host, port or endpoint.getsockname()[1]
        call.send_result()

    def _start_listening(self, call: Notification, inode: tuple[int, int]) -> None:
        """Listen on the socket `inode`, and register it as the destination for its requested address."""
        if not (endpoint := self._pending.get(inode)):
            if self._is_connect_restricted:
                call.continue_call()
            else:
                call.send_result(0 if inode in self._listening else errno.EINVAL)
            return
        name = endpoint.getsockname()
        is_tcp = endpoint.family != socket.AF_UNIX
        is_abstract = isinstance(name, bytes)
        if is_abstract or (is_tcp and name[1] and inode not in self._bound_addresses):
            raise create_error()  # The name is one of the host's, which the user's programs may connect to.
        endpoint.listen(call.get_int(1))
        if is_tcp:
            host_port = endpoint.getsockname()[1]
            host, port = self._bound_addresses.get(inode, (bytes(4), host_port))
            _, alias = addresses.map_to_loopback(host)
            for key in {(alias, port), (b"", host_port)}:  # getpeername reports the second to a client.
                self._listeners.setdefault(key, []).insert(0, (host_port, addresses.get_cookie(endpoint)))
        self._listening.add(inode)
        self._pending.pop(inode, None)
        endpoint.close()
        call.send_result()

    def _connect_socket(self, call: Notification, inode: tuple[int, int]) -> None:
        """Connect the socket `inode` in a new thread, or answer at once if no duplicate of it is retained."""
        sockaddr = _read_sockaddr(call)
        if endpoint := self._pending.pop(inode, None):
            # A blocking connect waits while the listener's backlog is full, and must not delay other calls.
            threading.Thread(target=self._complete_connect, args=(call, endpoint, sockaddr), daemon=True).start()
            return
        is_tcp = addresses.get_family(sockaddr) in (socket.AF_INET, socket.AF_INET6)
        if self._is_connect_restricted and not is_tcp:
            call.continue_call()
        else:
            call.send_result(errno.EISCONN)

    def _complete_connect(self, call: Notification, endpoint: socket.socket, sockaddr: bytes) -> None:
        """Connect `endpoint` to `sockaddr`, and answer `call` with the result."""
        try:
            if endpoint.family == socket.AF_UNIX:
                self._connect_unix(call, endpoint, sockaddr)
            else:
                self._connect_tcp(endpoint, sockaddr)
            error_number = 0
        except OSError as error:
            error_number = error.errno or errno.EIO
        if error_number in (0, errno.EINPROGRESS):
            endpoint.close()
        else:
            self._retain_socket(endpoint)  # The command may retry with the same socket.
        call.send_result(error_number)

    def _connect_unix(self, call: Notification, endpoint: socket.socket, sockaddr: bytes) -> None:
        if not (path := sockaddr[2:].partition(b"\0")[0]):
            raise create_error()  # An abstract name.
        with call.open_path(AT_FDCWD, path) as file:
            require_access(self._rules, file, READ_ACCESS)
            endpoint.connect(f"/proc/self/fd/{file}")

    def _connect_tcp(self, endpoint: socket.socket, sockaddr: bytes) -> None:
        host, port = addresses.decode_address(endpoint.family, sockaddr)
        if not (destination := self._find_destination(host, port)):
            _, alias = addresses.map_to_loopback(host)
            raise create_error(errno.ENETUNREACH if alias else errno.ECONNREFUSED)
        call_kernel("connect", endpoint.fileno(), destination, len(destination))

    def _find_destination(self, host: bytes, port: int) -> bytes | None:
        """Return the host's address of the sandbox's listener on `host` and `port`, if it has one."""
        loopback_host, alias = addresses.map_to_loopback(host)
        for host_port, cookie in tuple(self._listeners.get((alias, port), ())):
            if addresses.find_listener_cookie(loopback_host, host_port) == cookie:
                return addresses.encode_address(loopback_host, host_port)
        return None

    def _report_address(self, call: Notification, inode: tuple[int, int]) -> None:
        """Answer getsockname with the requested address instead of the host's."""
        if inode not in self._bound_addresses:
            call.continue_call()
            return
        sockaddr = addresses.encode_address(*self._bound_addresses[inode])
        _, buffer_address, size_address, *_ = call.arguments
        (capacity,) = struct.unpack("=I", call.read_bytes(size_address, 4))
        call.write_bytes(buffer_address, sockaddr[:capacity])
        call.write_bytes(size_address, struct.pack("=I", len(sockaddr)))
        call.send_result()


def _read_sockaddr(call: Notification) -> bytes:
    if not 0 <= call.get_int(2) <= _SOCKADDR_SIZE_MAX:
        raise create_error(errno.EINVAL)
    return call.read_bytes(call.arguments[1], call.get_int(2))
