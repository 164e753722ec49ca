"""One system call that seccomp has suspended, and access to the thread that made it. See seccomp_unotify(2)."""

import errno
import fcntl
import os
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from .kernel import AT_EMPTY_PATH, AT_FDCWD, AT_SYMLINK_NOFOLLOW, SYSCALL_NUMBERS, create_error

_RECEIVE = 0xC0502100
_SEND = 0xC0182101
_ID_VALID = 0x40082102
_ADD_DESCRIPTOR = 0x40182103
_FLAG_CONTINUE = 1
_FLAG_ADD_AND_SEND = 2
_LAYOUT = struct.Struct("=QI4xi12x6Q")
_SYSCALL_NAMES = {number: name for name, number in SYSCALL_NUMBERS.items()}
_PATH_MAX = 4096
_PROC_SELF_PREFIX = re.compile(rb"^/(?:proc/self|proc/thread-self|dev(?=/fd/))(?=/)")


class Notification:
    """A suspended system call, with its `name` and raw `arguments`."""

    def __init__(self, listener: int) -> None:
        """Receive the next notification. Raise FileNotFoundError if its thread was interrupted meanwhile."""
        buffer = bytearray(_LAYOUT.size)
        fcntl.ioctl(listener, _RECEIVE, buffer)
        identifier, thread_id, number, *arguments = _LAYOUT.unpack(buffer)
        self._listener = listener
        self._identifier = identifier
        self._proc_directory = f"/proc/{thread_id}"
        self.name = _SYSCALL_NAMES[number]
        self.arguments: list[int] = arguments

    def get_int(self, index: int) -> int:
        """Return the argument at `index` as the kernel reads a C int."""
        return (self.arguments[index] + (1 << 31)) % (1 << 32) - (1 << 31)

    def send_result(self, error_number: int = 0) -> None:
        """Make the call return 0, or fail with `error_number`."""
        self._send_response(error=-error_number)

    def send_value(self, value: int) -> None:
        self._send_response(value=value)

    def continue_call(self) -> None:
        """Let the kernel execute the call.

        Another thread can change the call's memory and descriptors first, so this is only for a call that is
        harmless whatever those hold.
        """
        self._send_response(flags=_FLAG_CONTINUE)

    def send_descriptor(self, descriptor: int, flags: int) -> None:
        """Make the call return a duplicate of `descriptor`."""
        request = struct.pack("=Q4I", self._identifier, _FLAG_ADD_AND_SEND, descriptor, 0, flags)
        fcntl.ioctl(self._listener, _ADD_DESCRIPTOR, bytearray(request))

    def read_bytes(self, address: int, size: int) -> bytes:
        """Return `size` bytes at `address` in the thread's memory. Raise OSError if fewer are readable."""
        data = self._read_at_most(address, size)
        if len(data) < size:
            raise create_error(errno.EFAULT)
        return data

    def read_string(self, address: int) -> bytes:
        """Return the NUL-terminated string at `address`. Raise OSError if it is unreadable or too long."""
        string, terminator, _ = self._read_at_most(address, _PATH_MAX).partition(b"\0")
        if not terminator:
            raise create_error(errno.ENAMETOOLONG if len(string) == _PATH_MAX else errno.EFAULT)
        return string

    def write_bytes(self, address: int, data: bytes) -> None:
        with self._open_memory() as memory:
            os.pwrite(memory, data, address)

    def get_inode(self, descriptor: int) -> tuple[int, int]:
        """Return the device and inode numbers of the thread's `descriptor`."""
        with self.open_path(descriptor, b"", AT_EMPTY_PATH) as file:
            return get_inode(file)

    @contextmanager
    def open_path(self, directory: int, path: bytes, flags: int = 0) -> Iterator[int]:
        """Resolve the operands of an `*at` call as the thread would, and yield an O_PATH descriptor."""
        path = _PROC_SELF_PREFIX.sub(self._proc_directory.encode(), path)
        open_flags = os.O_PATH | (os.O_NOFOLLOW if flags & AT_SYMLINK_NOFOLLOW else 0)
        base_name = "cwd" if directory == AT_FDCWD or path.startswith(b"/") else f"fd/{directory}"
        try:
            base = os.open(f"{self._proc_directory}/{base_name}", os.O_PATH)
        except FileNotFoundError:
            raise create_error(errno.EBADF) from None
        try:
            file = os.dup(base) if not path and flags & AT_EMPTY_PATH else os.open(path, open_flags, dir_fd=base)
        finally:
            os.close(base)
        try:
            yield file
        finally:
            os.close(file)

    def _read_at_most(self, address: int, size: int) -> bytes:
        with self._open_memory() as memory, suppress(OSError):
            return os.pread(memory, size, address)
        return b""

    @contextmanager
    def _open_memory(self) -> Iterator[int]:
        """Yield a descriptor of the thread's memory. Raise OSError if the thread has died."""
        memory = os.open(f"{self._proc_directory}/mem", os.O_RDWR)
        try:
            # Fails if the thread has died, in which case its id may now be another process's.
            fcntl.ioctl(self._listener, _ID_VALID, struct.pack("=Q", self._identifier))
            yield memory
        except OverflowError:  # The address is in the kernel's half.
            raise create_error(errno.EFAULT) from None
        finally:
            os.close(memory)

    def _send_response(self, *, value: int = 0, error: int = 0, flags: int = 0) -> None:
        with suppress(FileNotFoundError):  # The thread was killed.
            fcntl.ioctl(self._listener, _SEND, struct.pack("=QqiI", self._identifier, value, error, flags))


def get_inode(descriptor: int) -> tuple[int, int]:
    status = os.fstat(descriptor)
    return status.st_dev, status.st_ino
