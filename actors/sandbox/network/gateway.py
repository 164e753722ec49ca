"""Connects one sandbox's private loopback to its allowed addresses.

Clients connect as they would on the host: a listener inside the sandbox is bound to each allowed address and
relays plain TCP, and a name server inside it gives each allowed name a loopback address.
No DNS query leaves the sandbox.

The HTTP proxy's variables change how programs behave, and make mocking libraries miss requests. They are set only
where the user has a proxy too, or where not every resolver can use the name server.
"""

import asyncio
import fcntl
import ipaddress
import logging
import socket
import struct
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

import anyio
from anyio.abc import ByteStream, TaskGroup
from anyio.streams.buffered import BufferedByteReceiveStream

from shipfold.actors.network_addresses import LOCALHOST, Address, parse_ip
from shipfold.actors.sandbox.loopback import LoopbackInterface, get_family
from shipfold.actors.sandbox.network import dns, upstream
from shipfold.actors.sandbox.network.denials import (
    MAX_DENIALS,
    UNREPORTED_HOSTS,
    describe_denial,
    infer_denials,
    is_host_port_bound,
)
from shipfold.actors.sandbox.network.proxy import Proxy
from shipfold.actors.sandbox.network.relay import MAX_CONNECTIONS, relay_streams, serve_connections

logger = logging.getLogger(__name__)

