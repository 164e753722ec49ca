"""The part of DNS (RFC 1035) and of the resolver's configuration that a sandbox's name server needs."""

import re
import socket
import struct
from dataclasses import dataclass

from shipfold.actors.network_addresses import parse_ip

DNS_PORT = 53
_HEADER_BYTES = 12
_TYPE_A = 1
_RESPONSE_FLAGS = 0x8580  # A response, authoritative, with recursion desired and available.
_NAME_ERROR = 3
_TTL_SECONDS = 60


@dataclass(frozen=True)
class Query:
    """The first question of a DNS request."""

    name: str
    record_type: int
    packet: bytes  # Up to the end of the question.


def parse_query(packet: bytes) -> Query | None:
    """Return the first question of `packet`, or None if it is malformed or not about a host name."""
    labels = []
    offset = _HEADER_BYTES
    while offset < len(packet) and (length := packet[offset]):
        labels.append(packet[offset + 1 : offset + 1 + length])
        offset += 1 + length
    name = b".".join(labels).lower()
    if offset + 5 > len(packet) or not re.fullmatch(rb"[\w.-]{1,253}", name):
        return None
    return Query(name.decode(), int.from_bytes(packet[offset + 1 : offset + 3]), packet[: offset + 5])


def build_response(query: Query, ipv4_address: str | None) -> bytes:
    """Answer `query` with `ipv4_address`, or report that the name does not exist if it is None."""
    answer = b""
    if ipv4_address and query.record_type == _TYPE_A:
        name_pointer = 0xC000 | _HEADER_BYTES
        answer = struct.pack("!HHHIH", name_pointer, _TYPE_A, 1, _TTL_SECONDS, 4) + socket.inet_aton(ipv4_address)
    flags = _RESPONSE_FLAGS if ipv4_address else _RESPONSE_FLAGS | _NAME_ERROR
    header = query.packet[:2] + struct.pack("!HHHHH", flags, 1, bool(answer), 0, 0)
    return header + query.packet[_HEADER_BYTES:] + answer


def parse_resolver_option(resolv_conf: str, option: str) -> list[str]:
    """Return the values of every `option` line in the text of /etc/resolv.conf."""
    return [value for line in re.findall(rf"(?m)^{option}[ \t]+([^#;\n]*)", resolv_conf) for value in line.split()]


def parse_hosts_file(text: str) -> dict[str, list[str]]:
    """Return the IP addresses of each name in the text of /etc/hosts."""
    addresses: dict[str, list[str]] = {}
    for line in text.splitlines():
        fields = line.partition("#")[0].lower().split()
        if fields and parse_ip(fields[0]):
            for name in fields[1:]:
                addresses.setdefault(name, []).append(fields[0])
    return addresses
