"""Splits the output of `git diff` into files and numbered lines for display."""

import codecs
import re
from typing import NamedTuple

from unidiff.patch import PatchSet


class DiffLine(NamedTuple):
    """One line of a diff, including its `+`, `-` or space prefix."""

    text: str
    new_line_number: int | None = None  # None if the line is not in the new file.


class FileDiff(NamedTuple):
    """The changes to one file."""

    path: str
    lines: list[DiffLine]
    added_count: int
    removed_count: int


def parse_file_diffs(patch: str) -> list[FileDiff]:
    """Return the files in `patch`. For a file without hunks, such as a binary file, the lines are its headers."""
    return [_parse_section(section) for section in re.split(r"(?m)^diff --git ", patch)[1:]]


def _parse_section(section: str) -> FileDiff:
    """Parse the part of a patch that follows one `diff --git`."""
    header_text, separator, hunk_text = section.partition("\n@@")
    path_line, *other_headers = header_text.strip("\n").split("\n")
    path = _parse_new_path(path_line, other_headers)
    if not separator:
        return FileDiff(path, [DiffLine(header) for header in other_headers], 0, 0)
    # unidiff gets placeholder file names, because it rejects valid git headers for a path that contains " b/".
    (file,) = PatchSet(f"--- a\n+++ b\n@@{hunk_text}")
    lines = []
    for hunk in file:
        lines.append(DiffLine(str(hunk).partition("\n")[0]))
        lines += [DiffLine(str(line).removesuffix("\n"), line.target_line_no) for line in hunk]
    return FileDiff(path, lines, file.added, file.removed)


def _parse_new_path(path_line: str, other_headers: list[str]) -> str:
    """Return the file's path after the change. `path_line` has the form `a/OLD b/NEW`."""
    for header in other_headers:
        if header.startswith(("rename to ", "copy to ")):
            return _unquote_path(header.partition(" to ")[2])
    # Both paths are equal, so the separator is the middle character, whatever spaces they contain.
    return _unquote_path(path_line[len(path_line) // 2 + 1 :]).removeprefix("b/")


def _unquote_path(path: str) -> str:
    """Decode `path` if git has quoted it as a C string, in which an octal escape is one byte."""
    if not path.startswith('"'):
        return path
    return codecs.decode(path[1:-1].encode(), "unicode_escape").encode("latin-1").decode(errors="replace")
