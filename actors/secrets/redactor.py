"""Replaces known secret values in text with placeholders that name them."""

import base64
import html
import json
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate, takewhile
from urllib.parse import quote, quote_plus, unquote

from shipfold.actors.sandbox.terminal_escapes import ESCAPE_SEQUENCE
from shipfold.actors.secrets.detection import Secret, Span, is_guessable

MIN_VALUE_LENGTH = 6  # A shorter value is matched only together with its prefix, such as `NAME=`.
FRAGMENT_LENGTH = 12  # The shortest head or tail that identifies a value which a program has truncated.
MIN_PARTIAL_LENGTH = 4  # The shortest head that is redacted at the end of incomplete output.
MIN_UNIQUE_LENGTH = 8  # The characters that a head must have after a prefix which all keys of its type share.
# Such as `sk-ant-api03-`, `github_pat_`, or the header and claims of a JSON Web Token.
_KEY_TYPE_PREFIX = re.compile(r"eyJ[\w-]+\.[\w-]+\.|(?:[a-z]+\d{0,2}[-_]){0,3}")
PLACEHOLDER = re.compile(r"\[redacted:(?P<name>[\w.-]+)\]")


def format_placeholder(name: str) -> str:
    safe_name = re.sub(r"[^\w.-]", "_", name)
    return f"[redacted:{safe_name}]"


@dataclass(frozen=True)
class Pattern:
    """One encoding of a secret. A match of `text` is replaced, except for its prefix and suffix."""

    name: str
    text: str = field(repr=False)
    value: str = field(repr=False)  # the same for all encodings of one value
    is_guessable: bool = False  # matches whole words only
    prefix_length: int = 0
    suffix_length: int = 0
    is_fragment: bool = False  # `text` is the head or tail of `value`; a match extends as far as they agree

    def find_spans(self, text: str) -> Iterator[Span]:
        index = -1
        while (index := text.find(self.text, index + 1)) >= 0:
            start, end = index, index + len(self.text)
            if self.is_guessable and (_splits_word(text, start) or _splits_word(text, end)):
                continue
            if self.is_fragment and self.value.startswith(self.text):
                end = start + _get_common_prefix_length(self.value, text[start : start + len(self.value)])
            elif self.is_fragment:
                start = end - _get_common_prefix_length(
                    self.value[::-1], text[max(0, end - len(self.value)) : end][::-1]
                )
            yield Span(start + self.prefix_length, end - self.suffix_length, self.name)


def _get_common_prefix_length(left: str, right: str) -> int:
    """Return the length of the common prefix of `left` and `right`."""
    return sum(takewhile(bool, map(str.__eq__, left, right, strict=False)))


def _splits_word(text: str, index: int) -> bool:
    """Return whether `index` is inside a word. Color codes and escape sequences do not count as words."""
    if not index or not re.fullmatch(r"\w\w", text[index - 1 : index + 1]):
        return False
    return not re.search(r"(\x1b\[[\d;]*m|\\[nrt]|%[0-9A-F]{2})\Z", text[max(0, index - 20) : index])


