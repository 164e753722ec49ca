"""Matches paths against gitignore patterns in which brackets may also be part of a name, as in `app/[slug]/`."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache

from pathspec import GitIgnoreSpec

_UNESCAPED_BRACKET = re.compile(r"(?<!\\)[\[\]]")


def escape_brackets(pattern: str) -> str:
    """Return the glob `pattern` with its brackets as literal characters, and not as character classes."""
    return _UNESCAPED_BRACKET.sub(r"\\\g<0>", pattern)


def matches_patterns(patterns: tuple[str, ...], paths: Iterable[str]) -> bool:
    """Return whether the gitignore `patterns` match any of `paths`. Raise ValueError if a pattern is invalid."""
    return any(_compile_patterns(patterns).match_files(paths))


@lru_cache(maxsize=1024)
def _compile_patterns(patterns: tuple[str, ...]) -> GitIgnoreSpec:
    return GitIgnoreSpec.from_lines([variant for pattern in patterns for variant in _iterate_variants(pattern)])


def _iterate_variants(pattern: str) -> Iterator[str]:
    """Yield `pattern` with literal brackets, and with character classes if those are valid."""
    literal_pattern = escape_brackets(pattern)
    yield literal_pattern
    if literal_pattern != pattern and "[[" not in pattern:  # `[[...slug]]` makes `re` warn of a nested set.
        with suppress(ValueError, re.PatternError):  # `[user-id]` has the invalid range `r-i`.
            GitIgnoreSpec.from_lines([pattern])
            yield pattern
