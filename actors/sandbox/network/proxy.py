"""The HTTP proxy through which a restricted network reaches its allowed addresses.

Each connection carries one request, which is parsed and serialised again. Nothing that a client sends after it can
therefore reach the user's own proxy as a second, unchecked request.
"""

from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import SplitResult, urlsplit

import anyio
import h11
from anyio.abc import ByteStream

from shipfold.actors.network_addresses import LOCALHOST, Address, parse_authority
from shipfold.actors.sandbox.network import upstream
from shipfold.actors.sandbox.network.denials import describe_denial
from shipfold.actors.sandbox.network.relay import STREAM_ERRORS, relay_streams

REQUEST_TIMEOUT_SECONDS = 60
_HOP_HEADERS = {b"connection", b"keep-alive", b"proxy-authorization", b"proxy-connection", b"upgrade"}
_CLOSE_HEADER = (b"Connection", b"close")
_RELAY_ERRORS = (h11.ProtocolError, *STREAM_ERRORS)

type LocalConnector = Callable[[int], Awaitable[ByteStream]]


class _HttpPeer:
    """One side of a proxied HTTP exchange."""

    def __init__(self, stream: ByteStream, role: type[h11.CLIENT] | type[h11.SERVER]) -> None:
        self.stream = stream
        self.parser = h11.Connection(role, max_incomplete_event_size=upstream.MAX_HEADER_BYTES)

    async def receive_event(self) -> object:
        """Return the next h11 event, reading from the stream as necessary."""
        while (event := self.parser.next_event()) is h11.NEED_DATA:
            try:
                self.parser.receive_data(await self.stream.receive())
            except anyio.EndOfStream:
                self.parser.receive_data(b"")
        return event

    async def send_event(self, event: h11.Event) -> None:
        if data := self.parser.send(event):
            await self.stream.send(data)

    async def copy_body(self, destination: _HttpPeer) -> None:
        while isinstance(event := await self.receive_event(), h11.Data):
            await destination.send_event(h11.Data(data=event.data))
        await destination.send_event(h11.EndOfMessage())

    async def send_error(self, status: int, message: str) -> None:
        """Send an error response. `message` is also the reason phrase: for CONNECT, clients show only that."""
        text = " ".join(message.split()).encode("ascii", "replace")
        headers = f"Content-Type: text/plain\r\nContent-Length: {len(text) + 1}\r\nConnection: close".encode()
        await self.stream.send(b"HTTP/1.1 %d %s\r\n%s\r\n\r\n%s\n" % (status, text, headers, text))


@dataclass(frozen=True)
class Proxy:
    """An HTTP proxy that connects only to the `allowed` addresses and the sandbox's own loopback."""

    allowed: Collection[Address]
    report_denial: Callable[[Address], None] = lambda _: None
    # Connects to a port of the sandbox's own loopback, which is what `localhost` means unless it is allowed.
    connect_local: LocalConnector | None = None

    def is_allowed(self, address: Address) -> bool:
        return address in self.allowed or (address.host == LOCALHOST and self.connect_local is not None)

    async def handle_client(self, stream: ByteStream) -> None:
        """Serve one request from `stream`. Reply 400 if it is malformed, 403 if denied and 502 if unreachable."""
        client = _HttpPeer(stream, h11.SERVER)
        try:
            with anyio.fail_after(REQUEST_TIMEOUT_SECONDS):
                request = await client.receive_event()
            if not isinstance(request, h11.Request):
                return
            address = _parse_target(request)
        except (h11.RemoteProtocolError, ValueError) as error:
            await client.send_error(400, f"The sandbox's proxy cannot parse the request: {error}"[:300])
            return
        if not self.is_allowed(address):
            self.report_denial(address)
            await client.send_error(403, describe_denial(address))
            return
        is_tunnel = request.method == b"CONNECT"
        try:
            server, http_proxy = await self._connect_upstream(address, is_tunnel=is_tunnel)
        except (ValueError, *STREAM_ERRORS) as error:
            await client.send_error(502, f"The sandbox's proxy cannot connect to {address}: {error!r}")
            return
        async with server:
            if is_tunnel:
                await stream.send(b"HTTP/1.1 200 Connection established\r\n\r\n")
                if early_data := client.parser.trailing_data[0]:
                    await server.send(early_data)
                await relay_streams(stream, server)
            else:
                with suppress(h11.ProtocolError):
                    await _forward_request(
                        client, _HttpPeer(server, h11.CLIENT), _rewrite_request(request, http_proxy)
                    )

    async def _connect_upstream(
        self, address: Address, *, is_tunnel: bool
    ) -> tuple[ByteStream, SplitResult | None]:
        """Return a stream to `address`, or a stream to an HTTP proxy that takes the request, and that proxy."""
        if address.host == LOCALHOST and self.connect_local:
            try:
                return await self.connect_local(address.port), None
            except OSError:
                if address not in self.allowed:
                    raise
        proxy = upstream.select_proxy(address, "https" if is_tunnel else "http", upstream.read_proxies())
        if proxy and upstream.is_http_proxy(proxy) and not is_tunnel:
            return await upstream.connect_proxy(proxy), proxy
        return await upstream.open_tunnel(address, proxy), None


