"""Measures command latency, the time to a run's first model request, and the CPU and memory of idle actors."""

import subprocess
import sys
import time
from statistics import median

from benchmarks.support.harness import create_parser, open_temporary_environment, report_and_exit
from benchmarks.support.processes import BYTES_PER_MB, measure_command, run_actors, wait_until_run_exists
from tests.support.scripted_model import ScriptedModel

SHIPFOLD_COMMAND = (sys.executable, "-m", "shipfold")
REFERENCE_COMMAND = (sys.executable, "-c", "import nats, msgspec, anyio")


def measure_median_ms(commands, repeat_count):
    """Return the median duration of each of `commands`, by name, excluding one warm-up execution.

    The commands are interleaved, so that a change in system load affects all of them equally.
    """
    durations = {name: [] for name in commands}
    for _ in range(repeat_count + 1):
        for name, command in commands.items():
            start_time = time.perf_counter()
            subprocess.run(command, check=True, capture_output=True)
            durations[name].append(time.perf_counter() - start_time)
    return {name: round(1000 * median(samples[1:]), 1) for name, samples in durations.items()}


def measure_first_request_ms(environment, subcommand, repo):
    """Return the time from starting `subcommand` to the first model request, after waiting for the run to end."""
    script = ScriptedModel("a")
    request_times = []

    def record_time_and_reply(request):
        request_times.append(time.perf_counter())
        return script(request)

    arguments = environment.prepare_run_arguments(script)
    environment.model.script = record_time_and_reply
    start_time = time.perf_counter()
    run_id = environment.run_cli_json(subcommand, *arguments, "--repo", repo)["run"]
    wait_until_run_exists(environment, run_id)
    measure_command(environment, "events", run_id, "--follow")
    return round(1000 * (request_times[0] - start_time), 1)


def get_cpu_seconds(process):
    cpu_times = process.cpu_times()
    return cpu_times.user + cpu_times.system


def measure_idle_actors(actors, duration_seconds):
    """Return the CPU percentage over `duration_seconds`, and the resident megabytes, of `actors`, by role."""
    initial_cpu_seconds = {role: get_cpu_seconds(process) for role, process in actors.items()}
    time.sleep(duration_seconds)
    cpu_percent = {}
    memory_mb = {}
    for role, process in actors.items():
        cpu_percent[role] = round(
            100 * (get_cpu_seconds(process) - initial_cpu_seconds[role]) / duration_seconds, 2
        )
        memory_mb[role] = round(process.memory_info().rss / BYTES_PER_MB, 1)
    return cpu_percent, memory_mb


def run_benchmark():
    parser = create_parser(__doc__)
    parser.add_argument("--times", type=int, default=11, help="number of executions of each command")
    parser.add_argument("--idle", type=float, default=20.0, help="duration of the idle measurement, in seconds")
    options = parser.parse_args()
    with open_temporary_environment() as environment:
        run_samples = [measure_first_request_ms(environment, "run", f"run-{index}") for index in range(3)]
        first_request_ms = {"run": median(run_samples)}
        run_arguments = environment.prepare_run_arguments(ScriptedModel("a"))
        commands = {
            "reference": REFERENCE_COMMAND,
            "help": (*SHIPFOLD_COMMAND, "--help"),
            "status": (*SHIPFOLD_COMMAND, "status"),
            # The pool has no actors, so these requests start no runs.
            "submit": (*SHIPFOLD_COMMAND, "submit", *run_arguments, "--repo", "run-0", "--pool", "unserved"),
        }
        with run_actors(environment) as actors:
            cpu_percent, memory_mb = measure_idle_actors(actors, options.idle)
            first_request_ms["submit"] = measure_first_request_ms(environment, "submit", "cold")
            first_request_ms["submit_again"] = measure_first_request_ms(environment, "submit", "warm")
            commands["status"] += (environment.run_cli_json("status")["run"],)
            ms_with_actors = measure_median_ms(commands, options.times)
        ms_without_actors = measure_median_ms(commands, options.times)
    status_ratios = [timings["status"] / timings["reference"] for timings in (ms_with_actors, ms_without_actors)]
    metrics = {
        "ms_with_actors_up": ms_with_actors,
        "ms_with_nothing_running": ms_without_actors,
        "status_ratio": round(max(status_ratios), 2),
        "ms_to_first_model_request": first_request_ms,
        "idle_cpu_percent": cpu_percent,
        "idle_mb": memory_mb,
    }
    targets = {
        "status_ratio is 3 or less": metrics["status_ratio"] <= 3,
        "an idle actor uses under 1% of a core": max(cpu_percent.values()) < 1,
        "an actor is under 60 MB until it needs a model": max(memory_mb.values()) < 60,
    }
    report_and_exit(metrics, targets, options.json)


if __name__ == "__main__":
    run_benchmark()
