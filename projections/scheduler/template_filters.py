"""The filters that workflow expressions and templates can use in addition to Jinja's built-in filters.

Templates can pass arguments by keyword, so the parameter names are part of the workflow format.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from math import ceil
from pathlib import PurePosixPath
from typing import Any

from shipfold.events.value_objects import Finding, Item, slugify
from shipfold.projections.markup import escape_markdown


def split_into_batches(items: Sequence[Item], size: int, past: int = 0) -> list[Sequence[Item]]:
    """Split `items` evenly into the fewest batches of at most `size`. Up to `past` items form a single batch."""
    if not items:
        return []
    batch_count = 1 if len(items) <= past else ceil(len(items) / size)
    boundaries = [ceil(len(items) * index / batch_count) for index in range(batch_count + 1)]
    return [items[start:end] for start, end in pairwise(boundaries)]


def select_items_with_findings(items: Iterable[Item], findings: Iterable[Finding], folder: str) -> list[Item]:
    """Return the items whose file in the directory `folder`, such as `home.md` for `home`, has a finding."""
    paths = (PurePosixPath(finding.file) for finding in findings)
    item_ids = {path.stem for path in paths if path.parent == PurePosixPath(folder)}
    return [item for item in items if item.id in item_ids]


def remove_todo_lines(text: str, items: Iterable[Item]) -> str:
    """Remove the `todo_lines` of `items` from `text`, ignoring list markers and whitespace."""
    covered_lines = {
        _normalize_todo_line(line) for item in items for entry in item.todo_lines for line in entry.split("\n")
    }
    covered_lines.discard("")
    return "\n".join(line for line in text.split("\n") if _normalize_todo_line(line) not in covered_lines)


def _normalize_todo_line(line: str) -> str:
    return re.sub(r"^([-*+]|\d+[.)]) (\[[ xX]\] )?", "", " ".join(line.split()))


def find_highest_number(text: str, prefix: str) -> int:
    """Return the highest number that follows `prefix` in `text`, or 0."""
    return max(map(int, re.findall(rf"\b{re.escape(prefix)}(\d{{1,9}})", text)), default=0)


def _slugify_text(text: str, length: int = 40) -> str:
    return slugify(text, max_length=length)


TEMPLATE_FILTERS: dict[str, Callable[..., Any]] = {
    "batches": split_into_batches,
    "blamed": select_items_with_findings,
    "without": remove_todo_lines,
    "highest": find_highest_number,
    "slug": _slugify_text,
    "markdown": escape_markdown,
}
