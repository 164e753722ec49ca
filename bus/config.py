"""Connection settings for an external NATS server or cluster.

The `NATS_*` environment variables have the same names as those of the `nats` command.
"""

import re
import ssl
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from shipfold.events.errors import InvalidInputError
from shipfold.events.limits import OUTAGE_TIMEOUT_SECONDS

MAX_REPLICAS = 5
MAX_OUTAGE_TIMEOUT_SECONDS = 1_000_000
_USER_SEED_PATTERN = rb"\bSU[A-Z2-7]{56}\b"


@dataclass(frozen=True)
class BusConfig:
    """The address, credentials and timeout of a NATS connection."""

    url: str = ""  # Comma-separated for a cluster. Empty selects the embedded server.
    client_options: dict[str, Any] = field(default_factory=dict, repr=False)  # Arguments of `Client.connect`.
    replica_count: int | None = None
    outage_timeout_seconds: float = OUTAGE_TIMEOUT_SECONDS


def load_bus_config(env: Mapping[str, str]) -> BusConfig:
    """Build a BusConfig from the variables in `env`. Raise InvalidInputError if a value is invalid."""
    timeout_seconds = (
        _parse_integer(env, "SHIPFOLD_OUTAGE_SECONDS", MAX_OUTAGE_TIMEOUT_SECONDS) or OUTAGE_TIMEOUT_SECONDS
    )
    url = ",".join(env.get("NATS_URL", "").replace(",", " ").split())
    if not url:
        return BusConfig(outage_timeout_seconds=timeout_seconds)
    client_options: dict[str, Any] = parse_url_credentials(url)
    for option in ("user", "password", "token"):
        if value := env.get(f"NATS_{option.upper()}"):
            client_options[option] = value
    for variable, option in (("NATS_CREDS", "user_credentials"), ("NATS_NKEY", "nkeys_seed")):
        if path := _resolve_readable_path(env, variable):
            if not re.search(_USER_SEED_PATTERN, Path(path).read_bytes()):
                raise InvalidInputError(f"invalid {variable}: {path} contains no NATS user NKey seed")
            client_options[option] = path
    if tls_context := _build_tls_context(env):
        client_options["tls"] = tls_context
    replica_count = _parse_integer(env, "SHIPFOLD_REPLICAS", MAX_REPLICAS)
    return BusConfig(url, client_options, replica_count, timeout_seconds)


def parse_url_credentials(url: str) -> dict[str, str]:
    """Return the credentials in the first address of `url` as client options.

    As options they apply to every server, including servers that the client discovers later.
    Raise InvalidInputError if the address cannot be parsed.
    """
    try:
        parts = urlsplit(url.split(",")[0])
    except ValueError as error:
        raise InvalidInputError(f"NATS_URL is not a valid URL: {error}") from error
    if parts.password:
        return {"user": unquote(parts.username or ""), "password": unquote(parts.password)}
    return {"token": unquote(parts.username)} if parts.username else {}


def _build_tls_context(env: Mapping[str, str]) -> ssl.SSLContext | None:
    """Return a context for NATS_CA, NATS_CERT and NATS_KEY, or None if neither of the first two is set."""
    ca_path = _resolve_readable_path(env, "NATS_CA")
    certificate_path = _resolve_readable_path(env, "NATS_CERT")
    key_path = _resolve_readable_path(env, "NATS_KEY")
    if not (ca_path or certificate_path):
        return None
    try:
        tls_context = ssl.create_default_context(cafile=ca_path)
        if certificate_path:
            tls_context.load_cert_chain(certificate_path, key_path, password="")
    except ssl.SSLError as error:
        raise InvalidInputError(
            f"NATS_CA, NATS_CERT and NATS_KEY must be PEM files, with a matching certificate and key: {error}"
        ) from error
    return tls_context


def _resolve_readable_path(env: Mapping[str, str], variable: str) -> str | None:
    """Return the absolute path in `variable`, or None if it is unset. Raise InvalidInputError if unreadable."""
    if not env.get(variable):
        return None
    path = Path(env[variable]).expanduser().resolve()
    try:
        path.open().close()
    except OSError as error:
        raise InvalidInputError(f"invalid {variable}: cannot read {path}: {error.strerror}") from error
    return str(path)


def _parse_integer(env: Mapping[str, str], variable: str, maximum: int) -> int | None:
    """Return the value of `variable`, or None if it is unset. Raise InvalidInputError unless in 1..`maximum`."""
    text = env.get(variable, "").strip()
    if not text:
        return None
    if not (text.isdecimal() and 1 <= int(text) <= maximum):
        raise InvalidInputError(f"invalid {variable}: expected an integer from 1 to {maximum}, got {text!r}")
    return int(text)
