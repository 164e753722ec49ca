"""Parses and normalises network addresses, so that an allow-list can compare them for equality."""

import ipaddress
import re
from typing import NamedTuple

LOCALHOST = "localhost"
WEB_PORTS = (443, 80)

_DEFAULT_PORTS = {
    **{"http": 80, "https": 443, "ws": 80, "wss": 443, "ssh": 22, "git": 9418, "ftp": 21},
    **{"postgres": 5432, "postgresql": 5432, "postgis": 5432, "cockroachdb": 26257, "clickhouse": 9000},
    **{"mysql": 3306, "mysql2": 3306, "mariadb": 3306, "mssql": 1433, "sqlserver": 1433, "oracle": 1521},
    **{"redis": 6379, "rediss": 6379, "valkey": 6379, "memcached": 11211, "mongodb": 27017},
    **{"neo4j": 7687, "bolt": 7687, "amqp": 5672, "amqps": 5671, "nats": 4222, "kafka": 9092},
    **{"mqtt": 1883, "mqtts": 8883, "smtp": 25, "smtps": 465, "ldap": 389, "ldaps": 636},
}
_AUTHORITY = re.compile(r"(?a)(?:\[(?P<ipv6>[0-9a-fA-F:.]+)\]|(?P<name>[\w.-]{1,253}))(?::(?P<port>\d{1,5}))?")
_URL = re.compile(r"(?ai)(?<![a-z0-9+])([a-z][a-z0-9+]*)://(?:[^/\s]*@)?((?:[\w.,:-]|\[[\w:.]+\])+)")


class Address(NamedTuple):
    """A TCP endpoint."""

    host: str  # A lower-case name, or an IP address without brackets.
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def parse_ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    """Return `host` as an IP address, with an IPv4-mapped address unwrapped, or None if it is a name."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return None
    if isinstance(address, ipaddress.IPv6Address):
        return address.ipv4_mapped or address
    return address


def normalize_host(host: str) -> str:
    """Return the canonical spelling of `host`. The usual spellings of the loopback all become `localhost`."""
    host = host.lower().removesuffix(".")
    host = str(parse_ip(host) or host)
    if host in ("127.0.0.1", "::1", "0.0.0.0", "::") or host.endswith(".localhost"):
        return LOCALHOST
    return host


def parse_authority(authority: str, default_ports: tuple[int, ...] = WEB_PORTS) -> list[Address]:
    """Parse `host` or `host:port`. Raise ValueError if `authority` is neither."""
    match = _AUTHORITY.fullmatch(authority)
    if not match or (match["ipv6"] and not parse_ip(match["ipv6"])):
        raise ValueError(f"expected a HOST or HOST:PORT with no scheme, path or wildcard, got {authority!r}")
    ports = (int(match["port"]),) if match["port"] else default_ports
    if not all(0 < port < 65536 for port in ports):
        raise ValueError(f"expected a port from 1 to 65535, got {authority!r}")
    return [Address(normalize_host(match["ipv6"] or match["name"]), port) for port in ports]


def find_url_addresses(text: str) -> list[Address]:
    """Return the address of every URL in `text` whose port is explicit or follows from its scheme."""
    addresses = []
    for scheme, authority_list in _URL.findall(re.sub(r",(?=[a-z+]+://)", " ", text)):
        # `git+https` takes the port of its last part, and `postgresql+psycopg` that of its only known part.
        known_ports = [_DEFAULT_PORTS[part] for part in scheme.lower().split("+") if part in _DEFAULT_PORTS]
        # A database URL can list replicas. After a web URL, a comma starts the next item, as in GOPROXY.
        authorities = authority_list.split(",")
        if "http" in scheme.lower():
            authorities = authorities[:1]
        for authority in authorities:
            try:
                addresses += parse_authority(authority, tuple(known_ports[-1:]))
            except ValueError:
                continue
    return addresses