RESOLV_CONF = Path("/etc/resolv.conf")
HOSTS_FILE = Path("/etc/hosts")
_FIRST_NAME_ADDRESS = ipaddress.IPv4Address("127.77.0.1")
_SIOCSIFADDR = 0x8916
_SIOCSIFNETMASK = 0x891C
_LOOPBACK_INDEX = 1
_UNREPORTED_DOMAINS = (".arpa", ".invalid")
# A package manager's own proxy setting outranks the standard variables, and names a proxy that is out of reach.
_PROXY_VARIABLES = (
    *("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "http_proxy", "https_proxy", "all_proxy"),
    *("PIP_PROXY", "npm_config_proxy", "npm_config_https_proxy", "CARGO_HTTP_PROXY"),
    *("YARN_HTTP_PROXY", "YARN_HTTPS_PROXY"),
)
_NO_PROXY_VARIABLES = ("NO_PROXY", "no_proxy", "npm_config_noproxy")


class Gateway:
    """The name server, port forwards and HTTP proxy of one sandbox. Its commands require `variables`."""

    _task_group: TaskGroup

    def __init__(self, loopback: LoopbackInterface, allowed: tuple[Address, ...]) -> None:
        self._loopback = loopback
        self._allowed = allowed
        self._sockets = ExitStack()
        self._connection_semaphore = anyio.Semaphore(MAX_CONNECTIONS)
        self._subscribers: list[Callable[[str], None]] = []
        self._forwarded: set[tuple[str, int]] = set()
        self._interface_addresses: list[str] = []
        self._name_addresses: dict[str, str] = {}
        self._static_hosts: dict[str, list[str]] = {}
        self._search_domains: list[str] = []
        self._last_denied_name = ""
        self._serves_udp_dns = False
        self._service: asyncio.Task[None] | None = None
        self.variables: dict[str, str] = {}

    async def start_services(self) -> None:
        """Start the name server and the proxy. Raise OSError if the sandbox provides no listener."""
        started = anyio.Event()

        async def run_service() -> None:
            async with anyio.create_task_group() as self._task_group:
                started.set()
                await anyio.sleep_forever()

        # A sandbox is started by its first command and closed by another task, so no task group can span it.
        self._service = asyncio.create_task(run_service())
        await started.wait()
        if self._loopback.is_private:
            await self._start_name_server()
        user_proxies = upstream.read_proxies()
        if not self._serves_udp_dns or any(map(user_proxies.get, ("http", "https", "all"))):
            await self._start_proxy()

    async def _start_proxy(self) -> None:
        """Serve the HTTP proxy inside the sandbox, and add its address to `variables`."""
        connect_local = self._loopback.connect_port if self._loopback.is_private else None
        proxy = Proxy(frozenset(self._allowed), self._report_denial, connect_local)
        port = await self._serve_port("127.0.0.1", 0, proxy.handle_client)
        self.variables |= dict.fromkeys(_PROXY_VARIABLES, f"http://127.0.0.1:{port}")
        self.variables |= dict.fromkeys(
            _NO_PROXY_VARIABLES, f"localhost,127.0.0.1,::1,0.0.0.0,{socket.gethostname()}"
        )
        if not self._loopback.is_private:  # With no name server, clients that ignore those variables need these.
            properties = [
                f"-D{scheme}.proxyHost=127.0.0.1 -D{scheme}.proxyPort={port}" for scheme in ("http", "https")
            ]
            properties.append("-Daether.connector.http.useSystemProperties=true")
            self.variables |= {"NODE_USE_ENV_PROXY": "1", "JAVA_TOOL_OPTIONS": " ".join(properties)}

    async def aclose(self) -> None:
        """Stop all services and close their sockets."""
        with self._sockets, anyio.CancelScope(shield=True):
            if self._service:
                self._service.cancel()
                await asyncio.wait([self._service])

    @contextmanager
    def watch_denials(self, report: Callable[[str], object]) -> Iterator[None]:
        """Call `report` once with each distinct denial that occurs during the block."""
        reported: set[str] = set()

        def report_once(message: str) -> None:
            if message not in reported and len(reported) < MAX_DENIALS:
                reported.add(message)
                report(message)

        self._subscribers.append(report_once)
        try:
            yield
        finally:
            self._subscribers.remove(report_once)

    def infer_denials(self, output: str) -> list[str]:
        """Return messages for the denied connections that only a command's `output` shows."""
        return infer_denials(output, self._allowed, {ip: name for name, ip in self._name_addresses.items()})

    async def update_forwards(self) -> None:
        """Listen at each allowed address that a client finds without the name server.

        A loopback port is forwarded only once the host has a server on it. Until then, a project whose granted
        APP_URL names its own server can bind that port.
        """
        if not self._loopback.is_private:
            return
        for address in self._allowed:
            if address.host == LOCALHOST:
                ips = ["127.0.0.1", "::1"] if is_host_port_bound(address.port) else []
            elif parse_ip(address.host):
                ips = [address.host]
            else:
                ips = self._static_hosts.get(address.host, [])
            for ip in ips:
                await self._forward_port(ip, address)

    def _report_denial(self, target: Address | str) -> None:
        """Send the denial message for `target` to the subscribers, unless its host is exempt from reports."""
        host = target.host if isinstance(target, Address) else target
        if host not in UNREPORTED_HOSTS and not host.endswith(_UNREPORTED_DOMAINS):
            for subscriber in self._subscribers:
                subscriber(describe_denial(target))

    async def _serve_port(self, ip: str, port: int, handler: Callable[[ByteStream], Awaitable[None]]) -> int:
        """Listen on `ip` and `port` inside the sandbox, call `handler` for each client, and return the port."""
        listener = self._sockets.enter_context(await self._loopback.create_listener(ip, port))
        self._task_group.start_soon(serve_connections, listener, handler, self._connection_semaphore)
        return int(listener.getsockname()[1])

    async def _forward_port(self, ip: str, address: Address) -> None:
        """Relay the sandbox's connections to `ip` and `address.port` to `address`. Repeated calls do nothing."""
        if (ip, address.port) not in self._forwarded:
            self._forwarded.add((ip, address.port))
            try:
                await self._add_interface_address(ip)
                await self._serve_port(ip, address.port, partial(_relay_connection, address))
            except OSError as error:  # IPv6 is off, or a command has bound the port.
                logger.debug("cannot forward %s from %s: %s", address, ip, error)

    async def _add_interface_address(self, ip: str) -> None:
        """Assign `ip` to the sandbox's loopback interface. The owner of its user namespace is permitted to."""
        ip_address = ipaddress.ip_address(ip)
        if self._loopback.is_emulated or ip_address.is_loopback or ip in self._interface_addresses:
            return
        self._interface_addresses.append(ip)
        label = f"lo:{len(self._interface_addresses)}".encode()
        with await self._loopback.create_socket(get_family(ip), socket.SOCK_DGRAM) as control_socket:
            if ip_address.version == 6:
                fcntl.ioctl(
                    control_socket, _SIOCSIFADDR, struct.pack("16sIi", ip_address.packed, 128, _LOOPBACK_INDEX)
                )
                return
            for request, value in ((_SIOCSIFADDR, ip_address.packed), (_SIOCSIFNETMASK, b"\xff" * 4)):
                fcntl.ioctl(control_socket, request, struct.pack("16sH2x4s16x", label, socket.AF_INET, value))

    async def _start_name_server(self) -> None:
        """Serve DNS inside the sandbox at each name server address in the host's resolv.conf."""
        resolv_conf = _read_optional_file(RESOLV_CONF)
        self._search_domains = dns.parse_resolver_option(resolv_conf.lower(), "(?:search|domain)")
        self._static_hosts = dns.parse_hosts_file(_read_optional_file(HOSTS_FILE))
        for ip in self._static_hosts.get(socket.gethostname().lower(), []):  # Servers bind the machine's name.
            with suppress(OSError):
                await self._add_interface_address(ip)
        for ip in dict.fromkeys(dns.parse_resolver_option(resolv_conf, "nameserver") or ["127.0.0.1"]):
            try:
                await self._add_interface_address(ip)
                if self._loopback.is_emulated:
                    # An emulated loopback has no UDP. This option makes the C library's resolver use TCP.
                    self.variables["RES_OPTIONS"] = "use-vc"
                    await self._serve_port(ip, dns.DNS_PORT, self._answer_tcp_queries)
                    continue
                server = await self._loopback.create_socket(get_family(ip), socket.SOCK_DGRAM)
                self._sockets.enter_context(server).bind((ip, dns.DNS_PORT))
            except (OSError, ValueError) as error:
                logger.debug("cannot serve DNS at %s: %s", ip, error)
            else:
                self._serves_udp_dns = True
                self._task_group.start_soon(self._answer_udp_queries, server)

    async def _answer_udp_queries(self, server: socket.socket) -> None:
        while True:
            await anyio.wait_readable(server)
            with suppress(OSError):
                packet, client = server.recvfrom(512)
                if query := dns.parse_query(packet):
                    server.sendto(dns.build_response(query, await self._resolve_name(query.name)), client)

    async def _answer_tcp_queries(self, client: ByteStream) -> None:
        """Answer the length-prefixed queries from `client` until it disconnects or sends a malformed one."""
        reader = BufferedByteReceiveStream(client)
        with suppress(anyio.IncompleteRead):
            while True:
                packet = await reader.receive_exactly(int.from_bytes(await reader.receive_exactly(2)))
                if not (query := dns.parse_query(packet)):
                    return
                response = dns.build_response(query, await self._resolve_name(query.name))
                await client.send(len(response).to_bytes(2) + response)

    async def _resolve_name(self, name: str) -> str | None:
        """Return the address in the sandbox from which `name` is forwarded, or None if it is denied."""
        if name in (LOCALHOST, socket.gethostname().lower()) or name.endswith(".localhost"):
            return "127.0.0.1"
        addresses = [address for address in self._allowed if address.host == name]
        if not addresses:
            if not self._is_search_expansion(name):
                self._last_denied_name = name
                self._report_denial(name)
            return None
        ip = self._name_addresses.setdefault(name, str(_FIRST_NAME_ADDRESS + len(self._name_addresses)))
        for address in addresses:
            await self._forward_port(ip, address)
        return ip

    def _is_search_expansion(self, name: str) -> bool:
        """Return whether the resolver made `name` by appending a search domain to an allowed or denied name."""
        known_names = {self._last_denied_name, *(address.host for address in self._allowed)}
        return any(
            name.endswith(f".{domain}") and name.removesuffix(f".{domain}") in known_names
            for domain in self._search_domains
        )


async def _relay_connection(address: Address, client: ByteStream) -> None:
    """Relay `client` to `address`. Only HTTPS goes through the user's proxy."""
    proxy = upstream.select_proxy(address, "https", upstream.read_proxies()) if address.port == 443 else None
    async with await upstream.open_tunnel(address, proxy) as server:
        await relay_streams(client, server)


def _read_optional_file(path: Path) -> str:
    return path.read_text(errors="replace") if path.is_file() else ""
