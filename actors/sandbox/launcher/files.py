"""Changes the mode, owner, timestamps and extended attributes of files on a command's behalf.

Each operand is copied and resolved once. The check and the change both apply to the resulting descriptor, so a
command gains nothing by replacing a path or a symlink between them.
"""

import errno
import os
import struct
from contextlib import AbstractContextManager

from .kernel import AT_EMPTY_PATH, AT_FDCWD, AT_SYMLINK_NOFOLLOW, call_kernel, create_error
from .notification import Notification, get_inode

# The values of `policy.Access`.
READ_ACCESS = 1
WRITE_ACCESS = 2
_XATTR_SIZE_MAX = 65536

# For each call: the operation, how its first arguments name the file, and the index of its AT_* flags.
METADATA_CALLS = {
    "chmod": ("chmod", "path", None),
    "fchmod": ("chmod", "descriptor", None),
    "fchmodat": ("chmod", "at", None),
    "fchmodat2": ("chmod", "at", 3),
    "chown": ("chown", "path", None),
    "lchown": ("chown", "symlink", None),
    "fchown": ("chown", "descriptor", None),
    "fchownat": ("chown", "at", 4),
    "utime": ("utime", "path", None),
    "utimes": ("utimes", "path", None),
    "futimesat": ("utimes", "at", None),
    "utimensat": ("utimensat", "at", 3),
    "setxattr": ("setxattr", "path", None),
    "lsetxattr": ("setxattr", "symlink", None),
    "fsetxattr": ("setxattr", "descriptor", None),
    "removexattr": ("removexattr", "path", None),
    "lremovexattr": ("removexattr", "symlink", None),
    "fremovexattr": ("removexattr", "descriptor", None),
}


def require_access(rules: dict[str, int], file: int, access: int) -> None:
    """Raise OSError unless the innermost of `rules` above the open `file` grants `access`."""
    path = os.readlink(f"/proc/self/fd/{file}")
    if not path.startswith("/") or os.fstat(file).st_nlink == 0:
        return  # A pipe, a socket or a deleted file has no path to protect.
    status = os.lstat(path)
    if (status.st_dev, status.st_ino) != get_inode(file):  # The path is relative to another mount tree.
        raise create_error()
    while path not in rules and path != "/":
        path = os.path.dirname(path)
    if rules.get(path, 0) < access:
        raise create_error()


def change_metadata(rules: dict[str, int], call: Notification) -> None:
    """Perform `call`, one of METADATA_CALLS. Raise OSError unless `rules` grant write access to its file."""
    operation, addressing, flags_index = METADATA_CALLS[call.name]
    index = 2 if addressing == "at" else 1  # The first argument after those that name the file.
    with _open_operand(call, addressing, call.get_int(flags_index) if flags_index else 0) as file:
        require_access(rules, file, WRITE_ACCESS)
        path = f"/proc/self/fd/{file}"  # Resolves to the file itself, even if that is a symlink.
        match operation:
            case "chmod":
                os.chmod(path, call.arguments[index] & 0o7777)
            case "chown":
                call_kernel("fchownat", AT_FDCWD, path, call.get_int(index), call.get_int(index + 1))
            case "setxattr":
                name_address, value_address, size = call.arguments[index : index + 3]
                if size > _XATTR_SIZE_MAX:
                    raise create_error(errno.E2BIG)
                value = call.read_bytes(value_address, size)
                os.setxattr(path, call.read_string(name_address), value, call.get_int(index + 3))
            case "removexattr":
                os.removexattr(path, call.read_string(call.arguments[index]))
            case _:
                call_kernel("utimensat", AT_FDCWD, path, _read_timespecs(call, operation, call.arguments[index]))
    call.send_result()


def _open_operand(call: Notification, addressing: str, flags: int) -> AbstractContextManager[int]:
    """Return a context manager that yields an O_PATH descriptor of the file that `call` names."""
    has_null_path = call.name in ("utimensat", "futimesat") and not call.arguments[1]
    if addressing == "descriptor" or has_null_path:
        if call.get_int(0) < 0:
            raise create_error(errno.EBADF)
        return call.open_path(call.get_int(0), b"", AT_EMPTY_PATH)
    if addressing == "at":
        return call.open_path(call.get_int(0), call.read_string(call.arguments[1]), flags)
    path = call.read_string(call.arguments[0])
    return call.open_path(AT_FDCWD, path, AT_SYMLINK_NOFOLLOW if addressing == "symlink" else 0)


def _read_timespecs(call: Notification, operation: str, address: int) -> bytes | None:
    """Return the access and modification times in the format of utimensat. None means the current time."""
    if not address:
        return None
    if operation == "utime":
        accessed, modified = struct.unpack("=2q", call.read_bytes(address, 16))
        return struct.pack("=4q", accessed, 0, modified, 0)
    times = call.read_bytes(address, 32)
    if operation == "utimensat":
        return times
    accessed, accessed_micros, modified, modified_micros = struct.unpack("=4q", times)
    if not (0 <= accessed_micros < 10**6 and 0 <= modified_micros < 10**6):
        raise create_error(errno.EINVAL)
    return struct.pack("=4q", accessed, accessed_micros * 1000, modified, modified_micros * 1000)
