"""Passes sockets to the process supervisor, and waits until it has received each.

macOS can discard a socket that is in flight if no process has it open, so the sender must not close it earlier.
"""

import socket
from contextlib import suppress

import anyio

RECEIPT_TIMEOUT_SECONDS = 5


class ControlChannel:
    """The client's end of the process supervisor's control socket."""

    def __init__(self, control_socket: socket.socket) -> None:
        self._socket = control_socket
        self._lock = anyio.Lock(fast_acquire=True)
        self._sent_count = 0
        self._acknowledged_count = 0

    async def send_socket(self, request: bytes, remote_socket: socket.socket) -> None:
        """Send the byte `request` with `remote_socket`, and return when the caller may close that socket.

        Raise OSError if the channel is already closed at either end.
        """
        socket.send_fds(self._socket, [request], [remote_socket.fileno()])
        self._sent_count += 1
        request_number = self._sent_count
        with anyio.move_on_after(RECEIPT_TIMEOUT_SECONDS), suppress(OSError, anyio.ClosedResourceError):
            async with self._lock:
                await self._wait_for_acknowledgement(request_number)

    async def _wait_for_acknowledgement(self, request_number: int) -> None:
        """Read one byte for each request up to `request_number`, or until the process supervisor exits.

        It must not wait for later requests: the process supervisor reads those only after this one is complete.
        """
        while self._acknowledged_count < request_number and self._socket.fileno() >= 0:
            await anyio.wait_readable(self._socket)
            acknowledgements = self._socket.recv(request_number - self._acknowledged_count)
            if not acknowledgements:
                return
            self._acknowledged_count += len(acknowledgements)

    def close(self) -> None:
        """Close the channel, which makes the process supervisor exit."""
        if self._socket.fileno() >= 0:
            anyio.notify_closing(self._socket)
            self._socket.close()
