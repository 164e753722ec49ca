"""Classifies files by path: test, source code, documentation or manifest."""

import re
from collections.abc import Iterable

from shipfold.actors.analysis.path_patterns import matches_patterns

_TEST_PATH = re.compile(
    r"(^|/)(tests?|__tests__|__snapshots__|testdata|e2e|cypress)/"
    r"|(^|/)(test[_-][^/]*\.(py|[cm]?js|sh|c|cpp)|tests?\.(py|[cm]?[jt]s|rs)|conftest\.py)$"
    r"|[._-](test|spec)\.(py|[cm]?[jt]sx?|go|rb|rs|exs|dart|c|cc|cpp|sh)$|Tests?\.(java|kt|cs|php|swift)$|\.(snap|bats)$"
)
_CODE_PATH = re.compile(
    r"\.(py|[cm]?[jt]sx?|vue|svelte|go|rs|rb|java|kt|scala|cs|php|swift|c|cc|cpp|h|hpp|exs?|dart|lua|zig|sh|bats)$"
)
_DOCUMENTATION_PATH = re.compile(
    r"(^|/)(README|LICEN[CS]E|CHANGELOG|NOTICE|AUTHORS|\.gitignore|\.gitkeep)(\.\w+)?$|\.(md|rst|adoc)$|^docs/.*\.(txt|png|svg)$"
)
_MANIFEST_PATH = re.compile(
    r"(^|/)(package(-lock)?\.json|pnpm-[\w-]+\.yaml|pyproject\.toml|setup\.(py|cfg)|requirements[^/]*\.txt|go\.(mod|sum|work)"
    r"|Cargo\.toml|Gemfile|tsconfig[^/]*\.json|[^/]*\.lock|[^/]*\.config\.[cm]?[jt]s|pytest\.ini|tox\.ini|Makefile)$"
)


def is_test(path: str) -> bool:
    """Return whether `path` is a test file or a test support file, such as a fixture or a snapshot."""
    return bool(_TEST_PATH.search(path)) and not is_manifest(path) and "README" not in path


def is_code(path: str) -> bool:
    """Return whether `path` has the extension of a programming language."""
    return bool(_CODE_PATH.search(path))


def has_reporting_runner(path: str) -> bool:
    """Return whether the usual test runners for the language of `path` report per-test results."""
    return bool(re.search(r"\.(py|[cm]?[jt]sx?|go)$", path))


def is_documentation(path: str) -> bool:
    """Return whether `path` is documentation or repository metadata that is not part of a test."""
    return bool(_DOCUMENTATION_PATH.search(path)) and not is_test(path)


def is_manifest(path: str) -> bool:
    """Return whether `path` configures how the project is installed, built or tested."""
    return bool(_MANIFEST_PATH.search(path))


def is_production_code(path: str) -> bool:
    """Return whether `path` is source code that is neither a test nor a manifest."""
    return is_code(path) and not is_test(path) and not is_manifest(path)


def is_test_code(path: str) -> bool:
    """Return whether `path` is the source code of tests, as opposed to test data."""
    return is_test(path) and is_code(path)


def has_tests(paths: Iterable[str]) -> bool:
    """Return whether any of `paths` is the source code of tests."""
    return any(map(is_test_code, paths))


def has_only_documentation(paths: Iterable[str]) -> bool:
    """Return whether all of `paths` are documentation. This is true if `paths` is empty."""
    return all(map(is_documentation, paths))


def matches_pattern(pattern: str, path: str) -> bool:
    """Return whether `path` matches `pattern`: a file, a directory or a gitignore glob. Invalid globs do not."""
    pattern = pattern.removeprefix("./")
    if f"{path}/".startswith(f"{pattern.removesuffix('/')}/"):
        return True
    try:
        return matches_patterns((pattern,), [path])
    except ValueError:
        return False
