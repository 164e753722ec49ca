"""Escapes untrusted text from specs, models and commands for Markdown, commit messages and forges."""

import re
from collections.abc import Iterable, Sequence

_INLINE_SYNTAX = re.compile(r"[\\`*\[\]<>|~&$]|(?<![^\W_])_|_(?![^\W_])")
_BLOCK_MARKER = re.compile(r"^(\d+(?=[.)])|(?=[-+#=]))")
# On a forge, "@name" notifies a user, and "fixes #1" or "fixes URL" closes an issue. A word joiner disables both.
# "[skip ci]" and its variants disable CI, and a squash merge copies the pull request's body into a commit.
_FORGE_DIRECTIVE = re.compile(
    r"(@(?=\w)|#(?=\d)|:(?=//)|\bwww(?=\.)|\bGH-(?=\d)"
    r"|\[(?=(?:skip|no)[ _-](?:ci|actions)|(?:ci|actions)[ _-]skip))",
    re.IGNORECASE,
)
_WORD_JOINER = "\u2060"
_WORD_JOINER_ENTITY = "&#8288;"
_TRAILER_KEY = re.compile(r"^[ \t]*(?:[A-Za-z0-9-]+|BREAKING CHANGE)(?=[ \t]*:)", re.MULTILINE)
# `git am` reads these lines as the start of a patch.
_PATCH_START = re.compile(r"^(?=---|diff -)", re.MULTILINE)
_AUTOSQUASH_PREFIX = re.compile(r"^(?:fixup|squash|amend)(?=!)")  # Commands to `git rebase --autosquash`.
_CONTROL_CHARACTERS = re.compile(
    r"\x1b\[[0-9;]*m|[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u202a-\u202e\u2066-\u2069]"
)


def strip_control_characters(text: str) -> str:
    """Remove terminal control sequences and bidirectional formatting characters from `text`."""
    return _CONTROL_CHARACTERS.sub("", text)


def neutralize_text(source: str, joiner: str = _WORD_JOINER) -> str:
    """Remove control characters from `source`; insert `joiner` into mentions, references and CI directives."""
    return _FORGE_DIRECTIVE.sub(rf"\1{joiner}", strip_control_characters(source))


def neutralize_commit_message(message: str) -> str:
    """Apply `neutralize_text` to `message`, and disable its trailers and git directives. Idempotent."""
    subject, newline, body = neutralize_text(message).strip().partition("\n")
    subject = _AUTOSQUASH_PREFIX.sub(rf"\g<0>{_WORD_JOINER}", subject)
    body = _TRAILER_KEY.sub(rf"\g<0>{_WORD_JOINER}", body)
    return subject + newline + _PATCH_START.sub(_WORD_JOINER, body)


def escape_markdown(text: str) -> str:
    """Return one line of Markdown that renders `text` literally and triggers no action on a forge."""
    escaped = _INLINE_SYNTAX.sub(r"\\\g<0>", _collapse_whitespace(text))
    return _BLOCK_MARKER.sub(r"\1\\", neutralize_text(escaped, _WORD_JOINER_ENTITY))


def format_inline_code(text: str) -> str:
    """Return `text` as a Markdown code span, or "" if it is blank."""
    text = _collapse_whitespace(text)
    if not text:
        return ""
    delimiter = _build_backtick_delimiter(text, min_length=1)
    padding = " " if "`" in text else ""
    return f"{delimiter}{padding}{text}{padding}{delimiter}"


def split_code_spans(text: str) -> list[str]:
    """Split `text` at single backticks. The parts at odd indexes are the contents of the code spans."""
    return re.split(r"(?<!`)`([^`\n]+)`(?!`)", text)


def format_prose(text: str) -> str:
    """Like `escape_markdown`, but preserve the code spans in `text`."""
    formatted_parts = []
    for index, part in enumerate(split_code_spans(_collapse_whitespace(text))):
        if index % 2:
            formatted_parts.append(format_inline_code(part))
        else:
            # The pattern excludes the spaces next to a code span, which `escape_markdown` would strip.
            formatted_parts.append(re.sub(r"\S(.*\S)?", lambda match: escape_markdown(match[0]), part))
    return "".join(formatted_parts)


def format_code_block(text: str) -> str:
    """Return `text` as a fenced Markdown code block."""
    # GitLab executes a line that starts with a slash, and a truncated report may lose the closing fence.
    text = re.sub(r"(?m)^/", " /", strip_control_characters(text).strip("\n"))
    fence = _build_backtick_delimiter(text, min_length=3)
    return f"{fence}text\n{text}\n{fence}"


def format_bullet_list(lines: Iterable[str], indent: str = "") -> str:
    return "\n".join(f"{indent}- {line}" for line in lines)


def format_table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return a Markdown table, or "" if `rows` is empty. A trailing colon in a header right-aligns its column."""
    escaped_rows = [[re.sub(r"(?<!\\)\|", r"\\|", cell) for cell in row] for row in rows]
    if not escaped_rows:
        return ""
    header_row = [header.removesuffix(":") for header in headers]
    delimiter_row = ["--:" if header.endswith(":") else "---" for header in headers]
    return "\n".join(f"| {' | '.join(row)} |" for row in (header_row, delimiter_row, *escaped_rows))


def _collapse_whitespace(text: str) -> str:
    return " ".join(strip_control_characters(text).split())


def _build_backtick_delimiter(text: str, min_length: int) -> str:
    """Return at least `min_length` backticks, and more than any consecutive backticks in `text`."""
    longest_sequence = max(map(len, re.findall("`+", text)), default=0)
    return "`" * max(min_length, longest_sequence + 1)
