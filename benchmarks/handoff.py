"""Measures durable step latency, step throughput and hand-off latency against LangGraph, DBOS and Temporal."""

import json
import multiprocessing
import shutil
import socket
import subprocess
import sys
import time
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median
from urllib.parse import urlsplit

import anyio

from benchmarks.support.harness import create_parser, open_temporary_environment, report_and_exit
from benchmarks.support.peer_environments import CACHE_DIRECTORY, ensure_virtualenv
from shipfold.actors import worker
from shipfold.actors.git.commit_store import CommitStore
from shipfold.actors.runtime.run_cache import append_pending_events, open_journal, open_run_log
from shipfold.actors.runtime.task_context import TaskContext
from shipfold.events.journal import AgentMessageSent
from shipfold.events.results import CheckResult, DocumentResult
from shipfold.events.run import RunStarted, TaskRequested
from shipfold.events.settings import Settings
from shipfold.events.stage_options import CheckOptions, WriteOptions
from shipfold.events.value_objects import Spec
from shipfold.events.workflow import Stage, Workflow
from shipfold.ops import bootstrap
from shipfold.ops.processes.pool_server import serve_pool
from tests.support.environment import run_git

PEER_REQUIREMENTS = (
    "langgraph==1.2.22",
    "langgraph-checkpoint-sqlite==3.1.2",
    "dbos==3.4.0",
    "temporalio==1.35.0",
)
PEER_SCRIPT = Path(__file__).with_name("handoffs") / "measure_peer.py"
# These three must equal the constants of PEER_SCRIPT.
PAYLOAD = "x" * 300
CONCURRENT_RUNS = 100
STEPS_PER_RUN = 10


async def run_steps(bus, run_id):
    """Append STEPS_PER_RUN journal events as an agent's turn does, and return the start time of each append."""
    request = TaskRequested("step#1", "implementer", "default", "trunk", "", "", id=run_id)
    journal = open_journal(bus.log, run_id, request.task_id)
    context = TaskContext(bus, None, None, open_run_log(bus.log, run_id), journal, request)
    timestamps = []
    for _ in range(STEPS_PER_RUN):
        timestamps.append(time.perf_counter())
        await context.append_journal_event(AgentMessageSent(PAYLOAD, "nudge"))
    return timestamps


async def measure_interval_ms(execute_run, duration_seconds):
    """Return the median interval between the timestamps that `execute_run(run_id)` returns.

    After one warm-up run, it repeats runs until `duration_seconds` has elapsed.
    """
    deadline = time.monotonic() + duration_seconds
    await execute_run(f"r{time.time_ns()}")
    intervals = []
    while not intervals or time.monotonic() <= deadline:
        timestamps = await execute_run(f"r{time.time_ns()}")
        intervals += [later - earlier for earlier, later in pairwise(timestamps)]
    return median(intervals) * 1000


async def measure_throughput(bus):
    """Return the steps per second of CONCURRENT_RUNS concurrent runs, measured from the first step."""
    timestamps = []

    async def record_steps(run_id):
        timestamps.extend(await run_steps(bus, run_id))

    async with anyio.create_task_group() as task_group:
        for index in range(CONCURRENT_RUNS):
            task_group.start_soon(record_steps, f"concurrent{index}")
    return len(timestamps) / (time.perf_counter() - min(timestamps))


def measure_server_latency_ms(url, append_count=2000):
    """Return the server's share of a step: the median synced append over a blocking socket, with no library."""
    address = urlsplit(url)
    durations = []
    with (
        socket.create_connection((address.hostname, address.port)) as connection,
        connection.makefile("rb") as replies,
    ):
        connect_options = json.dumps({"auth_token": address.username, "verbose": False})
        connection.sendall(f"CONNECT {connect_options}\r\nSUB inbox 1\r\n".encode())
        for _ in range(append_count):
            start_time = time.perf_counter()
            connection.sendall(f"PUB shipfold.probe inbox {len(PAYLOAD)}\r\n{PAYLOAD}\r\n".encode())
            next(line for line in replies if b'"seq"' in line)
            durations.append(time.perf_counter() - start_time)
    return median(durations) * 1000


def run_actor(role):
    """Serve `role` as `shipfold actor` does, with a task handler that only reports its start time."""

    async def report_start_time(context):
        summary = f"{time.perf_counter()} {PAYLOAD}"
        return DocumentResult("", summary=summary) if role == "planner" else CheckResult(True, "", summary=summary)

    async def serve_forever():
        async with bootstrap.open_bus() as bus, serve_pool(bus, [role], "default"):
            await anyio.sleep_forever()

    worker.TASK_HANDLERS[role] = report_start_time
    anyio.run(serve_forever)


