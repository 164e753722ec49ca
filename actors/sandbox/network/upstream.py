"""Opens outbound connections, directly or through the user's own proxy."""

import ipaddress
import ssl
import struct
import urllib.request
from base64 import b64encode
from collections.abc import Mapping
from urllib.parse import SplitResult, unquote, urlsplit

import anyio
from anyio.abc import ByteStream
from anyio.streams.buffered import BufferedByteStream
from anyio.streams.tls import TLSStream

from shipfold.actors.network_addresses import LOCALHOST, Address, parse_ip
from shipfold.actors.sandbox.network.allowlist import find_installer_proxy

CONNECT_TIMEOUT_SECONDS = 30
MAX_HEADER_BYTES = 65536
_PROXY_PORTS = {"http": 80, "https": 443, "socks5": 1080, "socks5h": 1080}


def read_proxies() -> dict[str, str]:
    """Return the user's proxy URLs by scheme, and `no_proxy` under the key `no`."""
    proxies = urllib.request.getproxies()
    if not proxies.keys() & {"http", "https", "all"}:
        proxies["all"] = find_installer_proxy()
    return proxies


def select_proxy(address: Address, scheme: str, proxies: Mapping[str, str]) -> SplitResult | None:
    """Return the proxy for `address`, or None for a direct connection."""
    url = proxies.get(scheme) or proxies.get("all")
    ip = parse_ip(address.host)
    if not url or address.host == LOCALHOST or (ip and ip.is_loopback):
        return None
    if any(_matches_no_proxy(address, entry) for entry in proxies.get("no", "").replace(",", " ").split()):
        return None
    return urlsplit(url if "://" in url else f"http://{url}")


def _matches_no_proxy(address: Address, entry: str) -> bool:
    """Return whether the `no_proxy` item `entry`, a domain, network or wildcard, covers `address`."""
    entry = entry.lower().removesuffix(f":{address.port}")
    if entry == "*":
        return True
    if ip := parse_ip(address.host):
        try:
            return ip in ipaddress.ip_network(entry.strip("[]"), strict=False)
        except ValueError:
            return False
    return f".{address.host}".endswith(f".{entry.lstrip('*.')}")


def is_http_proxy(proxy: SplitResult) -> bool:
    return proxy.scheme in ("http", "https")


def build_authorization(proxy: SplitResult) -> list[tuple[bytes, bytes]]:
    """Return the header that carries the login in `proxy`, if it has one."""
    if not proxy.username:
        return []
    login = f"{unquote(proxy.username)}:{unquote(proxy.password or '')}"
    return [(b"Proxy-Authorization", b"Basic " + b64encode(login.encode()))]


async def connect_proxy(proxy: SplitResult) -> ByteStream:
    """Connect to `proxy` itself. Raise OSError on failure."""
    if proxy.scheme not in _PROXY_PORTS or not proxy.hostname:
        raise ConnectionError(f"the user's proxy needs a host and one of the schemes {', '.join(_PROXY_PORTS)}")
    try:
        port = proxy.port or _PROXY_PORTS[proxy.scheme]
    except ValueError:  # Its message would quote a part of the URL, which can be a password.
        raise ConnectionError("the URL of the user's proxy has an invalid port") from None
    with anyio.fail_after(CONNECT_TIMEOUT_SECONDS):
        stream = await anyio.connect_tcp(proxy.hostname, port)
        if proxy.scheme != "https":
            return stream
        try:
            context = ssl.create_default_context()
            return await TLSStream.wrap(
                stream, hostname=proxy.hostname, ssl_context=context, standard_compatible=False
            )
        except BaseException:
            await anyio.aclose_forcefully(stream)
            raise


async def open_tunnel(address: Address, proxy: SplitResult | None) -> ByteStream:
    """Return a byte stream to `address`, through `proxy` if there is one. Raise OSError on failure."""
    with anyio.fail_after(CONNECT_TIMEOUT_SECONDS):
        if proxy is None:
            return await anyio.connect_tcp(address.host, address.port)
        stream = BufferedByteStream(await connect_proxy(proxy))
        try:
            if is_http_proxy(proxy):
                await _request_http_tunnel(stream, address, proxy)
            else:
                await _request_socks_tunnel(stream, address, proxy)
        except BaseException as error:
            await anyio.aclose_forcefully(stream)
            if isinstance(error, anyio.IncompleteRead | anyio.DelimiterNotFound | anyio.BrokenResourceError):
                raise ConnectionError("the user's proxy sent an incomplete response") from error
            raise
        return stream


async def _request_http_tunnel(stream: BufferedByteStream, address: Address, proxy: SplitResult) -> None:
    """Send CONNECT for `address` over `stream`. Raise ConnectionError unless the status is 2xx."""
    headers = b"".join(b"%s: %s\r\n" % header for header in build_authorization(proxy))
    await stream.send(f"CONNECT {address} HTTP/1.1\r\nHost: {address}\r\n".encode() + headers + b"\r\n")
    response = await stream.receive_until(b"\r\n\r\n", MAX_HEADER_BYTES)
    status = response.partition(b" ")[2][:3].decode(errors="replace")
    if not status.startswith("2"):
        raise ConnectionError(f"the user's proxy responded to CONNECT with status {status}")


async def _request_socks_tunnel(stream: BufferedByteStream, address: Address, proxy: SplitResult) -> None:
    """Perform the handshake of RFC 1928, with the password authentication of RFC 1929."""

    def encode_with_length(text: str) -> bytes:
        return bytes([len(text.encode())]) + text.encode()

    await stream.send(b"\5\2\0\2" if proxy.username else b"\5\1\0")
    method = (await stream.receive_exactly(2))[1]
    if method == 2:
        login = encode_with_length(unquote(proxy.username or "")) + encode_with_length(
            unquote(proxy.password or "")
        )
        await stream.send(b"\1" + login)
        method = (await stream.receive_exactly(2))[1]
    if method != 0:
        raise ConnectionError("the user's SOCKS proxy refused the login")
    await stream.send(b"\5\1\0\3" + encode_with_length(address.host) + struct.pack("!H", address.port))
    _, status, _, address_type = await stream.receive_exactly(4)
    if status != 0:
        raise ConnectionError(f"the user's SOCKS proxy answered with status {status}")
    address_length = {1: 4, 4: 16}.get(address_type) or (await stream.receive_exactly(1))[0]
    await stream.receive_exactly(address_length + 2)
