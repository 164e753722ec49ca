"""The Linux system calls that the standard library does not wrap."""

import ctypes
import errno
import os
import struct

_COMMON_NUMBERS = {
    "io_uring_setup": 425,
    "open_tree": 428,
    "move_mount": 429,
    "pidfd_open": 434,
    "openat2": 437,
    "mount_setattr": 442,
    "fchmodat2": 452,
    "setxattrat": 463,
    "removexattrat": 466,
    "file_setattr": 469,
}
# The number on x86-64, and on arm64 if it has the call.
_ARCHITECTURE_NUMBERS = {
    "open": (2, None),
    "ioctl": (16, 29),
    "shmget": (29, 194),
    "shmat": (30, 196),
    "shmctl": (31, 195),
    "socket": (41, 198),
    "connect": (42, 203),
    "sendto": (44, 206),
    "sendmsg": (46, 211),
    "bind": (49, 200),
    "listen": (50, 201),
    "getsockname": (51, 204),
    "socketpair": (53, 199),
    "kill": (62, 129),
    "semget": (64, 190),
    "semop": (65, 193),
    "semctl": (66, 191),
    "msgget": (68, 186),
    "msgsnd": (69, 189),
    "msgrcv": (70, 188),
    "msgctl": (71, 187),
    "fcntl": (72, 25),
    "truncate": (76, 45),
    "chmod": (90, None),
    "fchmod": (91, 52),
    "chown": (92, None),
    "fchown": (93, 55),
    "lchown": (94, None),
    "capset": (126, 91),
    "rt_sigqueueinfo": (129, 138),
    "utime": (132, None),
    "pivot_root": (155, 41),
    "prctl": (157, 167),
    "mount": (165, 40),
    "umount2": (166, 39),
    "setxattr": (188, 5),
    "lsetxattr": (189, 6),
    "fsetxattr": (190, 7),
    "removexattr": (197, 14),
    "lremovexattr": (198, 15),
    "fremovexattr": (199, 16),
    "tkill": (200, 130),
    "semtimedop": (220, 192),
    "tgkill": (234, 131),
    "utimes": (235, None),
    "mq_open": (240, 180),
    "mq_unlink": (241, 181),
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    "openat": (257, 56),
    "fchownat": (260, 54),
    "futimesat": (261, None),
    "fchmodat": (268, 53),
    "unshare": (272, 97),
    "utimensat": (280, 88),
    "rt_tgsigqueueinfo": (297, 240),
    "prlimit64": (302, 261),
    "sendmmsg": (307, 269),
    "seccomp": (317, 277),
}
AUDIT_ARCHITECTURES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}
MACHINE = os.uname().machine
_ARCHITECTURE_INDEX = 1 if MACHINE == "aarch64" else 0
_MACHINE_NUMBERS = {name: numbers[_ARCHITECTURE_INDEX] for name, numbers in _ARCHITECTURE_NUMBERS.items()}
SYSCALL_NUMBERS = _COMMON_NUMBERS | {
    name: number for name, number in _MACHINE_NUMBERS.items() if number is not None
}

AT_FDCWD = -100
AT_SYMLINK_NOFOLLOW = 0x100
AT_EMPTY_PATH = 0x1000
AT_RECURSIVE = 0x8000
PR_SET_PDEATHSIG = 1
PR_SET_DUMPABLE = 4
PR_SET_NAME = 15
PR_SET_NO_NEW_PRIVS = 38
SECCOMP_SET_MODE_FILTER = 1
SECCOMP_FILTER_FLAG_NEW_LISTENER = 8
_CAPABILITY_VERSION_3 = 0x20080522

_libc = ctypes.CDLL(None, use_errno=True)


def call_kernel(name: str, *arguments: int | str | bytes | None) -> int:
    """Make the system call `name` and return its result. Raise OSError if it fails."""
    encoded = [os.fsencode(value) if isinstance(value, str) else value for value in arguments]
    padding = [0] * (6 - len(arguments))
    padded = [SYSCALL_NUMBERS[name], *encoded, *padding]
    result = _libc.syscall(*(ctypes.c_long(value) if isinstance(value, int) else value for value in padded))
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")
    return int(result)


def drop_capabilities() -> None:
    """Clear every capability of this process, and prevent `exec` from granting any."""
    call_kernel("prctl", PR_SET_NO_NEW_PRIVS, 1)
    call_kernel("capset", struct.pack("Ii", _CAPABILITY_VERSION_3, 0), bytes(24))


def install_filter(program: bytes, flags: int = 0) -> int:
    """Install a seccomp filter. Return its notification descriptor if `flags` request one."""
    instructions = ctypes.create_string_buffer(program)
    header = struct.pack("HP", len(program) // 8, ctypes.addressof(instructions))
    return call_kernel("seccomp", SECCOMP_SET_MODE_FILTER, flags, header)


def exit_with_child(child_pid: int) -> None:
    """Wait for the child, then exit with its status."""
    status = os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1])
    os._exit(status if status >= 0 else 128 - status)


def create_error(error_number: int = errno.EACCES) -> OSError:
    return OSError(error_number, os.strerror(error_number))
