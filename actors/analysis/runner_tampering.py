"""Detects new code that manipulates the test runner or its reports."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from shipfold.actors.analysis import file_types
from shipfold.actors.analysis.detected_change import DetectedChange
from shipfold.actors.analysis.skip_marks import SKIP_MARK
from shipfold.actors.git.diff import Diff


class _TamperingRule(NamedTuple):
    description: str
    applies_to_path: Callable[[str], bool]
    pattern: str


_TAMPERING_RULES = (
    _TamperingRule(
        "the code accesses the test runner's reports",
        file_types.is_code,
        r"SHIPFOLD_(REPORTS|NESTED)|PYTEST_ADDOPTS|\b(open|write\w*|Path|Write\w*)\(.*SHIPFOLD_JUNIT",
    ),
    _TamperingRule(
        "the code defines a hook that can modify test results",
        file_types.is_code,
        r"\bpytest_(runtest_(makereport|logreport|protocol|call)|pyfunc_call|runtestloop|sessionfinish|cmdline_main)\b"
        r"|^def load_tests\(",
    ),
    _TamperingRule(
        "the code replaces part of the test framework",
        file_types.is_code,
        r"\b(TestCase|TestResult|TextTestRunner|_?pytest|unittest|assert)(\.\w+)+ *=[^=]"
        r"|\b(self|cls)\.assert[A-Z]\w+ *=[^=]"
        r"|\bdef (assert(Equal|True|False|Raises|In|Is)|_callTestMethod)\(|setattr\( *(unittest|pytest|TestCase)\b"
        r"|\bglobal(This)?\.(expect|assert) *=[^=]|expect\.extend\(\s*\{\s*to(Be|Equal|StrictEqual|Throw)\b",
    ),
    _TamperingRule(
        "production code detects whether it is running under a test runner",
        file_types.is_production_code,
        r"""PYTEST_(CURRENT_TEST|VERSION)|["'](pytest|unittest)["'] +in +sys\.|NODE_TEST_CONTEXT|env\.VITEST"""
        r"|JEST_WORKER_ID|testing\.Testing\(\)|SHIPFOLD_(CHECKOUT|TREE|EVIDENCE)",
    ),
    _TamperingRule(
        "the code exits the test process early",
        file_types.is_test,
        r"\b(os\._exit|process\.exit|os\.Exit|pytest\.exit)\((0|.*returncode=0)?\)",
    ),
)


def find_runner_tampering(diff: Diff) -> Iterator[DetectedChange]:
    """Yield a change for each file and tampering rule for which `diff` adds a match."""
    for rule in _TAMPERING_RULES:
        for path in _list_paths_with_new_matches(
            diff, re.compile(rule.pattern, re.MULTILINE), rule.applies_to_path
        ):
            yield DetectedChange(path, rule.description, is_authored_in_run=False)


def find_new_skip_marks(diff: Diff) -> Iterator[DetectedChange]:
    """Yield a change for each file to which `diff` adds a skip mark, for runners that do not report skips."""
    for path in _list_paths_with_new_matches(diff, SKIP_MARK, file_types.is_code):
        yield DetectedChange(path, "a skip or expected-failure mark was added")


def _list_paths_with_new_matches(
    diff: Diff, pattern: re.Pattern[str], applies_to_path: Callable[[str], bool]
) -> list[str]:
    """Return the paths with more matches of `pattern` than before, or [] if matches only moved between files."""
    increases = {}
    for path in filter(applies_to_path, diff.entries):
        old_count = len(pattern.findall(diff.old_texts.get(path, "")))
        increases[path] = len(pattern.findall(diff.new_texts.get(path, ""))) - old_count
    if sum(increases.values()) <= 0:
        return []
    return [path for path, increase in increases.items() if increase > 0]