def _list_encodings(value: str) -> list[str]:
    """Return `value` in its JSON, Python, shell, URL, HTML and base64 encodings."""
    data = value.encode(errors="replace")
    json_text = json.dumps(value)[1:-1]
    encodings = [
        value,
        json_text,
        json_text.replace("/", "\\/"),
        re.sub("[<>&]", lambda match: f"\\u{ord(match[0]):04x}", json_text),
        json.dumps(json_text)[1:-1],
        json.dumps(value, ensure_ascii=False)[1:-1],
        repr(value)[1:-1],
        repr(f'"{value}')[2:-1],
        value.replace("'", "'\\''"),
        value.replace("'", "'\"'\"'"),
        re.sub(r'["$`\\]', r"\\\g<0>", value),
        re.sub(r"[^\w%+./:=@-]", r"\\\g<0>", value),
        unquote(value),
        quote(quote(data, "")),
        quote_plus(data),
        *(quote(data, safe) for safe in ("", "/", "!*'()")),
        html.escape(value),
        html.escape(value, quote=False),
        html.escape(value).replace("&#x27;", "&apos;"),
    ]
    if len(data) >= FRAGMENT_LENGTH:
        for offset in range(3):  # the alignment depends on what precedes the value, as in basic authentication
            encodings.append(base64.b64encode(data[offset : offset + (len(data) - offset) // 3 * 3]).decode())
    return [encoding for encoding in encodings if encoding.isprintable() or encoding == value]


def _get_head(value: str) -> str:
    """Return the shortest head that identifies `value`, and not merely its type of key."""
    prefix_length = len(value) - len(_KEY_TYPE_PREFIX.sub("", value, count=1))
    return value[: max(FRAGMENT_LENGTH, prefix_length + MIN_UNIQUE_LENGTH)]


def build_patterns(secret: Secret, min_length: int = MIN_VALUE_LENGTH) -> Iterator[Pattern]:
    """Yield the patterns for `secret`. Each is a single line, so a multi-line value is matched line by line."""
    name = secret.name
    placeholder = format_placeholder(name)
    yield Pattern(name, placeholder, placeholder)  # so that no file is committed with the placeholder in it
    lines = [line.strip() for line in secret.value.replace("\0", "\n").splitlines()]
    if len(lines) == 1 and secret.prefix:
        text = secret.prefix + lines[0] + secret.suffix
        yield Pattern(name, text, text, True, len(secret.prefix), len(secret.suffix))
    for line in lines:
        if len(line) < min_length or line.startswith("-----"):
            continue
        is_word = is_guessable(line) or len(line) < MIN_VALUE_LENGTH
        for encoding in _list_encodings(line):
            yield Pattern(name, encoding, line, is_word)
        if not is_word and len(line) > FRAGMENT_LENGTH + MIN_PARTIAL_LENGTH:
            for fragment in (_get_head(line), line[-FRAGMENT_LENGTH:]):
                if not re.fullmatch(r"[a-z_. -]+", fragment):
                    yield Pattern(name, fragment, line, is_fragment=True)


class Redactor:
    """Removes secrets from decoded text. It is never applied to code, paths or the arguments of a tool."""

    def __init__(self, patterns: Iterable[Pattern] = ()) -> None:
        self.patterns = list(dict.fromkeys(patterns))

    def exempt_project_text(self, text: str, *, only_guessable: bool = False) -> None:
        """Stop redacting the values that occur in `text`, which is part of the project and must stay intact."""
        candidates = [pattern for pattern in self.patterns if pattern.is_guessable or not only_guessable]
        matches = {pattern for pattern in candidates if pattern.text in text}
        values = {pattern.value for pattern in matches if not pattern.is_fragment}
        self.patterns = [
            pattern for pattern in self.patterns if pattern not in matches and pattern.value not in values
        ]

    def find_secret_name(self, content: bytes) -> str | None:
        """Return the name of a secret whose value or placeholder is in `content`, or None."""
        text = content.decode(errors="replace")
        return next((span.name for span in self._find_spans(text)), None)

    def redact_text(self, text: str, *, start: int = 0, is_incomplete: bool = False) -> str:
        """Return `text[start:]` without secrets, including the rest of one that begins before `start`.

        With `is_incomplete`, the text may end in the middle of a secret, whose head is then redacted too.
        """
        spans = list(self._find_spans(text))
        if is_incomplete:
            spans += self._find_partial_spans(text)
        pieces: list[str] = []
        position = start
        for span in sorted(spans, key=lambda span: (span.start, -span.end, span.name)):
            if span.end > position:
                if span.start >= position or not pieces:
                    pieces += [text[position : span.start], format_placeholder(span.name)]
                position = span.end
        return "".join(pieces) + text[position:]

    def redact_bytes(self, content: bytes) -> bytes:
        """Return `content` without secrets. All other bytes are preserved, whatever their encoding."""
        return self.redact_text(content.decode(errors="surrogateescape")).encode(errors="surrogateescape")

    def _find_spans(self, text: str) -> Iterator[Span]:
        """Yield the spans of the secrets in `text`, including those that escape sequences split."""
        for pattern in self.patterns:
            yield from pattern.find_spans(text)
        if not self.patterns or "\x1b" not in text:
            return
        segments = ESCAPE_SEQUENCE.split(text)
        plain_text = "".join(segments)
        # For each sequence, its index in `plain_text`, and the total length of the sequences before it.
        sequence_indexes = list(accumulate(map(len, segments[:-1])))
        removed_lengths = list(accumulate(map(len, ESCAPE_SEQUENCE.findall(text)), initial=0))
        for pattern in self.patterns:
            for span in pattern.find_spans(plain_text):
                start = span.start + removed_lengths[bisect_right(sequence_indexes, span.start)]
                end = span.end + removed_lengths[bisect_left(sequence_indexes, span.end)]
                yield Span(start, end, span.name)

    def _find_partial_spans(self, text: str) -> Iterator[Span]:
        text = text.removesuffix("\N{REPLACEMENT CHARACTER}")  # the first bytes of a multi-byte character
        for pattern in self.patterns:
            for length in range(len(pattern.text), pattern.prefix_length + MIN_PARTIAL_LENGTH - 1, -1):
                if text.endswith(pattern.text[:length]):
                    yield Span(len(text) - length + pattern.prefix_length, len(text), pattern.name)
                    break
