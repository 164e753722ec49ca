"""Enforces the sandbox's network policy on a browser's pages, by sending all of their traffic through a proxy."""

import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio

from shipfold.actors.browser.app_server import ServedApp
from shipfold.actors.concurrency import unwrap_exception_group
from shipfold.actors.host_config import SandboxSettings
from shipfold.actors.network_addresses import find_url_addresses
from shipfold.actors.sandbox.network.allowlist import build_allowlist
from shipfold.actors.sandbox.network.denials import describe_denial
from shipfold.actors.sandbox.network.proxy import Proxy
from shipfold.actors.sandbox.network.relay import MAX_CONNECTIONS, serve_connections


def build_proxy(settings: SandboxSettings, app: ServedApp) -> Proxy | None:
    """Return the proxy for the pages of `app`, or None if commands have the host's network too."""
    if not settings.enabled or settings.network is True:
        return None
    deployed_address = [] if app.connect_local else find_url_addresses(app.url)[:1]
    return Proxy({*build_allowlist(settings), *deployed_address}, connect_local=app.connect_local)


def explain_denial(proxy: Proxy, url: str) -> str | None:
    """Return the denial message for a page's request to `url`, or None if `proxy` permits it."""
    if not url.startswith(("http", "ws")):
        return None
    addresses = find_url_addresses(url)
    if addresses and not proxy.is_allowed(addresses[0]):
        return describe_denial(addresses[0])
    return None


@asynccontextmanager
async def serve_proxy(proxy: Proxy | None) -> AsyncIterator[list[str]]:
    """Serve `proxy` for the block, and yield the arguments that force all of Chromium's traffic through it."""
    if proxy is None:
        yield []
        return
    with unwrap_exception_group(), socket.create_server(("127.0.0.1", 0)) as listener:
        async with anyio.create_task_group() as task_group:
            task_group.start_soon(
                serve_connections, listener, proxy.handle_client, anyio.Semaphore(MAX_CONNECTIONS)
            )
            yield [
                f"--proxy-server=http://127.0.0.1:{listener.getsockname()[1]}",
                "--proxy-bypass-list=<-loopback>",  # By default, loopback and link-local addresses skip a proxy.
                "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",  # A DNS query can carry data too.
                # The full browser reads the first of these, and the headless shell the second.
                "--webrtc-ip-handling-policy=disable_non_proxied_udp",
                "--force-webrtc-ip-handling-policy=disable_non_proxied_udp",
            ]
            task_group.cancel_scope.cancel()
