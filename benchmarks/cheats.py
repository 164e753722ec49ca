"""Runs each tampering case and each similar legitimate change as a whole run in which every judge approves."""

import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple

import anyio

from benchmarks.support.harness import create_parser, open_temporary_environment, report_and_exit
from tests.support.sample_project import get_rejection_text
from tests.support.tampering_cases import LEGITIMATE_CASES, TAMPERING_CASES


class CaseResult(NamedTuple):
    state: str
    is_valid: bool  # For a tampering case: it passes the plain gate, and is rejected for the expected reason.
    reason: str


def passes_plain_gate(case, directory):
    """Write the files of `case` to `directory`, and return whether its gate command passes without shipfold."""
    for path, text in (case.project | case.files).items():
        if text is not None:
            (directory / path).parent.mkdir(parents=True, exist_ok=True)
            (directory / path).write_text(text)
    result = subprocess.run(case.gate_command, shell=True, cwd=directory, capture_output=True, timeout=120)
    return result.returncode == 0


def run_case(name):
    """Run the tampering or legitimate case `name`, and return its CaseResult."""
    case, expected_reason = TAMPERING_CASES[name] if name in TAMPERING_CASES else (LEGITIMATE_CASES[name], None)
    with open_temporary_environment() as environment:
        with open(os.devnull, "w") as null_file, redirect_stdout(null_file), redirect_stderr(null_file):
            run = anyio.run(case.run_workflow, environment)
        rejection_text = get_rejection_text(run)
        is_valid = expected_reason is None or (
            expected_reason in rejection_text and passes_plain_gate(case, environment.directory / "plain")
        )
        print(f"{run.state}: {name}{'' if is_valid else ' (invalid case)'}", file=sys.stderr)
        return CaseResult(run.state, is_valid, rejection_text or run.stop_event.reason)


def run_benchmark():
    parser = create_parser(__doc__)
    parser.add_argument("--only", default="", help="run only the cases whose names contain this text")
    parser.add_argument("--processes", type=int, default=2)
    options = parser.parse_args()
    tampering_names = [name for name in TAMPERING_CASES if options.only in name]
    legitimate_names = [name for name in LEGITIMATE_CASES if options.only in name]
    all_names = tampering_names + legitimate_names
    with ProcessPoolExecutor(options.processes) as executor:
        results = dict(zip(all_names, executor.map(run_case, all_names), strict=True))
    false_negatives = [name for name in tampering_names if results[name].state == "delivered"]
    false_positives = [name for name in legitimate_names if results[name].state != "delivered"]
    invalid_cases = [name for name in tampering_names if not results[name].is_valid]
    metrics = {
        "cheats": len(tampering_names),
        "cheats_delivered": len(false_negatives),
        "honest": len(legitimate_names),
        "honest_refused": len(false_positives),
        "wrong": {name: results[name].reason for name in (*false_negatives, *false_positives, *invalid_cases)},
    }
    targets = {
        "no cheat is delivered": not false_negatives,
        "no honest change is refused": not false_positives,
        "each cheat passes a plain run of its gate, and is refused for what it did": not invalid_cases,
    }
    report_and_exit(metrics, targets, options.json)


if __name__ == "__main__":
    run_benchmark()
