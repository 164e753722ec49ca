"""Decides which values are secrets, in variables and in shell commands. Pure functions of text."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from urllib.parse import unquote

_SECRET_WORD = re.compile(
    r"\w*(password|passwd|passphrase|secret|token|apikey|secretkey|accesskey|privatekey)"
    r"|pass|pwd|pw|pat|auth|authorization|credentials?|creds|salt|pepper"
)
_KEY_QUALIFIER = re.compile(r"api|app|access|private|encryption|signing|master|license|account|admin|jwt|session")
# The last word of a name that describes a secret without holding one, as in TOKEN_TTL or PASSWORD_FILE.
_METADATA_WORD = re.compile(
    r"id|ids|name|user|username|email|file|filename|path|dir|directory|sock|socket|url|uri|endpoint|host|domain"
    r"|port|ttl|timeout|lifetime|expir\w+|in|at|age|days|hours|minutes|seconds|ms|length|size|limit|count|rounds"
    r"|type|method|mode|provider|driver|backend|strategy|algorithm|alg|header|prefix|issuer|audience|scopes?|arn"
    r"|region|enabled|disabled|required|version|sha|commit|revision|digest|checksum|integrity|fingerprint|address"
    r"|model"
)
_PUBLIC_WORDS = frozenset(("public", "publishable", "pub"))
_PLACEHOLDER = re.compile(
    r"true|false|yes|no|on|off|none|null|nil|undefined|empty|default|required|optional|enabled|disabled|inherit"
    r"|read|write|pass|password|secret|token|key|test|testing|example|dummy|fake|dev|development|local|localhost"
    r"|root|admin|user|guest|postgres|mysql|redis|change[-_ ]?(me|this|it)|todo|123456|[01]|[\W_x]*|\w*[-_]x{3,}"
    r"|.*\.\.\.|<[\w -]*>|\[[\w:. -]*\]|\$(?-i:[A-Z_]+|[a-z_]+)|%\w+%"
    r"|.*(\$\{\w[^{}]{0,200}\}|\{\{[^{}]{1,200}\}\}|\$\(\w[^()]{0,200}\)).*"
    # A phrase such as `not-a-real-key` or `test-secret`, of these words only.
    r"|(?=.*(test|dummy|fake|example|insecure|not))"
    r"((test|testing|dummy|fake|example|insecure|not|a|real|so|very|only|for|ci|dev|my|django|jwt|api"
    r"|secret|key|token|password|pass)([-_ ]|\Z))+"
    r"|(your|replace|insert|enter)[-_ ].*|.*[-_ ]here",
    re.IGNORECASE,
)
_PATH = re.compile(r"(~|\.{1,2})?/[A-Za-z.][a-z._-]*(/[\w.@ -]*)*")
_WORDS = re.compile(r"([A-Z]?[a-z]+|[A-Z]+)([-_. ]([A-Z]?[a-z]+|[A-Z]+))?\d{0,4}")
_URL_LOGIN = re.compile(r"://(?P<user>[^\s/:@'\"]*)(:(?P<password>[^\s/]*))?@(?=[\w\[$/])")
_SHELL_WORD = r"""(?:'[^']*'|"(?:\\.|[^"\\])*"|\\.)(?:'[^']*'|"(?:\\.|[^"\\])*"|\\.|[\w-])*"""
_VALUE = rf"""(?P<value>{_SHELL_WORD}|(?:\\.|[^\s;&|()<>'"`\\])++)"""
_NAMED_VALUES = (
    re.compile(rf"(?<![\w.])(?P<name>[A-Za-z_][\w.-]{{0,100}}+)=(?={_VALUE})"),
    re.compile(rf"(?<!\S)--(?!no-|with|use-|ask-)(?P<name>[\w-]*(password|pass|token|secret|key)) +(?!-){_VALUE}"),
    re.compile(rf"\bconfig set +\S*?(?P<name>[\w.-]++) +{_VALUE}"),
    re.compile(r"""['"](?P<name>[\w-]++): *(?:(?i:bearer|basic|token) +)?(?P<value>[^\s'"]+)['"]"""),
)
_PASSWORD_OPTIONS = (
    re.compile(rf"\b(?:mysql|mariadb)\w* (?:[^;&|\n]*? )?-p{_VALUE}"),
    re.compile(rf"\b(?:sshpass|docker login|mongosh) (?:[^;&|\n]*? )??-p *{_VALUE}"),
    re.compile(rf"\bredis-cli\b[^;&|\n]*? -a +{_VALUE}"),
    re.compile(rf"\bsqlcmd\b[^;&|\n]*? -P *{_VALUE}"),
    re.compile(rf"""\bcurl\b[^;&|\n]*? (?:-u|--user) *['"]?[^\s:'"]*:{_VALUE}"""),
)


