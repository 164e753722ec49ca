"""Receives test results through named pipes, so that a result is out of the sandbox as soon as it is written.

A runner hook creates a pipe in `streams/`, writes its name to `control`, opens it and unlinks it. The collector
keeps the received bytes in its own memory: the command has no file to rewrite. Named pipes are used because every
sandbox backend allows them, while Landlock can deny Unix sockets and build tools close inherited descriptors.
"""

import os
import re
import stat
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import anyio
import anyio.abc

from shipfold.events.limits import KIB, MIB

MAX_RESULT_BYTES = 128 * MIB
MAX_OPEN_STREAMS = 128
JUNIT_PIPE_NAME = "junit.xml"
_CONTROL_PIPE_NAME = "control"
_READ_BYTES = 64 * KIB
_READ_FLAGS = os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW
_STREAM_NAME = re.compile(rb"[\w-]{1,100}\.(jsonl|gotest|cargotest|maven)")


@dataclass
class ResultStream:
    """The bytes received from a single pipe."""

    suffix: str  # Selects the parser.
    data: bytearray = field(default_factory=bytearray)


class ResultCollector:
    """Collects the result streams of one command. `error` is set if results may have been lost."""

    def __init__(self, directory: Path) -> None:
        self.streams: list[ResultStream] = []
        self.error = ""
        self._directory = directory
        self._consumers: dict[int, Callable[[bytes], None]] = {}  # By open descriptor.
        self._received_bytes = 0
        self._partial_name = b""
        self._streams_descriptor = -1
        self._task_group: anyio.abc.TaskGroup | None = None

    @asynccontextmanager
    async def collect_streams(self) -> AsyncIterator[None]:
        """Read all pipes until the block exits. The command must have exited by then."""
        with ExitStack() as stack:
            stack.callback(self._close_readers)
            (self._directory / "streams").mkdir()
            self._streams_descriptor = os.open(self._directory / "streams", os.O_RDONLY | os.O_DIRECTORY)
            stack.callback(os.close, self._streams_descriptor)
            junit_stream = ResultStream(".xml")
            self.streams.append(junit_stream)
            control_writer = self._create_pipe(_CONTROL_PIPE_NAME, self._accept_streams, stack)
            self._create_pipe(JUNIT_PIPE_NAME, junit_stream.data.extend, stack)
            try:
                async with anyio.create_task_group() as task_group:
                    self._task_group = task_group
                    for descriptor in self._consumers:
                        task_group.start_soon(self._read_until_closed, descriptor)
                    yield
                    task_group.cancel_scope.cancel()
            except ExceptionGroup as group:
                raise group.exceptions[0] from None  # Callers catch the command's errors by type.
            self._task_group = None
            for descriptor in list(self._consumers):
                while self._read_chunk(descriptor) and not self.error:
                    pass
            if not os.fstat(control_writer).st_nlink:
                self.error = "the command deleted the pipe that receives test results"

    def _create_pipe(self, name: str, consumer: Callable[[bytes], None], stack: ExitStack) -> int:
        """Create a write-only pipe. Return a write descriptor, which prevents end-of-file between writers."""
        path = self._directory / name
        os.mkfifo(path, 0o600)
        self._consumers[os.open(path, _READ_FLAGS)] = consumer
        writer = os.open(path, os.O_WRONLY | os.O_NONBLOCK)
        stack.callback(os.close, writer)
        path.chmod(0o200)  # A reader gets EACCES instead of blocking or consuming results.
        return writer

    def _accept_streams(self, chunk: bytes) -> None:
        """Open the stream that each complete line of the control pipe names."""
        *names, partial_name = (self._partial_name + chunk).split(b"\n")
        self._partial_name = partial_name[:_READ_BYTES]
        for name in filter(_STREAM_NAME.fullmatch, names):
            if len(self._consumers) >= MAX_OPEN_STREAMS:
                self.error = f"more than the limit of {MAX_OPEN_STREAMS} test runners reported at once"
            with suppress(OSError):
                self._open_stream(name.decode())

    def _open_stream(self, name: str) -> None:
        """Start reading `streams/<name>` if it is a pipe and the command is still running."""
        if self._task_group is None:
            return
        descriptor = os.open(name, _READ_FLAGS, dir_fd=self._streams_descriptor)
        if self.error or not stat.S_ISFIFO(os.fstat(descriptor).st_mode):
            os.close(descriptor)
            return
        stream = ResultStream(Path(name).suffix)
        self.streams.append(stream)
        self._consumers[descriptor] = stream.data.extend
        self._task_group.start_soon(self._read_until_closed, descriptor)

    async def _read_until_closed(self, descriptor: int) -> None:
        while True:
            await anyio.wait_readable(descriptor)
            if self._read_chunk(descriptor) == b"":
                break
        del self._consumers[descriptor]
        os.close(descriptor)

    def _read_chunk(self, descriptor: int) -> bytes | None:
        """Pass a chunk to its consumer and return it: empty at end-of-file, None if no data is available."""
        try:
            chunk = os.read(descriptor, _READ_BYTES)
        except BlockingIOError:
            return None
        self._received_bytes += len(chunk)
        if self._received_bytes > MAX_RESULT_BYTES:
            self.error = f"the test results exceed the limit of {MAX_RESULT_BYTES // MIB} MiB"
        else:
            self._consumers[descriptor](chunk)
        return chunk

    def _close_readers(self) -> None:
        while self._consumers:
            os.close(self._consumers.popitem()[0])
