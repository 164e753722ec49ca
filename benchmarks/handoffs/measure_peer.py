"""measure_peer.py NAME SECONDS [TEMPORAL]: measures one peer library and prints its metrics as JSON.

It runs in the peers' virtual environment, and writes its databases to the current directory.
"""

import asyncio
import json
import multiprocessing
import socket
import sqlite3
import subprocess
import sys
import time
from contextlib import asynccontextmanager, suppress
from datetime import timedelta
from itertools import pairwise
from statistics import median
from typing import TypedDict

from temporalio import activity, workflow
lazy from dbos import DBOS
lazy from langgraph.checkpoint.sqlite import SqliteSaver
lazy from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
lazy from langgraph.graph import END, START, StateGraph
lazy from temporalio.client import Client
lazy from temporalio.worker import Worker

PAYLOAD = "x" * 300
CONCURRENT_RUNS = 100
STEPS_PER_RUN = 10

step_timestamps = []


def record_step():
    step_timestamps.append(time.perf_counter())
    return PAYLOAD


async def measure_interval_ms(execute_run, duration_seconds):
    """Return the median interval between the steps of a run, over sequential runs that follow one warm-up run."""
    deadline = time.monotonic() + duration_seconds
    await execute_run(f"sequential{time.time_ns()}")
    intervals = []
    while not intervals or time.monotonic() <= deadline:
        step_timestamps.clear()
        await execute_run(f"sequential{time.time_ns()}")
        intervals += [later - earlier for earlier, later in pairwise(step_timestamps)]
    return median(intervals) * 1000


async def measure_throughput(execute_run):
    """Return the steps per second of CONCURRENT_RUNS concurrent runs, from the first step to the last."""
    step_timestamps.clear()
    await asyncio.gather(*(execute_run(f"concurrent{index}") for index in range(CONCURRENT_RUNS)))
    assert len(step_timestamps) >= CONCURRENT_RUNS * STEPS_PER_RUN
    return len(step_timestamps) / (step_timestamps[-1] - step_timestamps[0])


async def measure_best_variant(duration_seconds, *variants):
    """Return the lowest latency and the highest throughput among `variants`, each of which executes one run."""
    latencies = [await measure_interval_ms(variant, duration_seconds / len(variants)) for variant in variants]
    throughputs = [await measure_throughput(variant) for variant in variants]
    return {"step_ms": min(latencies), "steps_per_second": max(throughputs)}


class GraphState(TypedDict):
    step_count: int
    payload: str


async def measure_langgraph(duration_seconds):
    """Measure a single-node loop with both the blocking and the asynchronous SQLite checkpointer."""

    def compile_graph(node, checkpointer):
        graph = StateGraph(GraphState).add_node("step", node).add_edge(START, "step")
        graph.add_conditional_edges("step", lambda state: END if state["step_count"] == STEPS_PER_RUN else "step")
        return graph.compile(checkpointer=checkpointer)

    def execute_node(state):
        return {"step_count": state["step_count"] + 1, "payload": record_step()}

    async def execute_node_async(state):
        return execute_node(state)

    def build_arguments(run_id):
        return {"step_count": 0, "payload": ""}, {"configurable": {"thread_id": run_id}}

    blocking_graph = compile_graph(
        execute_node, SqliteSaver(sqlite3.connect("blocking.db", check_same_thread=False))
    )
    async with AsyncSqliteSaver.from_conn_string("async.db") as checkpointer:
        async_graph = compile_graph(execute_node_async, checkpointer)
        return await measure_best_variant(
            duration_seconds,
            lambda run_id: asyncio.to_thread(blocking_graph.invoke, *build_arguments(run_id), durability="sync"),
            lambda run_id: async_graph.ainvoke(*build_arguments(run_id), durability="sync"),
        )


async def measure_dbos(duration_seconds):
    """Measure a DBOS workflow on SQLite."""
    DBOS(config={"name": "peer", "system_database_url": "sqlite:///dbos.db", "log_level": "ERROR"})
    record_durable_step = DBOS.step()(record_step)

    @DBOS.workflow()
    def run_steps():
        for _ in range(STEPS_PER_RUN):
            record_durable_step()

    await asyncio.to_thread(DBOS.launch)
    try:
        return await measure_best_variant(duration_seconds, lambda _: asyncio.to_thread(run_steps))
    finally:
        DBOS.destroy()


@activity.defn
async def execute_step() -> tuple[str, float]:
    return record_step(), time.perf_counter()  # The clock is system-wide, so it is comparable across processes.


@workflow.defn(sandboxed=False)
class StepsWorkflow:
    @workflow.run
    async def run_steps(self, task_queues: list[str]) -> list[float]:
        """Execute one activity on each of `task_queues` in order, and return their timestamps."""
        timestamps = []
        for task_queue in task_queues:
            _, timestamp = await workflow.execute_activity(
                execute_step, task_queue=task_queue, start_to_close_timeout=timedelta(minutes=5)
            )
            timestamps.append(timestamp)
        return timestamps


def run_remote_worker(address):
    async def serve_activities():
        await Worker(await Client.connect(address), task_queue="remote", activities=[execute_step]).run()

    asyncio.run(serve_activities())


@asynccontextmanager
async def run_temporal_server(executable):
    """Start a development server and yield a client. The SDK's launcher allows it only five seconds to start."""
    with socket.create_server(("127.0.0.1", 0)) as probe_socket:
        port = probe_socket.getsockname()[1]
    command = [executable, "server", "start-dev", "--headless", "--ip", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen([*command, "--db-filename", "temporal.db"], stdout=sys.stderr) as server:
        try:
            client = None
            while client is None:
                assert server.poll() is None, "the Temporal server did not start"
                await asyncio.sleep(0.5)
                with suppress(RuntimeError):
                    client = await Client.connect(f"127.0.0.1:{port}")
            yield client
        finally:
            server.kill()


async def measure_temporal(duration_seconds):
    """Measure activities in one worker, and hand-offs between workers in two processes."""
    async with run_temporal_server(sys.argv[3]) as client:

        async def execute_run(run_id, task_queues=("local",) * STEPS_PER_RUN):
            return await client.execute_workflow(
                StepsWorkflow.run_steps, list(task_queues), id=run_id, task_queue="local"
            )

        async def run_handoffs(run_id):
            step_timestamps[:] = await execute_run(run_id, ("local", "remote") * (STEPS_PER_RUN // 2))

        address = client.service_client.config.target_host
        spawn_context = multiprocessing.get_context("spawn")
        remote_worker = spawn_context.Process(target=run_remote_worker, args=(address,), daemon=True)
        async with Worker(client, task_queue="local", workflows=[StepsWorkflow], activities=[execute_step]):
            metrics = await measure_best_variant(duration_seconds, execute_run)
            remote_worker.start()
            try:
                return metrics | {"handoff_ms": await measure_interval_ms(run_handoffs, duration_seconds)}
            finally:
                remote_worker.kill()


if __name__ == "__main__":
    measure_peer = {"langgraph": measure_langgraph, "dbos": measure_dbos, "temporal": measure_temporal}[
        sys.argv[1]
    ]
    print(json.dumps(asyncio.run(measure_peer(float(sys.argv[2])))))
