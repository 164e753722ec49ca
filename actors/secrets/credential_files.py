"""Finds the secrets in a file's content, and recognises files that contain credentials."""

import io
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import PurePath

from dotenv.parser import parse_stream

from shipfold.actors.secrets.detection import (
    Secret,
    find_inline_secrets,
    find_variable_secrets,
    is_random,
    is_secret,
)

MAX_VALUE_LENGTH = 1000  # Characters of one value that are examined in an attachment, which may be minified code.
MIN_PASSWORD_LENGTH = 6
_CREDENTIAL_FILE = re.compile(
    r"(.*[-_.])?(credentials?|creds|secrets?|passwords?|(?<!design[-_.])token|api[-_]?keys?)"
    r"(\.(json|ya?ml|toml|ini|txt|csv))?"
    r"|(client_secret|service[-_]?account).*\.json|\.env.*|.*\.(env|pem|key|p12|pfx|jks|keystore|tfvars|tfstate)"
    r"|id_(rsa|dsa|ecdsa|ed25519)|[._]?(netrc|npmrc|pypirc|pgpass|htpasswd)|kubeconfig|auth\.json",
    re.IGNORECASE,
)
_PRIVATE_KEY = re.compile(r"-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----(?P<body>[\w\s+/=:,-]{40,}?)-----END")
_ASSIGNMENT = re.compile(
    r"""^[ \t#;-]*+(?:export +|//\S*:(?=_))?["']?(?P<name>[\w.-]++)["']?[ \t]*[=:][ \t]*(?P<value>.*)""",
    re.MULTILINE,
)
_QUOTED = re.compile(r"""(["'`])(?P<value>.*?)\1[ \t,;]*(#.*)?""")
_STRING_LITERAL = r"""(?P<quote>["'`])(?P<value>(?:\\.|[^\\\n]){1,1000}?)(?P=quote)"""
_OTHER_ENTRIES = (
    # Anywhere in a line: in source code, an inline table or an XML attribute.
    re.compile(rf"""(?<![\w.-])(?P<name>[\w.-]++)["']?\]?[ \t]*(?:=>|:=|[=:])[ \t]*(?={_STRING_LITERAL})"""),
    re.compile(rf"""\([ \t]*["'](?P<name>[\w.-]++)["'],[ \t]*{_STRING_LITERAL}"""),  # define("NAME", "VALUE")
    re.compile(r"<(?P<name>[\w.-]+)>(?P<value>[^<\n]+)</(?P=name)>"),
    re.compile(r"(?:^[ \t]*|\blogin \S+ +)(?P<name>password) +(?P<value>[^\s=:]\S*)", re.MULTILINE),  # netrc
)
_PGPASS_ENTRY = re.compile(r"^[^\s:#]+:(?:\d+|\*):[^\s:]+:(?P<user>[^\s:]+:)(?P<value>.+)", re.MULTILINE)


def has_credential_name(path: PurePath) -> bool:
    """Return whether the file name of `path` is a conventional one for credentials."""
    return bool(_CREDENTIAL_FILE.fullmatch(path.name))


def is_credential_file(path: PurePath, content: bytes) -> bool:
    """Return whether the file is named like credentials, or contains a private key or a generated secret."""
    text = _decode_content(content)
    if has_credential_name(path) or _PRIVATE_KEY.search(text):
        return True
    for name, value in _parse_entries(path, text):
        # A multi-line value is prose, such as the examples in an API description.
        secrets = () if "\n" in value else find_variable_secrets(name, value[:MAX_VALUE_LENGTH])
        if _PRIVATE_KEY.search(value) or any(is_random(secret.value) for secret in secrets):
            return True
    return False


def contains_password(path: PurePath, content: bytes) -> bool:
    """Return whether the file has a password that a user may have chosen, which could also be test data."""
    text = _decode_content(content)
    entries = [*_parse_entries(path, text), *(("", line) for line in text.splitlines() if "://" in line)]
    return any(
        len(secret.value) >= MIN_PASSWORD_LENGTH and " " not in secret.value and not secret.value.isalpha()
        for name, value in entries
        if "\n" not in value
        for secret in find_variable_secrets(name, value[:MAX_VALUE_LENGTH])
    )


def find_file_secrets(path: PurePath, content: bytes) -> Iterator[Secret]:
    """Yield the secrets in a dotenv, JSON, YAML, TOML, INI, XML, netrc, pgpass, PEM, source or token file."""
    text = _decode_content(content)
    for name, value in _parse_entries(path, text):
        yield from find_variable_secrets(name, value, is_granted=True)
    for match in _PRIVATE_KEY.finditer(text):
        yield Secret(path.name, match["body"])
    for match in _PGPASS_ENTRY.finditer(text):
        if is_secret("password", match["value"]):
            yield Secret(path.name, match["value"], match["user"])
            yield Secret(path.name, re.sub(r"\\(.)", r"\1", match["value"]))
    for line in text.splitlines():
        if "://" in line:
            yield from find_inline_secrets(path.name, line)
    if re.fullmatch(r"[^\s=:{]+=*", token := text.strip()):
        name = "secret" if has_credential_name(path) else path.stem
        if is_secret(name, token, is_granted=True):
            yield Secret(path.name, token)


def _decode_content(content: bytes) -> str:
    return re.sub(r"\r\n?", "\n", content.decode(json.detect_encoding(content), errors="replace"))


def _parse_entries(path: PurePath, text: str) -> Iterator[tuple[str, str]]:
    """Yield each name with its value, both as written in the file and as a parser decodes it."""
    with suppress(ValueError, RecursionError):
        yield from _flatten_json("", json.loads(text))
        return
    if path.name.startswith(".env") or path.suffix == ".env":
        for binding in parse_stream(io.StringIO(text)):
            if binding.key and binding.value:
                yield binding.key, binding.value
    for match in _ASSIGNMENT.finditer(text):
        quoted = _QUOTED.fullmatch(match["value"])
        yield match["name"], quoted["value"] if quoted else re.sub(r"^#\s.*|\s#.*", "", match["value"])
    for pattern in _OTHER_ENTRIES:
        yield from ((match["name"], match["value"]) for match in pattern.finditer(text))


def _flatten_json(name: str, node: object) -> Iterator[tuple[str, str]]:
    match node:
        case str():
            yield name, node
        case dict():
            for key, child in node.items():
                yield from _flatten_json(key, child)
        case list():
            for child in node:
                yield from _flatten_json(name, child)
