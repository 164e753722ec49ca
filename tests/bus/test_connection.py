"""Connections to external servers: credentials, server limits and invalid variables."""

import base64
import json

import nacl.signing
import nkeys
import pytest

from shipfold.bus.config import load_bus_config
from shipfold.events.errors import BusUnavailableError, InvalidInputError, ShipfoldError
from shipfold.ops import bootstrap
from tests.support.histories import append_text, read_texts
from tests.support.nats_servers import run_external_server


def generate_key_pair(prefix_byte):
    return nkeys.from_seed(nkeys.encode_seed(bytes(nacl.signing.SigningKey.generate()), prefix_byte))


def encode_base64url(data):
    return base64.urlsafe_b64encode(data).rstrip(b"=")


def sign_jwt(issuer, subject, **claims):
    """Return a NATS JWT for the key pair `subject`, signed by the key pair `issuer`."""
    header = {"typ": "JWT", "alg": "ed25519-nkey"}
    body = {"iss": issuer.public_key.decode(), "sub": subject.public_key.decode(), "nats": claims | {"version": 2}}
    signing_input = b".".join(encode_base64url(json.dumps(part).encode()) for part in (header, body))
    return (signing_input + b"." + encode_base64url(issuer.sign(signing_input))).decode()


async def test_credentials_file_authenticates(tmp_path, monkeypatch):
    operator = generate_key_pair(nkeys.PREFIX_BYTE_OPERATOR)
    system_account = generate_key_pair(nkeys.PREFIX_BYTE_ACCOUNT)
    account = generate_key_pair(nkeys.PREFIX_BYTE_ACCOUNT)
    user = generate_key_pair(nkeys.PREFIX_BYTE_USER)
    user_limits = dict.fromkeys(("subs", "data", "payload"), -1)
    account_limits = user_limits | dict.fromkeys(
        ("conn", "mem_storage", "disk_storage", "streams", "consumer"), -1
    )
    server_config = {
        "operator": sign_jwt(operator, operator, type="operator"),
        "system_account": system_account.public_key.decode(),
        "resolver": "MEMORY",
        "resolver_preload": {
            system_account.public_key.decode(): sign_jwt(operator, system_account, type="account"),
            account.public_key.decode(): sign_jwt(operator, account, type="account", limits=account_limits),
        },
        "jetstream": {"store_dir": "store"},
    }
    (tmp_path / "user.creds").write_text(
        f"-----BEGIN NATS USER JWT-----\n{sign_jwt(account, user, type='user', **user_limits)}\n"
        f"------END NATS USER JWT------\n\n-----BEGIN USER NKEY SEED-----\n{user.seed.decode()}\n"
        "------END USER NKEY SEED------\n"
    )
    with run_external_server(tmp_path, server_config) as url:
        monkeypatch.setenv("NATS_URL", url)
        monkeypatch.setattr("shipfold.bus.connection.CONNECT_TIMEOUT_SECONDS", -1)
        with pytest.raises(BusUnavailableError, match="Authorization Violation"):
            await bootstrap.open_bus().__aenter__()
        monkeypatch.setattr("shipfold.bus.connection.CONNECT_TIMEOUT_SECONDS", 60)
        monkeypatch.setenv("NATS_CREDS", "user.creds")
        async with bootstrap.open_bus() as bus:
            assert (await append_text(bus, "authenticated")).position == 1


@pytest.mark.parametrize(
    ("server_config", "env", "expected_error"),
    [
        ({}, {}, "JetStream is disabled"),
        ({"jetstream": {"store_dir": "store"}}, {"SHIPFOLD_REPLICAS": "3"}, "SHIPFOLD_REPLICAS"),
    ],
)
async def test_unsuitable_server_error_names_cause(tmp_path, monkeypatch, server_config, env, expected_error):
    with run_external_server(tmp_path, server_config) as url:
        for name, value in ({"NATS_URL": url} | env).items():
            monkeypatch.setenv(name, value)
        with pytest.raises(ShipfoldError, match=expected_error):
            await bootstrap.open_bus().__aenter__()


async def test_large_event_round_trips_with_small_max_payload(tmp_path, monkeypatch):
    with run_external_server(tmp_path, {"max_payload": 8192, "jetstream": {"store_dir": "store"}}) as url:
        monkeypatch.setenv("NATS_URL", url)
        async with bootstrap.open_bus() as bus:
            await append_text(bus, "x" * 50_000)
            assert [len(text) for text in await read_texts(bus)] == [50_000]


@pytest.mark.parametrize(
    ("variable", "value"),
    [("NATS_CREDS", "missing"), ("NATS_CA", __file__), ("NATS_CREDS", __file__), ("SHIPFOLD_REPLICAS", "9")],
    ids=["missing credentials", "invalid CA", "invalid credentials", "too many replicas"],
)
def test_invalid_variable_is_named_in_error(variable, value):
    with pytest.raises(InvalidInputError, match=variable):
        load_bus_config({"NATS_URL": "nats://127.0.0.1:1", variable: value})
