"""Parses the front matter of rule and skill files.

It resembles YAML, but a YAML parser rejects common values, such as Cursor's unquoted `globs: *.ts,*.tsx`.
"""

import re
from dataclasses import dataclass, field
from typing import Self

MAX_GLOBS = 100
MAX_GLOB_LIST_CHARACTERS = 4000
_BLOCK = re.compile(r"\s*---[ \t]*\n(.*?)^---[ \t]*$", re.DOTALL | re.MULTILINE)
_ENTRY = re.compile(r"^([A-Za-z][\w-]*)[ \t]*:(.*(?:\n(?![A-Za-z][\w-]*[ \t]*:).*)*)", re.MULTILINE)
_COMMENT = re.compile(r"(^|[ \t])#.*", re.MULTILINE)
_LIST_ELEMENT = re.compile(r"(?:\{[^{}\n]*\}|[^,\n])+")
_BRACE_GROUP = re.compile(r"\{([^{}]*)\}")


@dataclass(frozen=True)
class FrontMatter:
    """The unparsed value of each top-level key, and the text after the front matter."""

    body: str
    raw_values: dict[str, str] = field(default_factory=dict)  # By case-folded key.

    @classmethod
    def parse(cls, text: str) -> Self:
        """Split `text`. If it has no front matter, all of it is the body."""
        block = _BLOCK.match(text)
        if not block:
            return cls(text)
        raw_values = {key.casefold(): value.strip() for key, value in _ENTRY.findall(block[1])}
        return cls(text[block.end() :].strip(), raw_values)

    def get_text(self, key: str) -> str:
        """Return the plain, quoted or block scalar of `key` as a single line, or "" if it is missing."""
        value = re.sub(r"^[|>][+-]?[ \t]*\n|\n#.*", " ", self.raw_values.get(key.casefold(), ""))
        value = " ".join(value.split())
        if value.startswith('"') and value.endswith('"'):
            return value[1:-1].replace('\\"', '"').replace("\\n", " ")
        if value.startswith("'") and value.endswith("'"):
            return value[1:-1].replace("''", "'")
        return value

    def is_true(self, key: str) -> bool:
        value = _COMMENT.sub("", self.get_text(key))
        return value.strip().casefold() in ("true", "yes")

    def get_globs(self, key: str) -> tuple[str, ...]:
        """Return the globs of `key`, a list or comma-separated text, with `{a,b}` expanded."""
        value = _COMMENT.sub("", self.raw_values.get(key.casefold(), "")[:MAX_GLOB_LIST_CHARACTERS]).strip()
        if value.startswith("[") and value.endswith("]"):
            value = value[1:-1]
        elements = (element.strip().removeprefix("- ").strip(" \"'") for element in _LIST_ELEMENT.findall(value))
        globs = [element for element in elements if element not in ("", "null", "~")]
        while match := next(filter(None, map(_BRACE_GROUP.search, globs)), None):
            glob = match.string
            index = globs.index(glob)
            options = match[1].split(",")
            globs[index : index + 1] = [
                glob[: match.start()] + option.strip() + glob[match.end() :] for option in options
            ]
            del globs[MAX_GLOBS:]
        return tuple(globs[:MAX_GLOBS])
