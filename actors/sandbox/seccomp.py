"""Builds the classic BPF programs that restrict the system calls which Landlock does not cover."""

import errno
import os
import socket
import struct

from shipfold.actors.sandbox.launcher import kernel
from shipfold.actors.sandbox.launcher.files import METADATA_CALLS
from shipfold.actors.sandbox.launcher.ipc import IPC_CALLS
from shipfold.actors.sandbox.launcher.processes import SIGNAL_CALLS
from shipfold.actors.sandbox.launcher.sockets import SOCKET_CALLS

# The index of an argument, a mask, and the value that the argument's low 32 bits have under that mask.
type Condition = tuple[int, int, int]

_LOAD = 0x20
_AND = 0x54
_IF_EQUAL = 0x15
_IF_AT_LEAST = 0x35
_RETURN = 0x06
_ALLOW = 0x7FFF0000
_NOTIFY = 0x7FC00000
_FAIL = 0x00050000
_ALL_BITS = 0xFFFFFFFF
_X32_SYSCALL_BIT = 0x40000000

# Offsets in struct seccomp_data.
_NUMBER_OFFSET = 0
_ARCHITECTURE_OFFSET = 4
_ARGUMENTS_OFFSET = 16

_IP_FAMILIES = (socket.AF_INET, socket.AF_INET6)
_AF_NETLINK = 16
_AF_VSOCK = 40
_MSG_FASTOPEN = 0x20000000
_SOCKET_TYPE_MASK = 0xF
_NETLINK_QUERY_PROTOCOLS = (0, 4, 15)  # NETLINK_ROUTE, NETLINK_SOCK_DIAG, NETLINK_KOBJECT_UEVENT
_F_SETOWN = 8
_F_SETOWN_EX = 15
_FIOSETOWN = 0x8901
_SIOCSPGRP = 0x8902
# These change a file through a read-only descriptor: FS_IOC_SETFLAGS, FS_IOC_FSSETXATTR, FS_IOC_SETVERSION,
# EXT4_IOC_SETVERSION, FS_IOC_ENABLE_VERITY and FS_IOC_SET_ENCRYPTION_POLICY.
_METADATA_IOCTLS = (0x40086602, 0x401C5820, 0x40087602, 0x40086604, 0x40806685, 0x800C6613)


def build_namespace_filter() -> bytes:
    """Return the filter for what namespaces do not isolate."""
    return build_program(_build_common_rules())


def build_command_filter(
    *, shares_network: bool, restricts_unix_sockets: bool, restricts_truncation: bool
) -> bytes:
    """Return the filter that refuses what the supervisor does not handle. `restricts_*` describe Landlock."""
    rules = _build_common_rules()
    rules.append(build_refusal("kill", errno.EPERM, (0, _ALL_BITS, _ALL_BITS)))  # Every process of the user's.
    rules += [build_refusal(name, errno.ENOSYS) for name in ("setxattrat", "removexattrat", "file_setattr")]
    rules += [build_refusal(name, errno.ENOSYS) for name in ("mq_open", "mq_unlink")]  # The host's queues.
    rules += [build_refusal("ioctl", errno.EACCES, (1, _ALL_BITS, request)) for request in _METADATA_IOCTLS]
    # If the supervisor died, a command could otherwise receive its own notifications and continue them.
    new_listener = kernel.SECCOMP_FILTER_FLAG_NEW_LISTENER
    rules.append(build_refusal("seccomp", errno.EBUSY, (1, new_listener, new_listener)))
    if not restricts_unix_sockets:
        # A datagram socket can send to any path without connecting. SOCK_RAW means the same, hence the mask.
        is_datagram = (1, 0xE, socket.SOCK_DGRAM)
        rules.append(build_refusal("socketpair", errno.EACCES, is_datagram))
        conditions = [] if shares_network else [is_datagram]
        rules.append(build_refusal("socket", errno.EACCES, (0, _ALL_BITS, socket.AF_UNIX), *conditions))
    if not shares_network:
        rules += _build_tcp_only_rules()
    if not restricts_truncation:
        rules += [build_refusal("truncate", errno.EACCES), build_refusal("openat2", errno.ENOSYS)]
        rules += [
            build_refusal(name, errno.EACCES, (flags_index, os.O_ACCMODE | os.O_TRUNC, mode | os.O_TRUNC))
            for name, flags_index in (("open", 1), ("openat", 2))
            for mode in (os.O_RDONLY, os.O_ACCMODE)
        ]
    return build_program(rules)


