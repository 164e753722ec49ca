"""The `fetch` tool, which reads public web pages and rejects private and local addresses.

The host of each request is resolved once, and the connection is made to an address that was validated. Neither a
redirect nor DNS rebinding can therefore reach a private network.
"""

import ipaddress
import socket
from html.parser import HTMLParser
from typing import Annotated, override
from urllib.parse import urljoin

import anyio
from msgspec import Meta, Struct
lazy import httpx

from shipfold.actors.agent.tools.base import Tool
from shipfold.actors.runtime.task_context import TaskContext
from shipfold.events.errors import InvalidInputError
from shipfold.events.journal import EffectCompleted
from shipfold.events.limits import MAX_TOOL_OUTPUT_CHARACTERS, MIB
from shipfold.projections.state.transcript import Transcript

MAX_PAGE_BYTES = 2 * MIB
_MAX_REDIRECTS = 5
_TIMEOUT_SECONDS = 30
_FETCH_EFFECT_PREFIX = "opened "  # Stored in journals, followed by the URL.
_GLOBAL_UNICAST = ipaddress.ip_network("2000::/3")  # Other IPv6 addresses are local or embed an IPv4 address.
_HIDDEN_TAGS = ("script", "style", "svg", "template")
_INLINE_TAGS = ("a", "b", "code", "em", "i", "span", "strong")


class FetchArguments(Struct):
    """Read a public web page as text. Only pages read with this tool count as sources."""

    url: str
    start: Annotated[int, Meta(ge=0, description="The character offset, to continue reading a long page.")] = 0


def build_fetch_tools(context: TaskContext) -> list[Tool]:
    """Return `fetch` if the stage sets `web` and the host allows network access."""
    if not context.stage.web or not context.host_settings.sandbox.network:
        return []

    async def fetch_and_record(arguments: FetchArguments) -> str:
        final_url, text = await fetch_page(arguments.url, context.host_settings.fetch_allow)
        for url in {arguments.url, final_url}.difference(list_fetched_urls(context.transcript)):
            await context.append_journal_event(EffectCompleted(_FETCH_EFFECT_PREFIX + url, ""))
        end_offset = arguments.start + MAX_TOOL_OUTPUT_CHARACTERS
        output = f"{final_url}\n\n{text[arguments.start : end_offset]}"
        if len(text) > end_offset:
            output += f"\n[truncated: fetch from start={end_offset}]"
        return output

    return [Tool("fetch", FetchArguments, fetch_and_record, "acts")]


def list_fetched_urls(transcript: Transcript) -> list[str]:
    """Return the URLs that the task has fetched, both as requested and after redirects."""
    effects = transcript.completed_effects
    return [
        effect.removeprefix(_FETCH_EFFECT_PREFIX) for effect in effects if effect.startswith(_FETCH_EFFECT_PREFIX)
    ]


def is_public_address(address: str) -> bool:
    """Return whether `address` is a globally routable unicast IP address."""
    ip = ipaddress.ip_address(address)
    if isinstance(ip, ipaddress.IPv6Address) and (ip not in _GLOBAL_UNICAST or ip.sixtofour or ip.teredo):
        return False
    return ip.is_global and not ip.is_multicast


async def fetch_page(url: str, allowed_hosts: tuple[str, ...] = ()) -> tuple[str, str]:
    """Return the URL after redirects and the text of the page. Raises InvalidInputError on any failure.

    `allowed_hosts` are private hosts that may be fetched, each with an optional port.
    """
    try:
        with anyio.fail_after(_TIMEOUT_SECONDS):
            for _ in range(_MAX_REDIRECTS + 1):
                parsed_url = httpx.URL(url)
                addresses = await _resolve_addresses(parsed_url, allowed_hosts)
                location, text = await _request_page(parsed_url, addresses)
                if not location:
                    return url, text
                url = urljoin(url, location)
    except (httpx.HTTPError, httpx.InvalidURL, OSError, OverflowError, UnicodeError) as error:
        raise InvalidInputError(f"cannot fetch {url}: {str(error) or 'timed out'}") from error
    raise InvalidInputError(f"{url} redirects more than {_MAX_REDIRECTS} times")


async def _resolve_addresses(url: httpx.URL, allowed_hosts: tuple[str, ...]) -> list[str]:
    """Return the IP addresses of `url`. Raises InvalidInputError if any is private and not in `allowed_hosts`."""
    if url.scheme not in ("http", "https") or not url.host or url.userinfo:
        raise InvalidInputError("`url` must be an http or https URL without a user name")
    port = url.port or (443 if url.scheme == "https" else 80)
    records = await anyio.getaddrinfo(url.host, port, type=socket.SOCK_STREAM)
    addresses = list(dict.fromkeys(str(socket_address[0]) for *_, socket_address in records))
    is_allowed = url.host in allowed_hosts or f"{url.host}:{port}" in allowed_hosts
    if not is_allowed and not all(map(is_public_address, addresses)):
        raise InvalidInputError(
            f"{url.host} is a private or local address that is not in the setting `fetch_allow`"
        )
    return addresses


async def _request_page(url: httpx.URL, addresses: list[str]) -> tuple[str, str]:
    """Request `url` from the first of `addresses` that accepts a connection.

    Returns the redirect location and an empty string, or an empty string and the text of the page.
    """
    # Without compression, the size limit also bounds memory use.
    headers = {"Host": url.netloc.decode(), "User-Agent": "shipfold", "Accept-Encoding": "identity"}
    extensions = {"sni_hostname": url.raw_host.decode()}
    address_url = url.copy_with(host=addresses[0])
    # `trust_env` would enable a proxy, which would resolve the host again.
    async with httpx.AsyncClient(trust_env=False, timeout=_TIMEOUT_SECONDS / 2) as client:
        try:
            async with client.stream("GET", address_url, headers=headers, extensions=extensions) as response:
                if response.has_redirect_location:
                    return response.headers["location"], ""
                return "", await _read_text(response)
        except httpx.ConnectError, httpx.ConnectTimeout:
            if len(addresses) == 1:
                raise
    return await _request_page(url, addresses[1:])


async def _read_text(response: httpx.Response) -> str:
    """Return the body as text, truncated near `MAX_PAGE_BYTES`. Raises InvalidInputError if it is not text."""
    content_type = response.headers.get("content-type", "text/plain")
    content_encoding = response.headers.get("content-encoding", "identity")
    if not response.is_success:
        raise InvalidInputError(f"the server returned HTTP status {response.status_code}")
    if content_encoding != "identity":
        raise InvalidInputError(f"unsupported Content-Encoding {content_encoding}: expected an uncompressed page")
    if not any(fragment in content_type for fragment in ("text/", "json", "xml")):
        raise InvalidInputError(f"unsupported Content-Type {content_type}: expected text, JSON or XML")
    body = bytearray()
    async for chunk in response.aiter_raw():
        body += chunk
        if len(body) > MAX_PAGE_BYTES:
            break
    text = body.decode(response.encoding or "utf-8", errors="replace")
    if "html" in content_type:
        return await anyio.to_thread.run_sync(_convert_html_to_text, text)
    return text


def _convert_html_to_text(html: str) -> str:
    """Return the visible text of `html` with normalized whitespace and without blank lines."""
    extractor = _TextExtractor()
    extractor.feed(html)
    extractor.close()
    lines = [" ".join(line.split()) for line in "".join(extractor.fragments).split("\n")]
    return "\n".join(filter(None, lines))


class _TextExtractor(HTMLParser):
    """Collects the visible text of a page in `fragments`, with the target of each link after its text."""

    def __init__(self) -> None:
        super().__init__()
        self.fragments: list[str] = []
        self._open_hidden_tag = ""
        self._link_target = ""

    @override
    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag in _HIDDEN_TAGS and not self._open_hidden_tag:
            self._open_hidden_tag = tag
        if tag == "a":
            self._link_target = dict(attrs).get("href") or ""
        if tag in ("td", "th"):
            self.fragments.append(" | ")
        elif tag not in _INLINE_TAGS:
            self.fragments.append("\n")

    @override
    def handle_endtag(self, tag: str) -> None:
        if tag == self._open_hidden_tag:
            self._open_hidden_tag = ""
        elif tag == "a" and self._link_target and not self._link_target.startswith("#"):
            self.fragments.append(f" ({self._link_target})")

    @override
    def handle_data(self, data: str) -> None:
        if not self._open_hidden_tag:
            self.fragments.append(data)