def _parse_target(request: h11.Request) -> Address:
    """Return the address that `request` targets. Raise ValueError unless it is a valid proxy request."""
    target = request.target.decode()
    if request.method == b"CONNECT":
        return parse_authority(target, (443,))[0]
    url = urlsplit(target)
    if url.scheme != "http":
        raise ValueError("expected CONNECT or an absolute http:// URL")
    return parse_authority(url.netloc.rpartition("@")[2], (80,))[0]


def _rewrite_request(request: h11.Request, http_proxy: SplitResult | None) -> h11.Request:
    """Return `request` as the next hop receives it. Its Host header is the checked one, not the client's."""
    url = urlsplit(request.target.decode())
    authority = url.netloc.rpartition("@")[2]
    target = request.target.decode()[len("http://") + len(url.netloc) :]
    if not target.startswith("/"):
        target = f"/{target}"
    headers = [(b"Host", authority.encode()), *_filter_headers(request, b"host"), _CLOSE_HEADER]
    if http_proxy:
        target = f"http://{authority}{target}"
        headers += upstream.build_authorization(http_proxy)
    return h11.Request(method=request.method, target=target, headers=headers)


def _filter_headers(message: h11.Request | h11.Response, *excluded: bytes) -> list[tuple[bytes, bytes]]:
    """Return the headers of `message` without hop-by-hop headers and the `excluded` names."""
    dropped_names = _HOP_HEADERS.union(excluded)
    if any(name == b"transfer-encoding" for name, _ in message.headers):
        dropped_names.add(b"content-length")  # With both, the next hop could disagree about where the body ends.
    return [(name, value) for name, value in message.headers.raw_items() if name.lower() not in dropped_names]


async def _forward_request(client: _HttpPeer, server: _HttpPeer, request: h11.Request) -> None:
    """Send `request` and its body to `server`, and copy the response to `client`."""

    async def send_body() -> None:
        with suppress(*_RELAY_ERRORS):
            await client.copy_body(server)
        with suppress(*STREAM_ERRORS):
            async for _ in client.stream:  # A client that disconnects must not hold a response that never ends.
                pass
        task_group.cancel_scope.cancel()

    await server.send_event(request)
    async with anyio.create_task_group() as task_group:
        task_group.start_soon(send_body)
        with suppress(*_RELAY_ERRORS):
            while isinstance(response := await server.receive_event(), h11.InformationalResponse):
                await client.send_event(response)
            if isinstance(response, h11.Response):
                headers = [*_filter_headers(response), _CLOSE_HEADER]
                await client.send_event(
                    h11.Response(status_code=response.status_code, reason=response.reason, headers=headers)
                )
                await server.copy_body(client)
        task_group.cancel_scope.cancel()
