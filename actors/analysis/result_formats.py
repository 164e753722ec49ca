"""Parsers for the formats in which test runners report: JSON lines, JUnit XML, and go, cargo and Maven logs."""

import re
from collections.abc import Callable, Iterator
from itertools import zip_longest
from typing import Any, Literal, NamedTuple
from xml.etree import ElementTree

import msgspec
from junitparser import JUnitXml, JUnitXmlError, Skipped, TestSuite

type Outcome = Literal["passed", "failed", "skipped"]
type Outcomes = dict[str, Outcome]  # By test id.

# Stored test results contain this id, so it must not be reworded.
INCOMPLETE_REPORT_ID = "(the runner stopped before it had reported)"
_GO_OUTCOMES: dict[str, Outcome] = {"pass": "passed", "fail": "failed", "skip": "skipped"}
_XML_DECLARATION = re.compile(rb"(\xef\xbb\xbf)?<\?xml\s[^>]*\?>")
_CARGO_OUTCOMES: dict[str, Outcome] = {"ok": "passed", "FAILED": "failed", "ignored": "skipped"}
_CARGO_TARGET = re.compile(
    r"^ +(?:Running (?:unittests .*[/(](?P<crate>[^/]+)-\w+\)|(?P<file>\S+) \(.*)|Doc-tests (?P<library>\S+))$",
    re.MULTILINE,
)
_LIBTEST_RESULT = re.compile(
    r"test (.+?)(?: - should panic| - compile fail| - compile)? \.\.\. (?:(ok|FAILED|ignored)(?:, (.*))?$)?",
    re.MULTILINE,
)
# The total of a module. Unlike the line of a class, it has no duration and omits tests that passed on a rerun.
_MAVEN_FAILURE = re.compile(r"^(\[\w+\] )?Tests run: \d+, Failures: (?!0, Errors: 0)[\w,: ]+$", re.MULTILINE)
_MAVEN_BUILD_FAILURE = re.compile(r"Failed to execute goal \S+:(?:testC|c)ompile .*? on project (\S+):")
_TERMINAL_STYLE = re.compile(r"\x1b(\[[\d;]*m|\(B)")
_RECORD_DECODER = msgspec.json.Decoder(tuple[str, Outcome, str] | Literal["start"] | int)


class CaseResult(NamedTuple):
    """The reported outcome of a test case."""

    test_id: str
    outcome: Outcome  # An expected failure is "skipped", because neither of its outcomes is evidence.
    skip_reason: str = ""


_INCOMPLETE_RESULT = CaseResult(INCOMPLETE_REPORT_ID, "failed")


def merge_outcome(outcomes: Outcomes, test_id: str, outcome: Outcome) -> None:
    """Add `outcome` to `outcomes`. Nothing replaces a failure, and a skip replaces nothing."""
    if outcomes.get(test_id) != "failed" and (outcome != "skipped" or test_id not in outcomes):
        outcomes[test_id] = outcome


def list_tests_with_outcome(outcomes: Outcomes | None, expected_outcome: Outcome) -> list[str]:
    return [test_id for test_id, outcome in (outcomes or {}).items() if outcome == expected_outcome]


def is_test_run(suffix: str, data: bytes | bytearray) -> bool:
    """Return whether a runner wrote `data` while it built or ran tests, even if it found no test."""
    match suffix:
        case ".gotest":
            return True
        case ".cargotest":
            return re.search(rb"Running|Doc-tests|could not compile", data) is not None
        case ".maven":
            return re.search(rb"\0report\0|Tests run: |COMPILATION ERROR", data) is not None
        case _:
            return bool(data)


def parse_results(suffix: str, data: bytes) -> Iterator[CaseResult]:
    """Yield the results in `data`. Malformed or truncated data also yields the failure INCOMPLETE_REPORT_ID."""
    try:
        yield from _PARSERS[suffix](data)
    except ElementTree.ParseError, JUnitXmlError, ValueError, LookupError, TypeError, RecursionError:
        yield _INCOMPLETE_RESULT


def _parse_junit(data: bytes) -> Iterator[CaseResult]:
    """Parse one or more concatenated JUnit XML documents."""
    documents = ElementTree.fromstring(b"<documents>" + _XML_DECLARATION.sub(b"", data) + b"</documents>")
    if len(documents) == 0:
        yield _INCOMPLETE_RESULT
    for document in documents:
        parsed = JUnitXml.fromstring(ElementTree.tostring(document))
        for suite in [parsed] if isinstance(parsed, TestSuite) else parsed:
            for case in suite:
                test_id = "::".join(dict.fromkeys(filter(None, (case.classname, case.name))))
                if case.is_failure or case.is_error:
                    yield CaseResult(test_id, "failed")
                elif skips := [result for result in case.result if isinstance(result, Skipped)]:
                    yield CaseResult(test_id, "skipped", skips[0].message or "")
                else:
                    yield CaseResult(test_id, "passed")


def _parse_json_lines(data: bytes) -> Iterator[CaseResult]:
    """Parse what the hooks in `runners/` write: "start", one array per result, then the number of results."""
    result_count: int | None = None  # None between runs.
    for line in data.splitlines():
        record = _RECORD_DECODER.decode(line)
        if record == "start" and result_count is None:
            result_count = 0
        elif isinstance(record, tuple) and result_count is not None:
            result_count += 1
            yield CaseResult(*record)
        elif record == result_count:
            result_count = None
        else:
            raise ValueError(f"unexpected record {record!r} after {result_count} results")
    if result_count is not None:
        yield _INCOMPLETE_RESULT


