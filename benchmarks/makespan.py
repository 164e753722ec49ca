"""Compares a plan's parallel build time with its sequential build time and with its critical path."""

import json
import random
import time
from collections import Counter

from benchmarks.support.harness import create_parser, open_temporary_environment, report_and_exit
from benchmarks.support.processes import wait_until_run_exists
from shipfold.projections.state.identifiers import TaskId
from tests.support.scripted_model import ScriptedModel


def build_chain_graph(chain_count, chain_length):
    """Return the dependencies, by slice, of `chain_count` independent chains."""
    dependencies = {}
    for chain in range(chain_count):
        for index in range(chain_length):
            dependencies[f"s{chain}x{index}"] = [f"s{chain}x{index - 1}"] if index else []
    return dependencies


def build_random_graph(seed, slice_count=12):
    """Return the dependencies, by slice, of a random acyclic graph in topological order."""
    rng = random.Random(seed)
    names = [f"s{index}" for index in range(slice_count)]
    return {
        name: [earlier for earlier in names[:index] if rng.random() < 0.15] for index, name in enumerate(names)
    }


# Each function maps a seed to a graph, and to a job count at which only dependencies delay a slice.
GRAPH_BUILDERS = {
    "twelve": lambda _: (build_chain_graph(4, 3), 4),
    "random": lambda seed: (build_random_graph(seed), 12),
    "large": lambda _: (build_chain_graph(12, 10), 12),
    "chain": lambda _: (build_chain_graph(1, 12), 4),
}


def parse_slice_name(task_id):
    return "/".join(TaskId(task_id).step.item_ids)


def compute_critical_path_seconds(dependencies, seconds_by_slice):
    """Return the duration of the longest dependency chain, plus that of the tasks outside any slice."""
    finish_times = {}
    for name, prerequisites in dependencies.items():
        start_time = max((finish_times[prerequisite] for prerequisite in prerequisites), default=0)
        finish_times[name] = start_time + seconds_by_slice[name]
    return seconds_by_slice[""] + max(finish_times.values())


def measure_run(environment, dependencies, job_count, latency_seconds, repo):
    """Execute one run on the running actors. Return its duration and that of its critical path, in seconds."""
    script = ScriptedModel(*dependencies, needs=dependencies)

    def reply_after_latency(request):
        time.sleep(latency_seconds)
        return script(request)

    arguments = environment.prepare_run_arguments(script)
    environment.model.script = reply_after_latency
    environment.model.requests.clear()
    run_id = environment.run_cli_json("submit", *arguments, "--repo", repo, "--jobs", str(job_count))["run"]
    wait_until_run_exists(environment, run_id)
    with environment.start_cli("events", run_id, "--follow") as process:
        events = [json.loads(line) for line in process.stdout]
    assert events[-1]["type"] == "run.delivered", events[-1]

    seconds_by_slice = Counter()
    for request in environment.model.requests:
        seconds_by_slice[parse_slice_name(request.task_id)] += latency_seconds
    for event in events:
        if event["type"] == "gate.ran":
            seconds_by_slice[parse_slice_name(event["task"])] += event["gate"]["seconds"]
    return events[-1]["time"] - events[0]["time"], compute_critical_path_seconds(dependencies, seconds_by_slice)


def run_benchmark():
    parser = create_parser(__doc__)
    parser.add_argument("--graph", choices=GRAPH_BUILDERS, default="twelve")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--latency", type=float, default=1.0, help="duration of each model call, in seconds")
    options = parser.parse_args()
    dependencies, job_count = GRAPH_BUILDERS[options.graph](options.seed)
    with open_temporary_environment() as environment:
        environment.run_cli_json("up")
        try:
            measure_run(environment, build_chain_graph(1, 1), 1, 0, "warm-up")
            parallel_seconds, critical_path_seconds = measure_run(
                environment, dependencies, job_count, options.latency, "parallel"
            )
            sequential_seconds, _ = measure_run(environment, dependencies, 1, options.latency, "sequential")
        finally:
            environment.run_cli_json("down")
    metrics = {
        "graph": options.graph,
        "slices": len(dependencies),
        "jobs": job_count,
        "sequential_seconds": round(sequential_seconds, 2),
        "parallel_seconds": round(parallel_seconds, 2),
        "critical_path_seconds": round(critical_path_seconds, 2),
        "speedup": round(sequential_seconds / parallel_seconds, 2),
        "over_critical_path": round(parallel_seconds / critical_path_seconds, 3),
    }
    targets = {"speedup is 3 or more": metrics["speedup"] >= 3} if options.graph == "twelve" else {}
    targets["over_critical_path is 1.15 or less"] = metrics["over_critical_path"] <= 1.15
    report_and_exit(metrics, targets, options.json)


if __name__ == "__main__":
    run_benchmark()
