"""Validates the length, sections and format of a document, and marks its claims that cite no fetched source."""

import re
from collections.abc import Collection

from shipfold.actors.analysis.markdown import MarkdownDocument
from shipfold.events.workflow import Stage

INLINE_DOCUMENT_NAME = "`text`"  # Names a document that is submitted as a tool argument instead of a file.
UNSOURCED_MARKER = "*(no source opened)*"
_LABEL = re.compile(r"\s*(\*\*[^*\d]{1,40}\*\*:?|[^\d]{1,60}:)\s*")  # Such as "**Avoid**", which is not a claim.
_URL = re.compile(r"https?://[^\s<>\"'`\]|]+")


def validate_document(stage: Stage, name: str, text: str) -> list[str]:
    """Return the errors in the document `name`. The length and sections of `stage` apply only to Markdown."""
    if not text.strip():
        return [f"{name} is missing or empty."]
    if name.endswith(".html"):
        is_html = re.search(r"<(!doctype html|html|body)\b", text, re.IGNORECASE)
        return [] if is_html else [f"{name} is not an HTML page: start it with <!doctype html>."]
    if name != INLINE_DOCUMENT_NAME and not name.endswith(".md"):
        return []
    document = MarkdownDocument(text)
    errors = [
        f'{name} needs a heading "{title}" with a non-empty section.'
        for title in stage.write_options.required_sections
        if not document.get_section(title).word_count
    ]
    min_words = stage.write_options.min_words
    if document.word_count < min_words:
        errors.append(f"{name} has {document.word_count} words, and needs {min_words}. Add content, not padding.")
    return errors


def mark_unsourced_claims(text: str, fetched_urls: Collection[str]) -> str:
    """Append UNSOURCED_MARKER to each paragraph, list item and table row that cites none of `fetched_urls`."""
    source_urls = set(map(_normalize_url, fetched_urls))
    document = MarkdownDocument(text.replace("\r\n", "\n").replace("\r", "\n"))
    lines = document.text.split("\n")
    is_table_body = False
    for token in document.tokens:
        if token.type in ("tbody_open", "tbody_close"):
            is_table_body = token.type == "tbody_open"
        if not (token.map and (token.type == "paragraph_open" or (token.type == "tr_open" and is_table_body))):
            continue
        start, end = token.map
        claim = "\n".join(lines[start:end])
        is_sourced = source_urls.intersection(map(_normalize_url, _URL.findall(claim)))
        if is_sourced or UNSOURCED_MARKER in claim or _LABEL.fullmatch(claim):
            continue
        last_line = lines[end - 1].rstrip()
        if is_table_body and last_line.endswith("|"):
            lines[end - 1] = f"{last_line.removesuffix('|').rstrip()} {UNSOURCED_MARKER} |"
        else:
            lines[end - 1] = f"{last_line} {UNSOURCED_MARKER}"
    return "\n".join(lines)


def _normalize_url(url: str) -> str:
    """Return `url` without its fragment and without trailing punctuation."""
    return url.partition("#")[0].rstrip(".,;:!?)*_/")
