"""Encodes TCP addresses, and asks the kernel which listener has one. See sock_diag(7)."""

import errno
import socket
import struct

from .kernel import create_error

_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_NLM_F_REQUEST = 1
_LOOPBACK_INDEX = 1
_NO_COOKIE = 2**64 - 1
_SO_COOKIE = 57
_COOKIE_OFFSET = 60  # In a netlink message that holds an inet_diag_msg.
_IPV4_MAPPED_PREFIX = bytes(10) + b"\xff\xff"
_IPV4_LOOPBACK = bytes([127, 0, 0, 1])
_IPV6_LOOPBACK = bytes(15) + b"\x01"


def decode_address(family: int, sockaddr: bytes) -> tuple[bytes, int]:
    """Return the packed IP address and the port in `sockaddr`. Raise OSError unless it is of `family`."""
    start, end = (4, 8) if family == socket.AF_INET else (8, 24)
    if len(sockaddr) < end:
        raise create_error(errno.EINVAL)
    if get_family(sockaddr) != family:
        raise create_error(errno.EAFNOSUPPORT)
    return sockaddr[start:end], int.from_bytes(sockaddr[2:4], "big")


def encode_address(host: bytes, port: int) -> bytes:
    """Return the sockaddr for the packed IP address `host` and `port`."""
    if len(host) == 4:
        return struct.pack("=H", socket.AF_INET) + struct.pack("!H4s8x", port, host)
    return struct.pack("=H", socket.AF_INET6) + struct.pack("!H4x16s4x", port, host)


def get_family(sockaddr: bytes) -> int:
    return int(struct.unpack("=H", sockaddr[:2].ljust(2, b"\0"))[0])


def map_to_loopback(host: bytes) -> tuple[bytes, bytes]:
    """Return the loopback address that represents `host`, and its alias.

    The alias is empty for a loopback or wildcard address. For any other it is the address itself.
    """
    if host.startswith(_IPV4_MAPPED_PREFIX):
        loopback_host, alias = map_to_loopback(host[12:])
        return _IPV4_MAPPED_PREFIX + loopback_host, alias
    if host == _IPV6_LOOPBACK or (len(host) == 4 and host[0] == 127):
        return host, b""
    loopback_host = _IPV4_LOOPBACK if len(host) == 4 else _IPV6_LOOPBACK
    alias = host if any(host) else b""
    return loopback_host, alias


def get_cookie(endpoint: socket.socket) -> bytes:
    """Return the kernel's identifier of `endpoint`, which it never reuses."""
    return endpoint.getsockopt(socket.SOL_SOCKET, _SO_COOKIE, 8)


def find_listener_cookie(host: bytes, port: int) -> bytes | None:
    """Return the cookie of the socket that would accept a connection to `host` and `port`, if there is one."""
    host = host.removeprefix(_IPV4_MAPPED_PREFIX)
    family = socket.AF_INET if len(host) == 4 else socket.AF_INET6
    request = (
        struct.pack("=BBxxi", family, socket.IPPROTO_TCP, -1)
        + struct.pack("!HH16s16x", port, 0, host)
        + struct.pack("=IQ", _LOOPBACK_INDEX, _NO_COOKIE)
    )
    header = struct.pack("=IHHII", 16 + len(request), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, 0, 0)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as diagnostics:
        diagnostics.send(header + request)
        reply = diagnostics.recv(4096)
    if struct.unpack_from("=H", reply, 4)[0] != _SOCK_DIAG_BY_FAMILY:
        return None
    return reply[_COOKIE_OFFSET : _COOKIE_OFFSET + 8]
