"""Newline-delimited JSON over a byte stream, the framing of both ACP and MCP."""

from contextlib import suppress
from typing import Any

import anyio
import msgspec
from anyio.abc import ByteReceiveStream, ByteSendStream
from anyio.streams.buffered import BufferedByteReceiveStream

from shipfold.events.limits import MAX_OUTPUT_BYTES

_DISCONNECT_ERRORS = (anyio.BrokenResourceError, anyio.ClosedResourceError, OSError)


class JsonLinesTransport:
    """Sends and receives one JSON object per line. The method names are those of the ACP SDK's transports."""

    def __init__(self, reader: ByteReceiveStream, writer: ByteSendStream) -> None:
        self._reader = BufferedByteReceiveStream(reader)
        self._writer = writer
        self._write_lock = anyio.Lock()

    async def send(self, message: dict[str, Any]) -> None:
        """Write `message`. A closed connection is ignored here, and reported by `receive`."""
        async with self._write_lock:
            with suppress(*_DISCONNECT_ERRORS):
                await self._writer.send(msgspec.json.encode(message) + b"\n")

    async def receive(self) -> dict[str, Any] | None:
        """Return the next JSON object, or None at the end of the stream. Skip other lines, such as banners."""
        with suppress(anyio.IncompleteRead, anyio.DelimiterNotFound, *_DISCONNECT_ERRORS):
            while True:
                line = await self._reader.receive_until(b"\n", MAX_OUTPUT_BYTES)
                with suppress(ValueError, RecursionError):
                    return msgspec.json.decode(line, type=dict[str, Any])
                await anyio.lowlevel.checkpoint()
        return None

    async def close(self) -> None:
        """Do nothing: the caller owns the streams."""
