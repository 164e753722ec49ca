"""Builds the messages that name a denied address and the grant that allows it."""

import errno
import re
import socket
from collections.abc import Collection, Mapping

from shipfold.actors.network_addresses import LOCALHOST, Address, normalize_host, parse_ip
from shipfold.actors.sandbox.loopback import get_family

MAX_DENIALS = 8  # Reported for one command.
# Chromium contacts these in the background during every browser test. Denying them fails no test.
UNREPORTED_HOSTS = (
    *("update.googleapis.com", "content-autofill.googleapis.com", "optimizationguide-pa.googleapis.com"),
    *("clients2.google.com", "android.clients.google.com", "redirector.gvt1.com"),
)

_CONNECT_ERROR = re.compile(r"(?i)refused|unreachable|ENETUNREACH|(?:couldn't|can't|could not|failed to) connect")
_HOST_AND_PORT = re.compile(
    r"""(?<![\w.-])([\w.-]+|::1)(?:]?[:/]|["'), ]+(?:\([\d.:]+\),? )?(?:port[ =])?)"""
    r"(\d{2,5})(?!\w|\.\d)"
)


def describe_denial(target: Address | str) -> str:
    """Return the message for `target`, which is a bare host name where only its DNS lookup was seen."""
    message = f"""The sandbox denies {target}. The user can allow it with --set 'sandbox.hosts=["{target}"]'"""
    if isinstance(target, Address):
        return message
    return f"{message} (as HOST:PORT for a port other than 80 and 443)"


def find_denied_targets(output: str) -> list[str]:
    """Return the target of each message of `describe_denial` in a command's `output`."""
    return re.findall(r"(?m)^\[The sandbox denies (\S+)\. ", output)


def infer_denials(output: str, allowed: Collection[Address], names_by_ip: Mapping[str, str]) -> list[str]:
    """Return messages for the failed connections in `output` that the kernel refused, so that no relay saw them.

    Those go to `localhost`, to an IP address, or to another port of a name that the sandbox has resolved, as
    `names_by_ip` records. A loopback port counts only if the host has a server on it.
    """
    addresses: dict[Address, None] = {}
    for line in output.splitlines():
        if _CONNECT_ERROR.search(line):
            for host, port in _HOST_AND_PORT.findall(line):
                name = names_by_ip.get(host) or normalize_host(host)
                if name == LOCALHOST or parse_ip(name) or name in names_by_ip.values():
                    addresses[Address(name, int(port))] = None
    if not addresses and "Connection refused" in output:  # Python's error has no address, but its traceback can.
        for host, port in _HOST_AND_PORT.findall(output):
            if normalize_host(host) == LOCALHOST:
                addresses[Address(LOCALHOST, int(port))] = None
    return [
        describe_denial(address)
        for address in list(addresses)[:MAX_DENIALS]
        if address not in allowed
        and 0 < address.port < 65536
        and (address.host != LOCALHOST or is_host_port_bound(address.port))
    ]


def is_host_port_bound(port: int) -> bool:
    """Return whether the host may have a loopback server on `port`, without connecting to it."""
    for address in ("127.0.0.1", "::1"):
        try:
            with socket.socket(get_family(address)) as probe:
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                probe.bind((address, port))
        except OSError as error:
            if error.errno in (errno.EADDRINUSE, errno.EACCES):
                return True
    return False