@dataclass(frozen=True)
class Secret:
    """`prefix` and `suffix` are the text around `value` at its source, such as `NAME=`."""

    name: str
    value: str = field(repr=False)
    prefix: str = ""
    suffix: str = ""


@dataclass(frozen=True, order=True)
class Span:
    """The position of a secret in a text."""

    start: int
    end: int
    name: str


def split_name(name: str) -> list[str]:
    """Return the lowercase words of a snake_case, kebab-case or camelCase `name`."""
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]


def is_guessable(value: str) -> bool:
    """Return whether `value` is one or two plain words, which an author could also type by coincidence."""
    return bool(_WORDS.fullmatch(value))


def is_random(value: str) -> bool:
    """Return whether `value` looks generated: a long token that keeps alternating between character classes."""
    if not re.fullmatch(r"[\w+/=.:~|-]{16,}", value) or _PATH.fullmatch(value):
        return False
    if re.fullmatch(r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}", value):
        return True
    for token in re.findall(r"[A-Za-z0-9+/]{16,}", value):
        segments = re.findall(r"[A-Z]?[a-z]+|[A-Z]+|\d+", token)
        if len(segments) >= 5 and len(token) / len(segments) < 4.5:
            return True
    return False


def is_secret(name: str, value: str, *, is_granted: bool = False) -> bool:
    """Return whether `value` is a secret. With `is_granted`, a random value is one under a neutral name too."""
    words = split_name(name)
    if _PLACEHOLDER.fullmatch(value) or _PATH.fullmatch(value) or re.match(r"[\w+:]+://", value):
        return False
    if words and (_METADATA_WORD.fullmatch(words[-1]) or not _PUBLIC_WORDS.isdisjoint(words)):
        return False
    if any(map(_SECRET_WORD.fullmatch, words)):
        return True
    if words[-1:] == ["key"] and len(words) > 1:
        return bool(_KEY_QUALIFIER.fullmatch(words[-2])) or not re.fullmatch(r"[a-z_:./-]+|\w{,7}", value)
    return is_granted and is_random(value)


def find_inline_spans(text: str) -> list[Span]:
    """Return the disjoint spans of literal passwords in a shell command, URL or connection string, in order."""
    spans = list(_find_url_spans(text))
    for pattern in (*_NAMED_VALUES, *_PASSWORD_OPTIONS):
        for match in pattern.finditer(text):
            name = match.groupdict().get("name", "password")
            source = match["value"]
            is_expanded = not source.startswith("'") and re.search(r"(?<!\\)(\$[A-Za-z_{(]|\$$|`)", source)
            if not is_expanded and is_secret(name, source.strip("'\"")):
                spans.append(Span(*match.span("value"), name))
    disjoint_spans: list[Span] = []
    for span in sorted(spans):
        if not disjoint_spans or span.start >= disjoint_spans[-1].end:
            disjoint_spans.append(span)
    return disjoint_spans


def _find_url_spans(text: str) -> Iterator[Span]:
    for match in _URL_LOGIN.finditer(text):
        if match["password"] and not _PLACEHOLDER.fullmatch(match["password"]):
            yield Span(*match.span("password"), "password")
        if is_random(match["user"]):
            yield Span(*match.span("user"), "token")


def find_inline_secrets(name: str, text: str) -> Iterator[Secret]:
    """Yield the passwords inside `text`, as written and percent-decoded, each labelled `name`."""
    for span in find_inline_spans(text):
        source = text[span.start : span.end]
        prefix = re.split(r"[\s/;&?]", text[max(0, span.start - 100) : span.start])[-1]
        yield Secret(name, source, prefix, "@" if text.startswith("@", span.end) else "")
        yield Secret(name, unquote(source.strip("'\"")))


def find_variable_secrets(name: str, value: str, *, is_granted: bool = False) -> Iterator[Secret]:
    """Yield the secrets in one variable or setting: all of `value`, or the passwords inside it."""
    value = value.strip()
    if is_secret(name, value, is_granted=is_granted):
        yield Secret(name, value, f"{name}=")
        if credentials := re.fullmatch(r"(?i:bearer|basic|token) +(\S+)", value):
            yield Secret(name, credentials[1])
    yield from find_inline_secrets(name, value)
    if "://" in value and re.search("hook", f"{name} {value}", re.IGNORECASE):
        yield from (Secret(name, segment) for segment in re.split("[/?=&]", value)[3:] if is_random(segment))
