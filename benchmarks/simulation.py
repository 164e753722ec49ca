"""Runs the fault-injection simulation over many seeds, or replays one seed and prints all of its events."""

import os
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from benchmarks.support.harness import create_parser, report_and_exit
from tests.simulation.runner import run_simulation


def simulate_without_trace(seed):
    """Return the result of `seed` without its trace, which is expensive to pickle, and its event count."""
    result = run_simulation(seed)
    event_count = len(result.trace)
    result.trace.clear()
    return result, event_count


def run_benchmark():
    parser = create_parser(__doc__)
    parser.add_argument("--seeds", type=int, default=10_000, help="number of seeds")
    parser.add_argument("--first", type=int, default=0, help="first seed")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--replay", type=int, metavar="SEED")
    options = parser.parse_args()
    if options.replay is not None:
        result = run_simulation(options.replay)
        print(*result.trace, *result.violations, sep="\n")
        raise SystemExit(bool(result.violations))

    seeds = range(options.first, options.first + options.seeds)
    workflow_counts = Counter()
    state_counts = Counter()
    fault_counts = Counter()
    violations_by_seed = {}
    total_event_count = 0
    with ProcessPoolExecutor(options.jobs) as executor:
        summaries = executor.map(simulate_without_trace, seeds, chunksize=10)
        for seed, (result, event_count) in zip(seeds, summaries, strict=True):
            workflow_counts[result.workflow_name] += 1
            state_counts[result.state] += 1
            fault_counts.update(result.fault_counts)
            total_event_count += event_count
            if result.violations:
                violations_by_seed[seed] = result.violations[0]
    metrics = {
        "seeds": len(seeds),
        "events": total_event_count,
        "workflows": workflow_counts,
        "endings": state_counts,
        "faults": fault_counts,
        "broken": violations_by_seed,
    }
    report_and_exit(metrics, {"no seed breaks a promise": not violations_by_seed}, options.json)


if __name__ == "__main__":
    run_benchmark()