def _parse_go_output(data: bytes) -> Iterator[CaseResult]:
    """Parse the text of `go test -v`, which names a package after its tests, or the events of `go test -json`."""
    package_results: list[CaseResult] = []
    failed_packages: set[str] = set()
    previous_line = ""
    for line in data.decode(errors="replace").splitlines():
        if line.startswith('{"Time"'):
            event: dict[str, Any] = msgspec.json.decode(line)
            outcome = _GO_OUTCOMES.get(event["Action"])
            package = event.get("Package", "")
            if outcome and "Test" in event:
                if outcome == "failed":
                    failed_packages.add(package)
                yield CaseResult(f"{package}::{event['Test']}", outcome)
            elif outcome == "failed" and package not in failed_packages:
                yield CaseResult(package, outcome)
        elif test := re.search(r"--- (PASS|FAIL|SKIP): (\S+) \(\d", line):
            skip_reason = previous_line if test[1] == "SKIP" and previous_line.startswith(" ") else ""
            package_results.append(CaseResult(test[2], _GO_OUTCOMES[test[1].lower()], skip_reason))
        elif summary := re.match(r"(ok|FAIL) *\t(\S+)", line):
            for result in package_results:
                yield result._replace(test_id=f"{summary[2]}::{result.test_id}")
            if summary[1] == "FAIL" and all(result.outcome != "failed" for result in package_results):
                yield CaseResult(summary[2], "failed")
            package_results = []
        previous_line = line
    if package_results:
        yield _INCOMPLETE_RESULT


def _parse_cargo_output(data: bytes) -> Iterator[CaseResult]:
    """Parse the merged standard output and standard error of `cargo test`."""
    text = _TERMINAL_STYLE.sub("", data.decode(errors="replace"))
    headings = list(_CARGO_TARGET.finditer(text))
    if not headings:
        for crate in re.findall(r"^error: could not compile `(.+?)`", text, re.MULTILINE):
            yield CaseResult(crate, "failed")
    for heading, next_heading in zip_longest(headings, headings[1:]):
        target = heading["crate"] or heading["file"] or heading["library"]
        end_index = next_heading.start() if next_heading else len(text)
        yield from _parse_cargo_target(target, text[heading.end() : end_index])


def _parse_cargo_target(target: str, text: str) -> Iterator[CaseResult]:
    """Parse the output of the test executable of `target`."""
    has_failed = re.search(r"^error: (doc)?test failed", text, re.MULTILINE) is not None
    _, *runs = re.split(r"^running \d+ tests?$", text, flags=re.MULTILINE)
    if not runs:  # A target with `harness = false` has only an exit status.
        yield CaseResult(target, "failed" if has_failed else "passed")
        return
    results = [result for run in runs for result in _parse_libtest_run(target, run)]
    yield from results
    if has_failed and all(result.outcome != "failed" for result in results):
        yield CaseResult(target, "failed")


def _parse_libtest_run(target: str, text: str) -> Iterator[CaseResult]:
    """Parse what follows a `running N tests` line."""
    progress, *sections = re.split(r"^(?:failures|successes):$", text, flags=re.MULTILINE)
    is_complete = re.search(r"^test result: ", text, re.MULTILINE) is not None
    failure_list = sections[-1] if sections and "\nfailures:\n" in text else ""
    failed_names = set(re.findall(r"^    (\S.*)$", failure_list, re.MULTILINE))
    # Uncaptured output can precede a test's line, or separate its name from its status.
    for name, status, skip_reason in _LIBTEST_RESULT.findall(progress):
        # The name of a documentation test contains its line number, which any edit above it changes.
        test_id = f"{target}::{re.sub(r'( -)? ?\(line \d+\)$', '', name)}"
        if name in failed_names:
            yield CaseResult(test_id, "failed")
        elif status or is_complete:
            yield CaseResult(test_id, _CARGO_OUTCOMES[status or "ok"], skip_reason)
    if not is_complete:
        yield _INCOMPLETE_RESULT


def _parse_maven_output(data: bytes) -> Iterator[CaseResult]:
    """Parse Maven's log, followed by the reports of Surefire and Failsafe.

    Code under test can edit a report, but not the log, so a failure that only the log shows also counts.
    """
    log, *reports = data.split(b"\0report\0")
    results = [result for report in reports for result in _parse_junit(report)]
    for result in results:
        # JUnit 5 appends the parameter types to a method's name.
        yield result._replace(test_id=re.sub(r"(::\w+)[({][^)}]*[)}]", r"\1", result.test_id))
    text = _TERMINAL_STYLE.sub("", log.decode(errors="replace"))
    if _MAVEN_FAILURE.search(text) and all(result.outcome != "failed" for result in results):
        yield _INCOMPLETE_RESULT
    for project in _MAVEN_BUILD_FAILURE.findall(text):
        yield CaseResult(project, "failed")


_PARSERS: dict[str, Callable[[bytes], Iterator[CaseResult]]] = {
    ".xml": _parse_junit,
    ".jsonl": _parse_json_lines,
    ".gotest": _parse_go_output,
    ".cargotest": _parse_cargo_output,
    ".maven": _parse_maven_output,
}
