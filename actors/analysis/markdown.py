"""Extracts sections, list items, links and `Key: value` headers from Markdown documents."""

import re
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Self

from markdown_it import MarkdownIt
from markdown_it.token import Token

from shipfold.projections.text_encoding import detect_encoding

MAX_HEADER_LINES = 20


@dataclass
class MarkdownDocument:
    """Markdown source text, parsed on first use."""

    text: str

    @classmethod
    def from_bytes(cls, data: bytes | None) -> Self:
        """Decode `data` with its detected encoding. None, for a missing file, gives an empty document."""
        data = data or b""
        return cls(data.decode(detect_encoding(data), errors="replace").replace("\r\n", "\n"))

    @cached_property
    def tokens(self) -> list[Token]:
        return MarkdownIt().enable("table").parse(self.text)

    @property
    def word_count(self) -> int:
        return sum(any(character.isalnum() for character in word) for word in self.text.split())

    @property
    def links(self) -> list[str]:
        inline_tokens = (child for token in self.tokens for child in token.children or ())
        return [str(token.attrs["href"]) for token in inline_tokens if token.type == "link_open"]

    @property
    def list_items(self) -> list[str]:
        """The text of each item of the top-level lists, joined into a single line."""
        item_words: list[list[str]] = []
        for token in self.tokens:
            if token.type == "list_item_open" and token.level == 1:
                item_words.append([])
            elif token.type == "inline" and token.level > 2 and item_words:
                item_words[-1] += token.content.split()
        return [" ".join(words) for words in item_words if words]

    def get_header_values(self, key: str) -> tuple[str, ...]:
        """Return the values of the header `key`, such as `Paths: src/**, lib/`, or of the list below it."""
        header_text = "\n".join(self.text.split("\n", MAX_HEADER_LINES)[:MAX_HEADER_LINES])
        label = rf"^(?:\*\*)?{key}(?:\*\*)?:(?:\*\*(?=\s))?"
        match = re.search(rf"{label}(.*)\n*((?: *[-*] .*\n?)*)", header_text, re.IGNORECASE | re.MULTILINE)
        if not match:
            return ()
        values = match[1].strip() or ",".join(re.findall(r"[-*] (.*)", match[2]))
        if _is_bracketed_list(values):
            values = values[1:-1]
        return tuple(filter(None, (value.strip(" \t`\"'") for value in values.split(","))))

    def get_section(self, title: str) -> MarkdownDocument:
        """Return the content, with subsections, below every heading that contains the words of `title`."""
        lines = self.text.split("\n")
        normalized_title = _normalize_heading(title)
        section_lines: list[str] = []
        start_line: int | None = None
        heading_tag = ""
        for token, inline_token in zip(self.tokens, self.tokens[1:], strict=False):
            if token.type != "heading_open" or not token.map:
                continue
            if start_line is not None and token.tag <= heading_tag:
                section_lines += lines[start_line : token.map[0]]
                start_line = None
            if start_line is None and normalized_title in _normalize_heading(inline_token.content):
                start_line = token.map[1]
                heading_tag = token.tag
        if start_line is not None:
            section_lines += lines[start_line:]
        return MarkdownDocument("\n".join(section_lines).strip())


def _normalize_heading(text: str) -> str:
    """Return the case-folded words of `text` between spaces, so that a substring test matches whole words."""
    words = re.findall(r"\w+", text.casefold().replace("-", ""))
    return f" {' '.join(words)} "


def _is_bracketed_list(text: str) -> bool:
    """Return whether the last character of `text` closes its first bracket, unlike in `[locale]/cart/[id]`."""
    depths = accumulate((character == "[") - (character == "]") for character in text[:-1])
    return text.startswith("[") and text.endswith("]") and all(depths)
