"""Accepts TCP connections and copies bytes between streams."""

import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress

import anyio
from anyio.abc import ByteStream, SocketStream

MAX_CONNECTIONS = 256  # At once, for one sandbox or browser. Further clients wait in the listen queue.
ACCEPT_RETRY_SECONDS = 0.1
STREAM_ERRORS = (OSError, anyio.BrokenResourceError, anyio.ClosedResourceError, anyio.EndOfStream)


async def serve_connections(
    listener: socket.socket, handler: Callable[[ByteStream], Awaitable[None]], semaphore: anyio.Semaphore
) -> None:
    """Call `handler` for each client of `listener` until cancelled. `semaphore` limits concurrent calls.

    A broken connection ends only its own call.
    """

    async def serve_client(client_socket: socket.socket) -> None:
        try:
            with client_socket, suppress(ValueError, *STREAM_ERRORS):  # ValueError: it is no longer connected.
                async with await SocketStream.from_socket(client_socket) as client:
                    await handler(client)
        finally:
            semaphore.release()

    listener.setblocking(False)
    async with anyio.create_task_group() as task_group:
        while True:
            await anyio.wait_readable(listener)
            await semaphore.acquire()
            try:
                task_group.start_soon(serve_client, listener.accept()[0])
            except OSError:  # The client has gone, or this process has no free descriptor.
                semaphore.release()
                await anyio.sleep(ACCEPT_RETRY_SECONDS)


async def relay_streams(client: ByteStream, server: ByteStream) -> None:
    """Copy in both directions until both have ended or either fails. A half-close is passed on."""

    async def copy_stream(source: ByteStream, destination: ByteStream) -> None:
        try:
            async for chunk in source:
                await destination.send(chunk)
            await destination.send_eof()
        except (NotImplementedError, *STREAM_ERRORS):  # A TLS stream cannot half-close.
            task_group.cancel_scope.cancel()

    async with anyio.create_task_group() as task_group:
        task_group.start_soon(copy_stream, client, server)
        task_group.start_soon(copy_stream, server, client)
