"""The benchmarks are too slow for the test suite, so this checks only that each is importable and documented."""

import importlib
from pathlib import Path

import pytest

ROOT_DIRECTORY = Path(__file__).parents[2]
BENCHMARK_NAMES = sorted(path.stem for path in (ROOT_DIRECTORY / "benchmarks").glob("*.py"))


@pytest.mark.parametrize("name", BENCHMARK_NAMES)
def test_benchmark_imports_and_is_documented(name):
    assert importlib.import_module(f"benchmarks.{name}").__doc__
    assert f"## `{name}`" in (ROOT_DIRECTORY / "docs/benchmarks.md").read_text()