async def run_handoffs(bus, base_commit, run_id):
    """Execute a run whose stages alternate between the planner and the verifier. Return the tasks' start times."""
    stages = tuple(
        Stage(f"s{index}", CheckOptions() if index % 2 else WriteOptions()) for index in range(STEPS_PER_RUN)
    )
    workflow = Workflow("alternating", ()).replace_stages(stages)
    run_log = open_run_log(bus.log, run_id)
    await run_log.append_event(
        RunStarted(run_id, "", base_commit, Spec("", ()), workflow, Settings(), host_settings={})
    )
    await append_pending_events(run_log)
    run = run_log.state
    while run.state == "running":
        await anyio.sleep(0.1)  # Infrequent polling takes no CPU time from the actors.
        await run_log.apply_new_events()
    assert len(run.tasks) == STEPS_PER_RUN, run.halt
    return [float(task.result.summary.split()[0]) for task in run.tasks.values()]


async def measure_handoff_ms(bus, environment, duration_seconds):
    """Return the median interval between consecutive tasks that run in two different processes."""
    # A worker reads the run's base commit when it builds a task's redactor.
    environment.commit_files({"README": ""})
    base_commit = run_git(environment.repo, "rev-parse", "HEAD")
    await CommitStore(environment.directory / "store", bus.blobs).import_root_commit(environment.repo, base_commit)
    spawn_context = multiprocessing.get_context("spawn")
    actors = [spawn_context.Process(target=run_actor, args=(role,)) for role in ("planner", "verifier")]
    for actor in actors:
        actor.start()
    try:
        # The extra seconds allow for the actors' start-up.
        return await measure_interval_ms(partial(run_handoffs, bus, base_commit), duration_seconds + 3)
    finally:
        for actor in actors:
            actor.kill()
            actor.join()


async def measure_shipfold(environment, duration_seconds):
    async with bootstrap.open_bus() as bus:
        return {
            "step_ms": await measure_interval_ms(partial(run_steps, bus), duration_seconds),
            "server_ms": measure_server_latency_ms(bus.url),
            "steps_per_second": await measure_throughput(bus),
            "handoff_ms": await measure_handoff_ms(bus, environment, duration_seconds),
        }


def ensure_temporal_executable():
    """Return the path of `temporal`, installing it from conda-forge if it is neither on PATH nor cached."""
    prefix = CACHE_DIRECTORY / "temporalio-cli"
    if executable := shutil.which("temporal") or shutil.which("temporal", path=prefix / "bin"):
        return executable
    if not shutil.which("micromamba"):
        sys.exit("this benchmark needs `temporal` on PATH, or micromamba to install it from conda-forge")
    command = ["micromamba", "create", "-q", "-y", "-p", prefix, "-c", "conda-forge", "temporalio-cli"]
    subprocess.run(command, check=True, stdout=sys.stderr)
    return prefix / "bin/temporal"


def measure_peer(peer_name, duration_seconds, directory):
    python = ensure_virtualenv(*PEER_REQUIREMENTS)
    command = [python, "-I", PEER_SCRIPT, peer_name, str(duration_seconds), ensure_temporal_executable()]
    return json.loads(subprocess.check_output(command, cwd=directory).splitlines()[-1])


def run_benchmark():
    parser = create_parser(__doc__)
    parser.add_argument("--seconds", type=float, default=4, help="duration of each latency measurement")
    parser.add_argument("--alone", action="store_true", help="measure only shipfold")
    options = parser.parse_args()
    with open_temporary_environment() as environment:
        shipfold_metrics = anyio.run(measure_shipfold, environment, options.seconds)
        if options.alone:
            report_and_exit({"shipfold": shipfold_metrics}, {}, options.json)
        peer_metrics = {
            peer_name: measure_peer(peer_name, options.seconds, environment.directory)
            for peer_name in ("langgraph", "dbos", "temporal")
        }
    best_peer_step_ms = min(metrics["step_ms"] for metrics in peer_metrics.values())
    best_peer_throughput = max(metrics["steps_per_second"] for metrics in peer_metrics.values())
    ratios = {
        "latency_ratio": best_peer_step_ms / shipfold_metrics["step_ms"],
        "throughput_ratio": shipfold_metrics["steps_per_second"] / best_peer_throughput,
        "handoff_ratio": peer_metrics["temporal"]["handoff_ms"] / shipfold_metrics["handoff_ms"],
    }
    targets = {
        "a step alone is 2x as fast as the best peer's": ratios["latency_ratio"] >= 2,
        "100 runs at once make 4x the steps of the best peer": ratios["throughput_ratio"] >= 4,
        "a whole hand-off is 10x as fast as Temporal's": ratios["handoff_ratio"] >= 10,
    }
    report_and_exit({"shipfold": shipfold_metrics} | peer_metrics | ratios, targets, options.json)


if __name__ == "__main__":
    run_benchmark()
