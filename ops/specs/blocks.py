"""Parses Markdown, plain text or JSON into a flat list of headings, list items, table rows, prose and code."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from textwrap import dedent
from typing import Any, Literal

import msgspec
from markdown_it import MarkdownIt
from markdown_it.token import Token

from shipfold.projections.markup import strip_control_characters

LABEL_LEVEL = 7  # The level of a label: a line that acts as a heading without heading markup.

_FRONT_MATTER = re.compile(r"\A\s*---\n(\w[\w-]*:.*?)\n---\n", re.DOTALL)
_NON_MARKDOWN_BULLET = re.compile(
    r"^([ \t]*)(?:[•◦▪■●○‣\u2043∙·☐☑☒✓✔✅⬜\uf0b7]\ufe0f?[ \t]*"
    r"|(?:[\u2013\u2014]|\(\d{1,3}\)|\(?[a-z]\)|\[[ xX]?\])[ \t]+)",
    re.MULTILINE,
)
_HEADING_WITHOUT_SPACE = re.compile(r"^(#{1,6})(?=[^\W\d_])", re.MULTILINE)
_LIST_MARKER = re.compile(r"^[ \t]*(?:[-*+]|\d{1,9}[.)])[ \t]")
_CHECKBOX = re.compile(r"^\[[ xX~-]?\](?:\s+|$)")
_LABEL_LINE = re.compile(r"(?:\*\*|__)[^*_]{1,80}(?:\*\*|__):?|[^.!?]{1,80}:")
_JSON_TITLE_KEYS = ("title", "text", "description", "project")


@dataclass(frozen=True)
class Block:
    """One element of a document."""

    kind: Literal["heading", "item", "row", "prose", "code"]
    text: str
    level: int = 0  # Headings only.
    cells: tuple[tuple[str, str], ...] = ()  # Rows only: (column name, cell text) pairs.
    is_numbered: bool = False  # Items only: whether the list is ordered.


def parse_blocks(text: str, label_pattern: re.Pattern[str]) -> list[Block]:
    """Return the blocks of `text`. A line that matches `label_pattern` is a heading even without markup."""
    if text.lstrip().startswith(("{", "[")) and not find_json_error(text):
        return list(_parse_json_value(msgspec.json.decode(text), 1))

    blocks = []
    if front_matter := _FRONT_MATTER.match(text):
        text = text[front_matter.end() :]
        for title in re.findall(r"(?m)^title:(.+)", front_matter[1]):
            blocks.append(Block("heading", title.strip("'\" "), 1))
    text = strip_control_characters(text).replace("\xa0", " ")
    text = _NON_MARKDOWN_BULLET.sub(r"\1- ", text)
    text = _HEADING_WITHOUT_SPACE.sub(r"\1 ", text)
    return [*blocks, *_parse_markdown(text, label_pattern)]


def strip_emphasis(text: str) -> str:
    """Return `text` without emphasis and code markers, and with its whitespace collapsed."""
    return " ".join(re.sub(r"[*`]|\b_+|(?<!_)_+\b", "", text).split())


def find_json_error(text: str) -> str:
    """Return the reason why `text` cannot be parsed as a JSON spec, or an empty string."""
    try:
        list(_parse_json_value(msgspec.json.decode(text), 1))
    except (ValueError, RecursionError) as error:
        return str(error)
    return ""


def _parse_markdown(text: str, label_pattern: re.Pattern[str]) -> Iterator[Block]:
    tokens = iter(MarkdownIt("commonmark").enable("table").disable("inline").parse(text))
    for token in tokens:
        match token.type:
            case "heading_open":
                # A setext heading includes all preceding lines of its paragraph.
                *preceding_lines, heading = next(tokens).content.split("\n")
                yield from _parse_prose(preceding_lines, label_pattern)
                yield Block("heading", strip_emphasis(heading), int(token.tag[1]))
            case "list_item_open":
                yield from _parse_list_item(token, tokens, label_pattern)
            case "table_open":
                yield from _parse_table(_take_nested_tokens(token, tokens))
            case "inline":
                yield from _parse_prose(token.content.split("\n"), label_pattern)
            case "code_block" if _LIST_MARKER.match(token.content):  # An indented list in plain text.
                yield from _parse_markdown(dedent(token.content).lstrip(), label_pattern)
            case "fence" | "code_block":
                yield Block("code", token.content.rstrip())


def _take_nested_tokens(opening_token: Token, tokens: Iterator[Token]) -> list[Token]:
    """Consume `tokens` through the one that closes `opening_token`, and return those in between."""
    nested_tokens = []
    while (token := next(tokens)).level > opening_token.level:
        nested_tokens.append(token)
    return nested_tokens


def _build_label(line: str) -> Block:
    return Block("heading", strip_emphasis(line), LABEL_LEVEL)


def _parse_prose(lines: list[str], label_pattern: re.Pattern[str]) -> Iterator[Block]:
    """Split the `lines` of a paragraph into labels and prose."""
    paragraph_lines: list[str] = []
    for line in map(str.strip, lines):
        is_leading_label = not paragraph_lines and _LABEL_LINE.fullmatch(line)
        if is_leading_label or label_pattern.fullmatch(strip_emphasis(line)):
            if paragraph_lines:
                yield _build_prose(paragraph_lines)
            paragraph_lines = []
            yield _build_label(line)
        else:
            paragraph_lines.append(line)
    if paragraph_lines:
        yield _build_prose(paragraph_lines)


def _build_prose(lines: list[str]) -> Block:
    first_line, *other_lines = lines
    if all(map(_LIST_MARKER.match, other_lines)):
        other_lines = [_LIST_MARKER.sub("- ", line) for line in other_lines]
    return Block("prose", "\n".join([first_line, *other_lines]))


def _parse_list_item(
    opening_token: Token, tokens: Iterator[Token], label_pattern: re.Pattern[str]
) -> Iterator[Block]:
    """Yield one block for an item and its nested content, or a section if the item is only a label."""
    nested_tokens = _take_nested_tokens(opening_token, tokens)
    text_tokens = [token for token in nested_tokens if token.type in ("inline", "fence", "code_block")]
    if not text_tokens:
        return
    first_token, *other_tokens = text_tokens
    first_line, *continuation_lines = _CHECKBOX.sub("", first_token.content).split("\n")
    # Markdown parses a label directly below a list as a continuation of the last item.
    trailing_label = None
    if continuation_lines and label_pattern.fullmatch(strip_emphasis(continuation_lines[-1])):
        trailing_label = _build_label(continuation_lines.pop())

    if not continuation_lines and label_pattern.fullmatch(strip_emphasis(first_line)):
        yield _build_label(first_line)
        remaining_tokens = iter(nested_tokens)
        for token in remaining_tokens:
            if token.type == "list_item_open":
                yield from _parse_list_item(token, remaining_tokens, label_pattern)
        if other_tokens:
            yield _build_label("")  # Ends the section, so that it excludes the item's siblings.
        return

    lines = [_join_lines([first_line, *continuation_lines])]
    lines += [_format_nested_text(token, first_token.level) for token in other_tokens]
    if text := "\n".join(lines).strip():
        yield Block("item", text, is_numbered=bool(opening_token.info))
    if trailing_label:
        yield trailing_label


def _join_lines(lines: list[str]) -> str:
    return " ".join(line.strip() for line in lines)


def _format_nested_text(token: Token, item_level: int) -> str:
    """Return the text of a `token` within a list item. A nested item gets an indented bullet."""
    text = _CHECKBOX.sub("", token.content).rstrip()
    if token.type != "inline":
        return text
    text = _join_lines(text.split("\n"))
    depth = (token.level - item_level) // 2  # A nested list adds two token levels: the list and the item.
    return f"{'  ' * (depth - 1)}- {text}" if depth else text


def _parse_table(tokens: list[Token]) -> Iterator[Block]:
    rows: list[list[str]] = []
    for token in tokens:
        if token.type == "tr_open":
            rows.append([])
        elif token.type == "inline":
            rows[-1].append(token.content.strip())
    column_names = [strip_emphasis(cell) for cell in rows[0]]
    for row in rows[1:]:
        yield Block("row", " | ".join(row), cells=tuple(zip(column_names, row, strict=False)))


def _parse_json_value(value: Any, level: int) -> Iterator[Block]:
    """Yield an item for each string in a list and each flat object, and a heading for each nested object."""
    if isinstance(value, list):
        for element in value:
            if isinstance(element, str):
                yield Block("item", element.strip())
            else:
                yield from _parse_json_value(element, level)
    elif isinstance(value, dict):
        # Convert camelCase and snake_case keys to lower-case words.
        fields = {re.sub(r"(?<=[a-z])(?=[A-Z])|_", " ", key).lower(): member for key, member in value.items()}
        title = next((str(fields[key]) for key in _JSON_TITLE_KEYS if fields.get(key)), "")
        if "id" in fields:
            title = f"{fields['id']}: {title}"
        containers = {key: member for key, member in fields.items() if isinstance(member, list | dict)}
        yield Block("heading", title, level) if containers else Block("item", title)
        for key, container in containers.items():
            yield Block("heading", key, level + 1)
            yield from _parse_json_value(container, level + 2)
