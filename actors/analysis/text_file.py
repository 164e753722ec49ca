"""Changes a file's text without changing its encoding, its byte order mark, or the bytes outside the change.

The encoding is the one that a byte order mark declares, and otherwise UTF-8. Nothing is detected: a file that
does not decode has an unknown encoding, and takes only changes that are correct in any superset of ASCII.
"""

import re
from codecs import BOM_UTF8, BOM_UTF16_BE, BOM_UTF16_LE
from dataclasses import dataclass
from typing import Self

from shipfold.actors.analysis.line_endings import (
    LINE_ENDING,
    get_dominant_line_ending,
    normalize_line_endings,
    restore_line_endings,
)
from shipfold.events.errors import InvalidInputError

REPLACEMENT_CHARACTER = "\N{REPLACEMENT CHARACTER}"
UNKNOWN_ENCODING_ADVICE = (
    "Use `edit` with ASCII-only `old` and `new`, or `run` a command that reads and writes the file's own encoding."
)
_BOM_CHARACTER = "\N{ZERO WIDTH NO-BREAK SPACE}"
_ENCODING_BY_BOM = {BOM_UTF8: "utf-8", BOM_UTF16_LE: "utf-16-le", BOM_UTF16_BE: "utf-16-be", b"": "utf-8"}
_BINARY_PROBE_LENGTH = 8000  # The same as in git.
_LOWEST_TRAIL_BYTE = "0"  # Of a multibyte character in Shift-JIS, Big5, GBK or GB18030.


@dataclass(frozen=True)
class TextFile:
    """The decoded content of a file, with the information that is needed to encode it again."""

    path: str
    bom: bytes
    encoding: str  # "ascii" if unknown; `text` then has each other byte as a surrogate escape
    text: str

    @classmethod
    def decode(cls, path: str, data: bytes) -> Self:
        """Decode `data`, the content of the file at `path`. Undecodable bytes are preserved."""
        bom = next(bom for bom in _ENCODING_BY_BOM if data.startswith(bom))
        try:
            return cls(path, bom, _ENCODING_BY_BOM[bom], data.removeprefix(bom).decode(_ENCODING_BY_BOM[bom]))
        except UnicodeDecodeError:
            return cls(path, bom, "ascii", data.removeprefix(bom).decode("ascii", "surrogateescape"))

    @property
    def is_binary(self) -> bool:
        return "\0" in self.text[:_BINARY_PROBE_LENGTH]

    @property
    def has_unknown_encoding(self) -> bool:
        return self.encoding == "ascii"

    @property
    def display_text(self) -> str:
        """The text with U+FFFD for each undecodable byte. It must not be written back."""
        return self.text.encode(errors="surrogateescape").decode(errors="replace")

    def replace_content(self, content: str) -> bytes:
        """Return the file's bytes with `content` as its text. Raise InvalidInputError if bytes would be lost."""
        self._require_text()
        if self.has_unknown_encoding:
            raise InvalidInputError(
                f"{self.path} is not valid UTF-8, so rewriting it would lose bytes. {UNKNOWN_ENCODING_ADVICE}"
            )
        self._reject_replacement_character(content)
        return self.encode_document(self._strip_bom(content))

    def count_matches(self, old: str) -> int:
        """Count the matches of `old`, in which LF matches any line ending. Raise InvalidInputError if binary."""
        self._require_text()
        return len(self._compile_pattern(old).findall(self.text))

    def replace_matches(self, old: str, new: str) -> bytes:
        """Return the file's bytes with each `old` replaced by `new`.

        Raise InvalidInputError if that could corrupt the file.
        """
        self._require_text()
        if self.has_unknown_encoding and not (old + new).isascii():
            raise InvalidInputError(f"{self.path} is not valid UTF-8, so `old` and `new` must be ASCII.")
        self._reject_replacement_character(new)
        default_ending = get_dominant_line_ending(self.text)

        def build_replacement(match: re.Match[str]) -> str:
            follows_non_ascii = not self.text[max(0, match.start() - 1) : match.start()].isascii()
            if self.has_unknown_encoding and follows_non_ascii and match[0][0] >= _LOWEST_TRAIL_BYTE:
                raise InvalidInputError(
                    f"{self.path} is not valid UTF-8, and `old` matches directly after a non-ASCII byte, "
                    "where it may be part of a multibyte character. Start `old` at another position."
                )
            if "\r" in old:
                return self._strip_bom(new)
            return restore_line_endings(match[0], self._strip_bom(new), default_ending)

        return self._encode_text(self._compile_pattern(old).sub(build_replacement, self.text))

    def encode_document(self, text: str) -> bytes:
        """Return `text` with this file's encoding, byte order mark and line endings.

        If the encoding is unknown, Markdown gets a character reference for each new non-ASCII character, and
        any other format raises InvalidInputError.
        """
        self._require_text()
        if self.has_unknown_encoding:
            escaped_text = re.sub(r"[^\x00-\x7f\udc80-\udcff]", lambda match: f"&#{ord(match[0])};", text)
            if escaped_text != text and not self.path.lower().endswith((".md", ".markdown")):
                raise InvalidInputError(f"{self.path} is not valid UTF-8, so non-ASCII text cannot be added to it")
            text = escaped_text
        return self._encode_text(restore_line_endings(self.text, text, get_dominant_line_ending(self.text)))

    @property
    def normalized_text(self) -> str:
        return normalize_line_endings(self.text)

    def _encode_text(self, text: str) -> bytes:
        return self.bom + text.encode(self.encoding, "surrogateescape")

    def _strip_bom(self, text: str) -> str:
        """Remove a leading byte order mark. Command output includes it, and `_encode_text` adds it again."""
        return text.removeprefix(_BOM_CHARACTER) if self.bom else text

    def _compile_pattern(self, old: str) -> re.Pattern[str]:
        old = self._strip_bom(old) or old
        if "\r" in old:
            return re.compile(re.escape(old))
        return re.compile(LINE_ENDING.pattern.join(map(re.escape, old.split("\n"))))

    def _require_text(self) -> None:
        if self.is_binary:
            raise InvalidInputError(
                f"{self.path} contains NUL bytes, so it is binary or UTF-16 without a byte order mark. "
                "Change or remove it with a command."
            )

    def _reject_replacement_character(self, text: str) -> None:
        if REPLACEMENT_CHARACTER in text and REPLACEMENT_CHARACTER not in self.text:
            raise InvalidInputError(
                f"The new text for {self.path} contains U+FFFD, which stands for undecodable bytes in tool "
                "output. Copy those bytes with a command. If you mean U+FFFD itself, write it as an escape."
            )
