"""Evaluates the `text` and `eol` attributes of .gitattributes files, and normalizes line endings as git does."""

import codecs
import os
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from shipfold.actors.git.gitignore import IgnoreRule, is_ignored, parse_ignore_rules

type TextMode = Literal["text", "auto", "binary"]

_LINE = re.compile(r'[ \t]*(?:"(?P<quoted>(?:\\.|[^"\\])*)"|(?P<plain>[^#\s]\S*))(?P<attributes>.*)')
_MACRO_PREFIX = "[attr]"
_PRINTABLE_BYTES = bytes([*b"\b\t\n\f\r\x1b", *range(0x20, 0x7F), *range(0x80, 0x100)])


@dataclass(frozen=True)
class AttributeRule:
    """One line of a .gitattributes file: a pattern or a macro definition."""

    pattern: tuple[IgnoreRule, ...]  # Empty for a macro.
    macro_name: str
    assignments: tuple[str, ...]  # Such as `text`, `-text`, `!text` and `eol=lf`.


def parse_attribute_rules(text: str, depth: int = 0) -> tuple[AttributeRule, ...]:
    """Return the rules in `text`, the content of a .gitattributes file `depth` directories below the root."""
    rules = []
    for line in text.removeprefix("\ufeff").split("\n"):
        if not (match := _LINE.match(line)):
            continue
        pattern = match["plain"] or _unquote_pattern(match["quoted"])
        assignments = tuple(match["attributes"].split())
        if pattern.startswith(_MACRO_PREFIX):
            if depth == 0:
                rules.append(AttributeRule((), pattern.removeprefix(_MACRO_PREFIX), assignments))
        elif not pattern.startswith("!"):
            rules.append(AttributeRule(parse_ignore_rules(pattern, depth), "", assignments))
    return tuple(rules)


def get_text_mode(rules: Sequence[AttributeRule], path: str) -> TextMode:
    """Return whether git converts the line endings of `path` always, only if it looks like text, or never."""
    macros = {"binary": ("-text",)} | {rule.macro_name: rule.assignments for rule in rules if rule.macro_name}
    values: dict[str, str] = {}

    def assign_attributes(assignments: Iterable[str]) -> None:
        """Record `assignments`, which are in order of decreasing precedence."""
        for assignment in assignments:
            name = assignment.lstrip("-!").partition("=")[0]
            if name not in values:
                values[name] = assignment
                assign_attributes(reversed(macros.get(assignment, ())))

    for rule in reversed(rules):
        if is_ignored(rule.pattern, path, is_directory=False):
            assign_attributes(reversed(rule.assignments))
    for name in ("text", "crlf"):  # `crlf` is the legacy name of `text`.
        value = values.get(name)
        if value == f"-{name}":
            return "binary"
        if value == f"{name}=auto":
            return "auto"
        if value in (name, f"{name}=input"):
            return "text"
    return "text" if values.get("eol") in ("eol=lf", "eol=crlf") else "binary"


def normalize_line_endings(content: bytes, mode: TextMode, read_committed: Callable[[], bytes]) -> bytes:
    """Return the blob content for a file. `read_committed` returns the content of its committed version."""
    if mode == "binary" or (mode == "auto" and _is_binary(content)):
        return content
    normalized_content = content.replace(b"\r\n", b"\n")
    committed_content = read_committed()
    if mode == "auto":
        was_committed_with_crlf = b"\r\n" in committed_content and not _is_binary(committed_content)
        return content if was_committed_with_crlf else normalized_content
    # A file that was committed before it had the attribute is normalized only when it is edited.
    is_unmodified = committed_content.replace(b"\r\n", b"\n") == normalized_content
    return committed_content if is_unmodified else normalized_content


def _is_binary(content: bytes) -> bool:
    """Return whether `content` has a NUL, a CR without LF, or over one control character per 128 other bytes."""
    if b"\0" in content or content.count(b"\r") != content.count(b"\r\n"):
        return True
    control_count = len(content.removesuffix(b"\x1a").translate(None, _PRINTABLE_BYTES))
    printable_count = len(content) - control_count - content.count(b"\r") - content.count(b"\n")
    return printable_count // 128 < control_count


def _unquote_pattern(quoted: str) -> str:
    """Decode the C-style escape sequences in `quoted`."""
    return os.fsdecode(codecs.decode(os.fsencode(quoted), "unicode_escape", "ignore").encode("latin-1", "ignore"))
