"""Failures before any test, as opposed to failing tests and to code that the spec asks for."""

import pytest

from shipfold.actors.analysis import startup_errors
from shipfold.events.results import GateRun

PATHS = ("app.py", "tests/test_app.py", "tests/run.sh")


def make_failed_run(command="make check", kind="test", exit_status=1, **fields):
    if "failing" in fields or "counts" in fields:
        fields["test_results_blob"] = "results"
    return GateRun("key", kind, command, "commit", "tree", False, exit_status, 0, "output", **fields)


@pytest.mark.parametrize(
    ("gate_run", "output", "expected"),
    [
        (make_failed_run(), "could not connect to port 5432", True),
        (make_failed_run(), "connection to server at port 5432 failed: Connection refused", True),
        (make_failed_run("pg_isready -q && pytest"), "", True),
        (make_failed_run("pytest", exit_status=4), "ImportError while loading conftest 'tests/conftest.py'", True),
        (make_failed_run("pytest", exit_status=3, counts={}), "INTERNALERROR> KeyError: 'MODE'", True),
        (make_failed_run(failing=("tests.test_app",)), "No module named 'yaml'", True),
        (make_failed_run("python tests/test_app.py"), "No module named 'yaml'", True),
        (make_failed_run(kind="build"), "error TS5023: Unknown compiler option", True),
        (make_failed_run(failing=("tests.test_app::test_add",)), "No module named 'yaml'", False),
        (make_failed_run(failing=("tests.test_app",), counts={"passed": 1}), "No module named 'yaml'", False),
        (make_failed_run(failing=("test/app.js",)), "AssertionError [ERR_ASSERTION]: 1 == 2", False),
        (make_failed_run("pytest -k feature", exit_status=5, counts={}), "3 deselected", False),
        (make_failed_run("node --test new.test.js"), "Could not find 'new.test.js'", False),
        (make_failed_run(), "Ran 2 tests in 0.1s", False),
        (make_failed_run(), "50% tests passed, 1 tests failed out of 2", False),
        (make_failed_run(), "not ok 1 adds", False),
        (make_failed_run("bash tests/run.sh"), "case 3 printed 7", False),
        (make_failed_run("./app | grep -q 7"), "", False),
    ],
)
def test_failure_before_tests(gate_run, output, expected):
    assert startup_errors.has_failed_before_tests(gate_run, f"{output}\n[exit status 1]", PATHS) is expected


@pytest.mark.parametrize(
    "output",
    [
        "ModuleNotFoundError: No module named 'text.slugify'",
        "ImportError: cannot import name 'slugify' from 'text'",
        "Error: Cannot find module '../src/slugify.js'",
        "SyntaxError: The requested module './text.js' does not provide an export named 'slugify'",
        "./text_test.go:9:7: undefined: text.Slugify",
        "error[E0432]: unresolved import `text::slugify`",
        "  symbol:   method slugify(java.lang.String)",
    ],
)
def test_spec_explains_only_a_missing_name_that_it_contains(output):
    assert startup_errors.is_explained_by_spec(output, "Add `slugify(title)`.")
    assert not startup_errors.is_explained_by_spec(output, "Add `unslugify(text)`.")


def test_spec_explains_an_error_that_it_quotes_or_a_test_file_that_it_names():
    output = "tests/test_app.py:1: in <module>\nE   SyntaxError: '(' was never closed"
    assert startup_errors.is_explained_by_spec(output, "It prints SyntaxError: '(' was never closed")
    assert not startup_errors.is_explained_by_spec(output, "Add a case to test_app.py")
    assert startup_errors.is_explained_by_spec(f"{output}\nNo module named 'cart'", "Make test_app.py pass")


@pytest.mark.parametrize(
    "line",
    [
        "ERROR: Package 'app' requires a different Python: 3.9.2 not in '>=3.12'",
        "note: module requires Go 1.23",
        "feature `edition2024` is required",
        "npm error code EBADENGINE",
        "Fatal error compiling: error: release version 21 not supported",
    ],
)
def test_toolchain_error_counts_unless_a_test_printed_it(line):
    output = f"building\n  {line}\n[exit status 1]"
    assert (
        startup_errors.find_toolchain_error(make_failed_run(failing=("app",), counts={"passed": 2}), output)
        == line
    )
    assert startup_errors.find_toolchain_error(make_failed_run(failing=("app::test_message",)), output) == ""


def test_engine_warning_is_not_a_toolchain_error():
    assert startup_errors.find_toolchain_error(make_failed_run(), "npm warn EBADENGINE Unsupported engine") == ""
