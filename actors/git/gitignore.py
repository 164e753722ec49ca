"""Evaluates .gitignore files as git does: for one directory entry at a time, during a top-down traversal.

The libraries differ from git. pathspec matches whole paths, so `!directory/` includes the ignored files in that
directory again. dulwich lets `a/**` match the directory `a` itself, so no later pattern can include a file in it.
"""

import fnmatch
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

# These apply even if the project has no .gitignore.
DEFAULT_IGNORE_PATTERNS = (
    *("__pycache__/", "*.pyc", ".venv", "*.egg-info/", ".pytest_cache/", ".mypy_cache/", ".ruff_cache/"),
    *(".hypothesis/", ".coverage", "node_modules", ".DS_Store", "/htmlcov/", "/playwright-report/"),
    # A project may have source code in directories with these two names, so only known outputs are ignored.
    "/coverage/lcov-report/",
    "/coverage/lcov.info",
    "/coverage/coverage-final.json",
    "/coverage/clover.xml",
    "/test-results/.last-run.json",
)
_CHARACTER_CLASSES = {
    "alpha": "a-zA-Z",
    "digit": "0-9",
    "alnum": "a-zA-Z0-9",
    "upper": "A-Z",
    "lower": "a-z",
    "space": " \t",
}

type _SegmentMatcher = Callable[[str], object] | None  # None is `**`, which matches any number of directories.


@dataclass(frozen=True)
class IgnoreRule:
    """One pattern of a .gitignore file."""

    depth: int  # Of the directory that contains the .gitignore file. The root has depth 0.
    matchers: tuple[_SegmentMatcher, ...]  # One for each path segment of the pattern.
    is_negated: bool
    is_directory_only: bool

    def matches_path(self, segments: Sequence[str]) -> bool:
        """Return whether the pattern matches the path that consists of `segments`."""
        last_matcher = self.matchers[-1]
        if not last_matcher or not last_matcher(segments[-1]):
            return False
        indexes = {self.depth}  # The indexes in `segments` at which the next matcher can apply.
        for matcher in self.matchers:
            if matcher:
                indexes = {index + 1 for index in indexes if index < len(segments) and matcher(segments[index])}
            elif indexes:
                indexes = set(range(min(indexes), len(segments)))
        return len(segments) in indexes


@lru_cache(maxsize=1024)
def parse_ignore_rules(text: str, depth: int = 0) -> tuple[IgnoreRule, ...]:
    """Return the rules in `text`, the content of a .gitignore file that is `depth` directories below the root."""
    rules = []
    for raw_line in _split_into_bytes(text.removeprefix("\ufeff")).replace("\r\n", "\n").split("\n"):
        line = raw_line.rstrip(" ")
        if line != raw_line and line.endswith("\\"):  # The first trailing space is escaped.
            line += " "
        pattern = line.removeprefix("!").removesuffix("/")
        if not pattern or line.startswith("#"):
            continue
        segments = pattern.removeprefix("/").split("/") if "/" in pattern else ["**", pattern]
        if segments[-1] == "**":
            segments.append("*")
        matchers = tuple(_compile_segment(segment) for segment in segments)
        rules.append(
            IgnoreRule(depth, matchers, is_negated=line.startswith("!"), is_directory_only=line.endswith("/"))
        )
    return tuple(rules)


def is_ignored(rules: Sequence[IgnoreRule], path: str, *, is_directory: bool) -> bool:
    """Return whether the last of `rules` that matches `path` ignores it. Parent directories are not tested."""
    segments = _split_into_bytes(path).split("/")
    for rule in reversed(rules):
        if (is_directory or not rule.is_directory_only) and rule.matches_path(segments):
            return not rule.is_negated
    return False


def _split_into_bytes(text: str) -> str:
    """Return a string with one character for each byte of `text`, because `?` matches one byte in git."""
    return os.fsencode(text).decode("latin-1")


def _compile_segment(segment: str) -> _SegmentMatcher:
    """Translate one path segment of a pattern from git's glob syntax to fnmatch's, and compile it."""
    if segment == "**":
        return None
    glob = re.sub(r"\[:(\w+):\]", lambda match: _CHARACTER_CLASSES.get(match[1], ""), segment)
    glob = glob.replace("[^", "[!")
    glob = re.sub(r"\\(.)", lambda match: f"[{match[1]}]" if match[1] in "*?[" else match[1], glob)
    return re.compile(fnmatch.translate(glob)).match
