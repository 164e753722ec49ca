"""Finds skip and expected-failure marks in test source, for commands that report only an exit status."""

import re

from shipfold.actors.analysis.test_parser import parse_test_file

SKIP_MARK = re.compile(
    r"mark\.(skip|skipif|xfail)\b|\bpytest\.(skip|xfail)\(|\bself\.skipTest\("
    r"|@(unittest\.)?(skip|skipIf|skipUnless|expectedFailure)\b"
    r"|\b(it|test|describe|suite)(\.concurrent)?\.(skip|skipIf|runIf|only|todo|fail|fails|failing|fixme)\b"
    r"|\b(it|test|describe|suite)\([^\n]*\{[^\n}]*\b(skip|todo) *:(?! *false)|\bexpectFailure\b"
    r"|\bx(it|describe)\b|\bt\.(Skip|skip\(|todo\()|#\[ignore|@(Disabled|Ignore)\b|//go:build ignore"
)


def has_skip_mark(path: str, source: str, test_name: str) -> bool:
    """Return whether `source` defines a test named `test_name`, and every such test has a skip mark."""
    parsed_file = parse_test_file(path, source)
    if parsed_file is None:
        return False
    tests = [test for test in parsed_file.definitions if test.is_test and test.name == test_name]
    test_sources = ("\n".join("".join(statement.tokens) for statement in test.statements) for test in tests)
    return bool(tests) and all(SKIP_MARK.search(text.replace(".only", "")) for text in test_sources)
