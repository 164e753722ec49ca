"""The address rules of the restricted network, as pure functions."""

import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shipfold.actors.host_config import SandboxSettings
from shipfold.actors.network_addresses import Address, find_url_addresses, parse_authority
from shipfold.actors.sandbox.network import dns
from shipfold.actors.sandbox.network.allowlist import build_allowlist, find_settings_addresses
from shipfold.actors.sandbox.network.proxy import Proxy
from shipfold.actors.sandbox.network.upstream import select_proxy
from shipfold.events.errors import InvalidInputError
from shipfold.ops.settings import config, trust

MAVEN_SETTINGS = """<settings xmlns="http://maven.example/SETTINGS" xsi:schemaLocation="http://a.example
http://b.example"><!-- <url>https://old.example</url>
--><mirror><url>https://nexus.example:8443/maven</url></mirror></settings>"""


@pytest.mark.parametrize(
    ("authority", "expected"),
    [
        ("Example.COM.", ["example.com:443", "example.com:80"]),
        ("db.example:5432", ["db.example:5432"]),
        ("127.0.0.1:6379", ["localhost:6379"]),
        ("[::ffff:127.0.0.1]:1", ["localhost:1"]),
        ("app.localhost:3000", ["localhost:3000"]),
        ("[2001:DB8:0::1]:80", ["[2001:db8::1]:80"]),
    ],
)
def test_authority_is_normalized(authority, expected):
    assert list(map(str, parse_authority(authority))) == expected


@pytest.mark.parametrize("entry", ["", "*.example.com", "https://example.com", "a:0", "a:65536", "a b", "[1]:80"])
def test_invalid_host_setting_is_refused(entry):
    with pytest.raises(InvalidInputError, match="expected a"):
        config.parse_layer({"sandbox": {"hosts": [entry]}}, "--set")


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("postgresql+psycopg://user:p@ss@db.example/app", ["db.example:5432"]),
        ("jdbc:mysql://localhost:3307/app", ["localhost:3307"]),
        ("mongodb://a.example:1,b.example/app", ["a.example:1", "b.example:27017"]),
        ("redis://:password@[::1]/0", ["localhost:6379"]),
        ("sparse+https://crates.example/index/", ["crates.example:443"]),
        ("https://a.example,https://b.example,direct", ["a.example:443", "b.example:443"]),
        ("sqlite:///app.db", []),
        ("postgres:///app?host=/run/postgresql", []),
        ("unknown://example.com", []),
    ],
)
def test_url_is_parsed_to_addresses(url, expected):
    assert list(map(str, find_url_addresses(url))) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("[global]\nindex-url = https://u:p@pip.example/s\nproxy = http://proxy.example:3128", "pip.example:443"),
        ("; https://a.example\n@x:registry=http://npm.example\nhttps-proxy=http://p.example", "npm.example:80"),
        ('httpsProxy: "http://p.example"\nnpmRegistryServer: "https://yarn.example"', "yarn.example:443"),
        ("GOPROXY=https://go.example,direct # https://comment.example", "go.example:443"),
        (MAVEN_SETTINGS, "nexus.example:8443"),
    ],
)
def test_settings_parser_skips_proxies_and_comments(text, expected):
    assert list(map(str, find_settings_addresses(text))) == [expected]


def test_allowlist_contains_only_defaults_settings_and_grants(tmp_path, monkeypatch):
    (tmp_path / ".npmrc").write_text("registry=https://npm.example")
    variables = {
        "HOME": str(tmp_path),
        "PIP_INDEX_URL": "http://localhost:3141/simple",
        "DATABASE_URL": "postgres://db.example/app",
        "REDIS_URL": "redis://withheld.example",
        "HTTPS_PROXY": "http://user:password@proxy.example:3128",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    proxy = Proxy(build_allowlist(SandboxSettings(hosts=("api.example",), env=("DATABASE_URL", "HTTPS_PROXY"))))
    allowed = ["pypi.org", "npm.example", "localhost:3141", "db.example:5432", "api.example"]
    denied = [
        *("pypi.org:22", "chosen.pypi.org", "pypi.org.example", "db.example", "api.example:8080"),
        *("withheld.example:6379", "proxy.example:3128", "localhost:5432", "192.0.2.1", "2130706433:3141"),
    ]
    assert [entry for entry in allowed + denied if proxy.is_allowed(parse_authority(entry)[0])] == allowed
    assert build_allowlist(SandboxSettings(network=False, hosts=("api.example",))) == ()


@pytest.mark.parametrize(
    ("host", "no_proxy", "is_proxied"),
    [
        ("pypi.org", "", True),
        ("localhost", "", False),
        ("pypi.org", "*", False),
        ("git.corp.example", "other, .corp.example", False),
        ("notcorp.example", "corp.example", True),
        ("corp.example", "corp.example:443", False),
        ("corp.example", "corp.example:8443", True),
        ("192.0.2.7", "192.0.2.0/24", False),
        ("192.0.2.7", "2.7", True),
    ],
)
def test_no_proxy_is_honoured(host, no_proxy, is_proxied):
    proxy = select_proxy(Address(host, 443), "https", {"https": "proxy.example:3128", "no": no_proxy})
    assert (proxy and proxy.geturl()) == ("http://proxy.example:3128" if is_proxied else None)


def test_repository_network_settings_require_trust_unless_disabling():
    assert not trust.get_privileged_settings({"sandbox": {"network": False}})
    # "restricted" would override the user's own `false`.
    for sandbox in ({"network": True}, {"network": "restricted"}, {"hosts": ["a.example"]}):
        assert trust.get_privileged_settings({"sandbox": sandbox})


def test_host_grants_are_merged_across_layers():
    merged = config.merge_layers({"sandbox": {"hosts": ["a.example"]}}, {"sandbox": {"hosts": ["b.example"]}})
    assert merged["sandbox"]["hosts"] == ["a.example", "b.example"]


@given(st.binary(max_size=40))
def test_dns_parser_accepts_any_packet(suffix):
    packet = struct.pack("!6H", 7, 0x0100, 1, 0, 0, 0) + b"\2db" + suffix
    query = dns.parse_query(packet)
    assert query is None or dns.build_response(query, "127.77.0.1")[:2] == packet[:2]