def build_supervisor_filter(
    *, shares_network: bool, restricts_unix_sockets: bool, restricts_signals: bool
) -> bytes:
    """Return the filter that passes calls to the supervisor. `restricts_*` describe Landlock."""
    rules = [_build_rule(name, _NOTIFY) for name in (*METADATA_CALLS, *IPC_CALLS)]
    # Succeeds without effect, because the supervisor could not read the memory of an undumpable process.
    rules.append(build_refusal("prctl", 0, (0, _ALL_BITS, kernel.PR_SET_DUMPABLE)))
    rules += [_build_rule("prlimit64", _ALLOW, (0, _ALL_BITS, 0)), _build_rule("prlimit64", _NOTIFY)]
    if not restricts_signals:
        rules += [_build_rule(name, _NOTIFY) for name in SIGNAL_CALLS]
        # These choose the recipient of SIGIO.
        rules.append(_build_rule("fcntl", _NOTIFY, (1, _ALL_BITS, _F_SETOWN)))
        rules.append(build_refusal("fcntl", errno.EPERM, (1, _ALL_BITS, _F_SETOWN_EX)))
        rules += [
            build_refusal("ioctl", errno.EPERM, (1, _ALL_BITS, request)) for request in (_FIOSETOWN, _SIOCSPGRP)
        ]
    if not shares_network:
        families = _IP_FAMILIES if restricts_unix_sockets else (*_IP_FAMILIES, socket.AF_UNIX)
        rules += [_build_rule("socket", _NOTIFY, (0, _ALL_BITS, family)) for family in families]
        rules += [_build_rule(name, _NOTIFY) for name in SOCKET_CALLS]
    return build_program(rules)


def build_program(rules: list[bytes]) -> bytes:
    """Return a program in which the first matching rule decides, and any other call is allowed."""
    architecture = kernel.AUDIT_ARCHITECTURES[kernel.MACHINE]
    return_enosys = _encode_instruction(_RETURN, _FAIL | errno.ENOSYS)
    header = [  # Refuses calls through another ABI, which has other system call numbers.
        _encode_instruction(_LOAD, _ARCHITECTURE_OFFSET),
        _encode_instruction(_IF_EQUAL, architecture, 1, 0),
        return_enosys,
        _encode_instruction(_LOAD, _NUMBER_OFFSET),
        _encode_instruction(_IF_AT_LEAST, _X32_SYSCALL_BIT, 0, 1),
        return_enosys,
    ]
    return b"".join([*header, *rules, _encode_instruction(_RETURN, _ALLOW)])


def build_refusal(name: str, error_number: int, *conditions: Condition) -> bytes:
    """Return a rule that fails the call `name` with `error_number` if all `conditions` hold."""
    return _build_rule(name, _FAIL | error_number, *conditions)


def _build_common_rules() -> list[bytes]:
    """Return the refusals that apply both with namespaces and with the supervisor."""
    # io_uring performs operations without their system calls. The others reach the user's keyring.
    names = ("io_uring_setup", "keyctl", "add_key", "request_key")
    rules = [build_refusal(name, errno.ENOSYS) for name in names]
    return [*rules, build_refusal("socket", errno.EAFNOSUPPORT, (0, _ALL_BITS, _AF_VSOCK))]


def _build_tcp_only_rules() -> list[bytes]:
    """Return the rules that leave `connect` as the only way to address a peer."""
    rules = [
        build_refusal(name, errno.EOPNOTSUPP, (flags_index, _MSG_FASTOPEN, _MSG_FASTOPEN))
        for name, flags_index in (("sendto", 3), ("sendmsg", 2), ("sendmmsg", 3))
    ]
    is_stream = (1, _SOCKET_TYPE_MASK, socket.SOCK_STREAM)
    rules += [
        _build_rule("socket", _ALLOW, (0, _ALL_BITS, family), is_stream, (2, _ALL_BITS, protocol))
        for family in _IP_FAMILIES
        for protocol in (0, socket.IPPROTO_TCP)
    ]
    rules += [
        _build_rule("socket", _ALLOW, (0, _ALL_BITS, _AF_NETLINK), (2, _ALL_BITS, protocol))
        for protocol in _NETLINK_QUERY_PROTOCOLS
    ]
    for name in ("socket", "socketpair"):
        rules += [
            _build_rule(name, _ALLOW, (0, _ALL_BITS, socket.AF_UNIX)),
            build_refusal(name, errno.EPROTONOSUPPORT),
        ]
    return rules


def _build_rule(name: str, action: int, *conditions: Condition) -> bytes:
    """Return the instructions that return `action` for the call `name` if all `conditions` hold."""
    if name not in kernel.SYSCALL_NUMBERS:  # This architecture has no such call.
        return b""
    body = _encode_instruction(_RETURN, action)
    for index, mask, value in reversed(conditions):
        comparison = _encode_instruction(_IF_EQUAL, value, 0, len(body) // 8)
        load_argument = _encode_instruction(_LOAD, _ARGUMENTS_OFFSET + 8 * index)
        body = load_argument + _encode_instruction(_AND, mask) + comparison + body
    comparison = _encode_instruction(_IF_EQUAL, kernel.SYSCALL_NUMBERS[name], 0, len(body) // 8)
    return _encode_instruction(_LOAD, _NUMBER_OFFSET) + comparison + body


def _encode_instruction(operation: int, value: int, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    return struct.pack("=HBBI", operation, skip_if_true, skip_if_false, value)
