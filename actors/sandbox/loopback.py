"""Opens sockets on a sandbox's loopback interface from outside the sandbox.

A socket stays in the network namespace in which it was created. The process supervisor creates one on request and
passes its descriptor back, and this process then binds or connects it. On an emulated loopback the process
supervisor does that too, because only its system calls reach the seccomp supervisor.
"""

import marshal
import socket
from dataclasses import dataclass

import anyio
from anyio.abc import SocketStream

from shipfold.actors.sandbox.control_channel import ControlChannel

SOCKET_REQUEST = b"s"  # The first byte of a message on the process supervisor's control socket.


@dataclass(frozen=True)
class LoopbackInterface:
    """A sandbox's loopback interface, reached through the process supervisor's `control_channel`."""

    control_channel: ControlChannel
    # True if the sandbox has a loopback of its own. Otherwise its addresses and ports are the host's.
    is_private: bool
    # True if the seccomp supervisor provides it. It then has only TCP, and any address can be bound as it is.
    is_emulated: bool = False

    async def create_socket(self, family: int, socket_type: int = socket.SOCK_STREAM) -> socket.socket:
        """Return an unbound socket of the sandbox. Raise OSError if the process supervisor cannot create it."""
        if self.is_emulated:
            raise ConnectionError("an emulated loopback has no unbound sockets")
        return await self._request_socket(family, socket_type)

    async def _request_socket(
        self,
        family: int,
        socket_type: int = socket.SOCK_STREAM,
        operation: str = "",
        address: tuple[str, int] = ("", 0),
    ) -> socket.socket:
        """Ask the process supervisor for a socket. `operation` is "listen" or "connect" on `address`, or empty."""
        reply_socket, remote_socket = socket.socketpair()
        with reply_socket:
            with remote_socket:
                reply_socket.send(marshal.dumps((int(family), int(socket_type), operation, address)))
                await self.control_channel.send_socket(SOCKET_REQUEST, remote_socket)
            await anyio.wait_readable(reply_socket)
            descriptors = socket.recv_fds(reply_socket, 1, 1)[1]
        if not descriptors:
            raise ConnectionError(f"the sandbox did not create a socket of family {family} for {address}")
        new_socket = socket.socket(fileno=descriptors[0])
        new_socket.set_inheritable(False)
        new_socket.setblocking(False)
        return new_socket

    async def create_listener(self, address: str, port: int) -> socket.socket:
        """Return a TCP listener that the sandbox's commands can connect to. Port 0 selects a free port."""
        if self.is_emulated:
            return await self._request_socket(get_family(address), operation="listen", address=(address, port))
        listener = await self.create_socket(get_family(address))
        try:
            listener.bind((address, port))
            listener.listen(socket.SOMAXCONN)
        except OSError:
            listener.close()
            raise
        return listener

    async def connect_port(self, port: int) -> SocketStream:
        """Connect to a server that a command runs on `port`. Raise OSError if there is none."""
        try:
            return await self._connect_address("127.0.0.1", port)
        except OSError:
            return await self._connect_address("::1", port)

    async def _connect_address(self, address: str, port: int) -> SocketStream:
        client = await self._request_socket(get_family(address), operation="connect", address=(address, port))
        try:
            await anyio.wait_writable(client)
            if error_number := client.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                raise OSError(error_number, f"cannot connect to port {port} in the sandbox")
            return await SocketStream.from_socket(client)
        except BaseException:
            client.close()
            raise


def get_family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET
