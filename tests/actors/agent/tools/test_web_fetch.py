"""The `fetch` tool, against local test servers. Other addresses are classified but never contacted."""

import socket

import anyio
import pytest

from shipfold.actors.agent.tools.web_fetch import MAX_PAGE_BYTES, fetch_page, is_public_address
from shipfold.actors.analysis.document_validation import UNSOURCED_MARKER, mark_unsourced_claims
from shipfold.events.errors import InvalidInputError
from tests.support.mock_site import serve_site

NON_PUBLIC_ADDRESSES = (
    *("127.0.0.1", "10.1.2.3", "172.16.0.1", "192.168.1.1", "169.254.1.1", "100.64.0.1", "0.0.0.0", "224.0.0.1"),
    *("::1", "::", "fe80::1", "fd00::1", "ff02::1", "::ffff:10.0.0.1", "64:ff9b::a00:1", "2002:a00:1::"),
)


def test_only_global_unicast_addresses_are_public():
    assert not any(map(is_public_address, NON_PUBLIC_ADDRESSES))
    assert all(map(is_public_address, ("93.184.216.34", "2606:2800:220:1::1")))


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "2130706433"])
async def test_local_server_is_rejected_by_default(host):
    with serve_site({"/": "private"}) as site, pytest.raises(InvalidInputError, match="private or local"):
        await fetch_page(f"http://{host}:{site.server_port}/")
    assert site.requests == []


async def test_redirect_target_is_validated():
    with (
        serve_site({"/": "private"}) as target_site,
        serve_site({"/": (302, {"Location": target_site.url}, "")}) as redirecting_site,
    ):
        with pytest.raises(InvalidInputError, match="private or local"):
            await fetch_page(redirecting_site.url, (redirecting_site.address,))
        assert target_site.requests == []
        assert await fetch_page(redirecting_site.url, (redirecting_site.address, target_site.address)) == (
            target_site.url,
            "private",
        )


async def test_connection_uses_the_validated_address(monkeypatch):
    resolved_hosts = []

    async def resolve_to_loopback(host, port, **_):
        resolved_hosts.append(host)
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", ("127.0.0.1", port))]

    monkeypatch.setattr(anyio, "getaddrinfo", resolve_to_loopback)
    with serve_site({"/": "hello"}) as site:
        authority = f"wiki.test:{site.server_port}"
        assert (await fetch_page(f"http://{authority}/", ("wiki.test",)))[1] == "hello"
    assert (resolved_hosts, site.requests) == (["wiki.test"], [(authority, "/")])


async def test_page_is_converted_to_text_and_truncated():
    page = '<style>p {}</style><h1>Café</h1><script>x()</script><p>See <a href="/b">more</a> &amp; more.</p>'
    with serve_site({"/": page, "/big": "word " * MAX_PAGE_BYTES}) as site:
        assert (await fetch_page(site.url, (site.address,)))[1] == "Café\nSee more (/b) & more."
        assert len((await fetch_page(f"{site.url}/big", (site.address,)))[1]) < 2 * MAX_PAGE_BYTES


@pytest.mark.parametrize(
    ("path", "expected_error"), [("/gone", "404"), ("/loop", "redirects"), ("/pdf", "unsupported Content-Type")]
)
async def test_fetch_error_names_its_cause(path, expected_error):
    pages = {"/loop": (302, {"Location": "/loop"}, ""), "/pdf": (200, {"Content-Type": "application/pdf"}, "")}
    with serve_site(pages) as site, pytest.raises(InvalidInputError, match=expected_error):
        await fetch_page(site.url + path, (site.address,))


@pytest.mark.parametrize("url", ["file:///notes.txt", "notes", "http://"])
async def test_invalid_or_non_http_url_is_rejected(url):
    with pytest.raises(InvalidInputError):
        await fetch_page(url)


def test_claims_without_a_fetched_source_are_marked_once():
    text = "# A\n\n**Rivals**\n\n- [One](https://a.test/x#top) costs 9.\n- Two is free.\n\n"
    text += "| a |\n|---|\n| 3 |\n\n    code"
    marked = mark_unsourced_claims(text, ["https://a.test/x"])
    assert marked == text.replace("free.", f"free. {UNSOURCED_MARKER}").replace(
        "| 3 |", f"| 3 {UNSOURCED_MARKER} |"
    )
    assert mark_unsourced_claims(marked, ["https://a.test/x"]) == marked
