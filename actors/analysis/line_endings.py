"""Preserves a file's line endings when its text is replaced by text whose lines end in LF."""

import re
from collections import Counter
from difflib import SequenceMatcher

LINE_ENDING = re.compile(r"(?>\r\n|\r|\n)")


def normalize_line_endings(text: str) -> str:
    return LINE_ENDING.sub("\n", text)


def get_dominant_line_ending(text: str) -> str:
    """Return the most frequent line ending in `text`, or LF if it has none."""
    counts = Counter(LINE_ENDING.findall(text))
    return counts.most_common(1)[0][0] if counts else "\n"


def restore_line_endings(original: str, replacement: str, default_ending: str) -> str:
    """Return `replacement` with each LF changed to the ending of the corresponding line in `original`.

    A line without a counterpart gets `default_ending`. An explicit CR or CRLF in `replacement` is kept.
    """
    old_endings = LINE_ENDING.findall(original)
    new_endings = LINE_ENDING.findall(replacement)
    new_lines = LINE_ENDING.split(replacement)
    inherited_endings: dict[int, str] = {}
    if set(old_endings) - {default_ending}:
        matcher = SequenceMatcher(None, LINE_ENDING.split(original)[:-1], new_lines[:-1])
        for _, old_start, old_end, new_start, new_end in matcher.get_opcodes():
            inherited_endings.update(zip(range(new_start, new_end), old_endings[old_start:old_end], strict=False))
    for index, ending in enumerate(new_endings):
        if ending == "\n":
            new_endings[index] = inherited_endings.get(index, default_ending)
    return "".join(line + ending for line, ending in zip(new_lines, [*new_endings, ""], strict=True))
