"""Kills a whole run after each of its appends in turn, and compares each outcome with an uninterrupted run."""

from itertools import count

import anyio

from benchmarks.support.harness import create_parser, open_temporary_environment, report_and_exit
from tests.support.crash_injection.sweep import run_with_crashes


def run_case(*append_counts):
    with open_temporary_environment() as environment:
        return anyio.run(run_with_crashes, environment, *append_counts)


def run_benchmark():
    options = create_parser(__doc__).parse_args()
    _, expected_outcome = run_case()
    mismatches = {}
    for append_count in count(1):
        # The first resumption is also killed, after a varying number of appends.
        kill_count, outcome = run_case(append_count, 1 + append_count % 7)
        if outcome != expected_outcome:
            mismatches[append_count] = repr(outcome)
        if not kill_count:
            break
    metrics = {"appends": append_count - 1, "requests": expected_outcome["requests"], "differed": mismatches}
    targets = {
        "the undisturbed run delivers": expected_outcome["audit"].state == "delivered",
        "every killed run gives the same tree, requests and commands, and leaves no process": not mismatches,
    }
    report_and_exit(metrics, targets, options.json)


if __name__ == "__main__":
    run_benchmark()
