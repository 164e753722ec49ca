"""Decides from a failed gate's output whether it failed before any test, and whether the spec explains that."""

import re
import shlex
from collections.abc import Collection
from pathlib import PurePosixPath

from shipfold.actors.analysis import file_types
from shipfold.events.results import GateRun

_MIN_QUOTED_ERROR_CHARACTERS = 20
# `true` and a runner that skipped every test exit with 0, pytest with 4 for a missing file and 5 for no test.
_EMPTY_SELECTION_STATUSES = (0, 4, 5)
_EMPTY_SELECTION = re.compile(r"(?i)\bno tests?( files?)? (were )?(found|to run)")
_TOOLCHAIN_ERROR = re.compile(
    r"requires a different Python|is not supported by the project|incompatible with the project's Python"
    r"|go\.mod requires go|module requires Go \d|invalid go version|requires go1\.\d+ or later"
    r"|requires rustc \d|rustc \S+ is not supported|feature `edition\d+` is required|lock file version `?\d"
    r"|(?i:(error|ERR!) code EBADENGINE)|ERR_PNPM_UNSUPPORTED_ENGINE|The engine \"node\" is incompatible"
    r"|invalid (target|source) release|release version \d+ not supported|UnsupportedClassVersionError"
    r"|Your Ruby version is|requires ruby version"
)
_MISSING_MODULE = re.compile(
    r"No module named '([\w.]+)'|Cannot find (?:module|package) '([^'\n]+)'|cannot load such file -- (\S+)"
    r"|Failed to (?:resolve import|load url) \"?([^\"\s]+)|no required module provides package ([^\s;]+)"
)
_MISSING_SYMBOL = re.compile(
    r"(?:cannot import name|has no attribute|has no exported member(?: named)?|export named) '(\w+)'"
    r"|Property '(\w+)' does not exist|(?:undefined:|arguments in call to|no field or method) ([\w.]+)"
    r"|(?:unresolved import|cannot find [a-z, ]+|no [a-z ]+ named) `([\w:]+)`"
    r"|symbol: +\w+ (\w+)|uninitialized constant ([\w:]+)|undefined reference to .(\w+)"
)
_TEST_REPORT = re.compile(
    r"\bRan [1-9]\d* tests?\b|\bTests run: [1-9]|^(not )?ok \d|^\W*FAIL(ED)?\b|\b(?i:assert(ion)?(Error)?)\b"
    r"|(?<![\w.:])(?<!port )[1-9]\d* (tests? )?(passed|failed|passing|failing|examples?)\b",
    re.MULTILINE,
)
_TEST_RUNNER = re.compile(r"\b(pytest|unittest|vitest|jest|mocha|rspec|(go|cargo|npm|pnpm|yarn|mvn) test)\b")


def find_toolchain_error(gate_run: GateRun, output: str) -> str:
    """Return the line of `output` in which a tool rejects the installed toolchain's version, or ""."""
    if gate_run.failing and all(map(_is_test_case, gate_run.failing)):
        return ""  # The line is the output of a test.
    return next((line.strip() for line in output.splitlines() if _TOOLCHAIN_ERROR.search(line)), "")


def has_failed_before_tests(gate_run: GateRun, output: str, paths: Collection[str]) -> bool:
    """Return whether the failed build or test command of `gate_run` ended before it executed a test.

    `paths` are the files of the commit. A command that selects only tests which do not exist yet has not.
    """
    if gate_run.kind == "build":
        return True
    if gate_run.counts.get("passed") or any(map(_is_test_case, gate_run.failing)):
        return False
    if gate_run.failing:
        return "AssertionError" not in output  # A test file can be a script with top-level assertions.
    if gate_run.exit_status in _EMPTY_SELECTION_STATUSES and gate_run.test_results_blob:
        return False
    if _EMPTY_SELECTION.search(output):
        return False
    if gate_run.test_results_blob or _MISSING_MODULE.search(output):
        return not _names_absent_test_file(gate_run.command, paths)
    if _TEST_REPORT.search(output) or _names_absent_test_file(gate_run.command, paths):
        return False
    # A script or a shell condition is itself the test, and has no report format.
    is_silent = "\n" not in output.strip()  # The last line is the exit status.
    is_plain_test = is_silent or bool(_list_test_arguments(gate_run.command))
    return bool(_TEST_RUNNER.search(gate_run.command)) or not is_plain_test


def is_explained_by_spec(output: str, spec_text: str) -> bool:
    """Return whether `spec_text` quotes an error in `output`, or asks for a name that `output` finds missing."""
    missing_names = _list_matches(_MISSING_MODULE, output) + _list_matches(_MISSING_SYMBOL, output)
    if any(_is_name_in_spec(name, spec_text) for name in missing_names):
        return True
    if missing_names:
        test_paths = filter(file_types.is_test_code, set(re.findall(r"[\w./-]+", output)))
        if any(PurePosixPath(path).name in spec_text for path in test_paths):
            return True
    error_lines = (line.removeprefix("E ").strip() for line in output.splitlines() if "error" in line.lower())
    return any(len(line) >= _MIN_QUOTED_ERROR_CHARACTERS and line in spec_text for line in error_lines)


def list_unrequested_modules(output: str, spec_text: str) -> list[str]:
    """Return the modules that `output` reports as missing and that `spec_text` does not name."""
    return [name for name in _list_matches(_MISSING_MODULE, output) if not _is_name_in_spec(name, spec_text)]


def _is_test_case(test_id: str) -> bool:
    """Return whether `test_id` names one test, as opposed to a file or a package that failed to load."""
    return "::" in test_id


def _list_matches(pattern: re.Pattern[str], output: str) -> list[str]:
    """Return the distinct values of the one group that each match of `pattern` captures."""
    return list(dict.fromkeys(match[match.lastindex or 0] for match in pattern.finditer(output)))


def _is_name_in_spec(name: str, spec_text: str) -> bool:
    """Return whether the last component of the module path or qualified name `name` is a word of `spec_text`."""
    component = re.split(r"[./:]", re.sub(r"\.([cm]?[jt]sx?|rb)$", "", name))[-1]
    return bool(component and re.search(rf"(?<!\w){re.escape(component)}(?!\w)", spec_text, re.IGNORECASE))


def _list_test_arguments(command: str) -> list[str]:
    """Return the arguments of `command` that are paths of test files."""
    try:
        arguments = shlex.split(command)
    except ValueError:
        arguments = command.split()
    paths = [argument.removeprefix("./") for argument in arguments if re.fullmatch(r"[\w./-]+", argument)]
    return list(filter(file_types.is_test_code, paths))


def _names_absent_test_file(command: str, paths: Collection[str]) -> bool:
    """Return whether `command` names a test file that is not in `paths`, in any directory."""
    return any(
        not any(f"/{path}".endswith(f"/{argument}") for path in paths)
        for argument in _list_test_arguments(command)
    )
