"""Escaping of untrusted text for Markdown and forges."""

import re

from hypothesis import given, settings, strategies
from markdown_it import MarkdownIt

from shipfold.projections import markup

MARKDOWN_PARSER = MarkdownIt("commonmark").enable(["table", "strikethrough"])
FRAGMENTS = [*"\\`*_[]()<>|~&$#-+=!@:/. \n1a", "<b>", "&amp;", "1.", "---", "![a](b)", "```", "\x1b[2J"]


def parse_inline_tokens(markdown):
    return [child for token in MARKDOWN_PARSER.parse(markdown) for child in token.children or ()]


@settings(derandomize=True, max_examples=300, deadline=None)
@given(strategies.lists(strategies.sampled_from(FRAGMENTS), min_size=1).map("".join))
def test_escaped_text_renders_literally(text):
    expected = " ".join(markup.strip_control_characters(text).split())
    for format_text, token_type in ((markup.escape_markdown, "text"), (markup.format_inline_code, "code_inline")):
        tokens = parse_inline_tokens(format_text(text))
        assert {token.type for token in tokens} <= {token_type}
        assert "".join(token.content for token in tokens).replace("\u2060", "") == expected
    assert {token.type for token in parse_inline_tokens(markup.format_prose(text))} <= {"text", "code_inline"}
    assert [token.type for token in MARKDOWN_PARSER.parse(markup.format_code_block(text))] == ["fence"]


def test_escaped_text_cannot_mention_users_or_close_issues():
    escaped = markup.escape_markdown("@team fixes #12, fixes GH-3 and fixes https://example.com/issues/1")
    assert not re.search(r"@\w|#\d|GH-\d|://", MARKDOWN_PARSER.renderInline(escaped))
