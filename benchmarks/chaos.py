"""Runs three hosts in network namespaces on a three-server cluster, with random SIGKILLs and one partition."""

import os
import random
import subprocess
import sys
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from itertools import count
from typing import NamedTuple

import anyio
import msgspec

from benchmarks.support.harness import create_parser, open_temporary_environment, report_and_exit
from shipfold.actors.runtime.run_cache import open_run_log
from shipfold.events import subjects
from shipfold.events.project import ProjectRequested
from shipfold.ops import bootstrap
from shipfold.ops.workflows import loader
from tests.support.crash_injection.audit import AppendingModel, audit_run
from tests.support.crash_injection.processes import ForkedCommand, find_orphaned_processes
from tests.support.environment import PLAIN_WORKFLOW
from tests.support.mock_llm import MockLlmServer, serve_in_thread
from tests.support.nats_servers import SERVER_COUNT, NatsCluster
from tests.support.scripted_model import GATE, build_spec

BRIDGE_ADDRESS = "10.77.0.254"
IN_NAMESPACE_VARIABLE = "SHIPFOLD_CHAOS_INSIDE"
WORKER_ROLES = (("planner", "implementer", "postmortem"), ("verifier", "reviewer"))  # Two workers per host.
CONCURRENT_RUNS = 4
SERVER_KILL_PROBABILITY = 0.15
PARTITION_SECONDS = 30
FINISH_TIMEOUT_SECONDS = 600


class VirtualHost(NamedTuple):
    ip_address: str
    command_prefix: list[str]  # Runs a command in the host's network namespace.
    namespace_pid: int  # The process that keeps the namespace alive.


def run_ip_command(*arguments, command_prefix=()):
    subprocess.run([*command_prefix, "ip", *arguments], check=True)


@contextmanager
def create_network():
    """Yield one VirtualHost per server, connected by a bridge in this process's isolated network namespace."""
    run_ip_command("link", "set", "lo", "up")
    run_ip_command("link", "add", "hub", "up", "type", "bridge")
    run_ip_command("address", "add", f"{BRIDGE_ADDRESS}/24", "dev", "hub")
    with ExitStack() as stack:
        hosts = []
        for index in range(SERVER_COUNT):
            command = ["unshare", "--net", "sh", "-c", "echo; cat"]
            process = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
            process.stdout.readline()
            host = VirtualHost(
                f"10.77.0.{index + 1}", ["nsenter", f"--net=/proc/{process.pid}/ns/net"], process.pid
            )
            run_ip_command(
                "link", "add", f"host{index}", "type", "veth", "peer", "name", "eth", "netns", str(process.pid)
            )
            run_ip_command("link", "set", f"host{index}", "master", "hub", "up")
            run_ip_command(
                "address", "add", f"{host.ip_address}/24", "dev", "eth", command_prefix=host.command_prefix
            )
            for interface in ("lo", "eth"):
                run_ip_command("link", "set", interface, "up", command_prefix=host.command_prefix)
            hosts.append(host)
        yield hosts


class ChaosScenario:
    """Submits runs continuously while killing workers and servers."""

    def __init__(self, directory, hosts, cluster, model, options):
        self.kill_counts = Counter()
        self.workers = {}  # By host index and roles.
        self.exit_messages = []  # The last output line of each worker that exited with an error.
        self._directory = directory
        self._hosts = hosts
        self._cluster = cluster
        self._model = model
        self._options = options
        self._rng = random.Random(options.seed)
        self._run_ids = []
        self._is_injecting_faults = True

    async def run_scenario(self):
        """Inject all faults, wait for the last runs to stop, and return the audit result of every run."""
        for host_index in range(len(self._hosts)):
            for roles in WORKER_ROLES:
                self._start_worker(host_index, roles)
        async with bootstrap.open_bus() as bus:
            async with anyio.create_task_group() as supervisor_group:
                supervisor_group.start_soon(self._supervise_workers)
                async with anyio.create_task_group() as submitter_group:
                    run_numbers = count(1)
                    for _ in range(CONCURRENT_RUNS):
                        submitter_group.start_soon(self._submit_runs, bus, run_numbers)
                    await self._inject_faults()
                    submitter_group.cancel_scope.deadline = anyio.current_time() + FINISH_TIMEOUT_SECONDS
                supervisor_group.cancel_scope.cancel()
            return [
                await audit_run(bus, run_id, self._model.script, model_name=run_id) for run_id in self._run_ids
            ]

    def _start_worker(self, host_index, roles):
        env = {"SHIPFOLD_HOME": str(self._directory / f"host{host_index}")}
        arguments = ("actor", *roles, "--api-base", self._model.url)
        namespace_pid = self._hosts[host_index].namespace_pid
        self.workers[host_index, roles] = ForkedCommand(
            self._directory, *arguments, env=env, network_namespace_pid=namespace_pid
        )

    async def _supervise_workers(self):
        """Restart each worker that exits, as `shipfold up` does."""
        while True:
            for worker_key, worker in list(self.workers.items()):
                exit_status = worker.wait_for_exit(0)
                if exit_status is None:
                    continue
                if exit_status > 0:
                    self.exit_messages.append(worker.output.strip().splitlines()[-1])
                self._start_worker(*worker_key)
            await anyio.sleep(0.5)

    async def _inject_faults(self):
        """Kill and restart a worker or server `--kills` times, and partition a host halfway through."""
        async with anyio.create_task_group() as task_group:
            for kill_index in range(self._options.kills):
                await anyio.sleep(self._rng.uniform(0, 2 * self._options.pause))
                if kill_index == self._options.kills // 2:
                    task_group.start_soon(self._partition_random_host)
                if self._rng.random() < SERVER_KILL_PROBABILITY:
                    await self._restart_random_server()
                else:
                    self._restart_random_worker()
        self._is_injecting_faults = False

    async def _restart_random_server(self):
        index = self._rng.randrange(SERVER_COUNT)
        self._cluster.kill_server(index)
        await anyio.sleep(self._rng.uniform(0, 2))
        self._cluster.start_server(index)
        self.kill_counts["servers"] += 1

    def _restart_random_worker(self):
        running_keys = [key for key, worker in self.workers.items() if worker.wait_for_exit(0) is None]
        worker_key = self._rng.choice(running_keys)
        self.workers[worker_key].kill_and_wait()
        self._start_worker(*worker_key)
        self.kill_counts["actors"] += 1

    async def _partition_random_host(self):
        interface = f"host{self._rng.randrange(len(self._hosts))}"
        run_ip_command("link", "set", interface, "nomaster")
        await anyio.sleep(PARTITION_SECONDS)
        run_ip_command("link", "set", interface, "master", "hub")

    async def _submit_runs(self, bus, run_numbers):
        """Submit runs sequentially. Each uses its id as the model name, which attributes the requests to it."""
        while self._is_injecting_faults:
            run_id = f"run{next(run_numbers)}"
            self._run_ids.append(run_id)
            request = ProjectRequested(
                str(self._directory / run_id),
                build_spec(*self._model.script.names),
                run_id,
                workflow=loader.load_workflow(str(PLAIN_WORKFLOW), self._directory),
                gates=GATE,
                model=f"openai/{run_id}",
            )
            await bus.log.publish_message(subjects.PROJECT_REQUESTED_SUBJECT, msgspec.json.encode(request), {})
            run_log = open_run_log(bus.log, run_id)
            while not run_log.state.id or run_log.state.state == "running":
                await anyio.sleep(1)
                await run_log.apply_new_events()
            print(f"{run_id} {run_log.state.state} after {self.kill_counts.total()} kills", file=sys.stderr)


def reexecute_in_network_namespace():
    """Replace this process with the same command in a new network namespace, without proxy variables."""
    command = ["unshare", "--net"]
    if os.geteuid() != 0:
        command.append("--map-root-user")
    env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    os.execvpe("unshare", [*command, *sys.orig_argv], env | {IN_NAMESPACE_VARIABLE: "1"})


def run_benchmark():
    parser = create_parser(__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--pause", type=float, default=2, help="mean interval between kills, in seconds")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if not os.environ.get(IN_NAMESPACE_VARIABLE):
        reexecute_in_network_namespace()

    start_time = time.monotonic()
    script = AppendingModel("one", "two", command_count=3, trailing_command="sleep 0.5")
    with (
        create_network() as hosts,
        open_temporary_environment() as environment,
        serve_in_thread(MockLlmServer(script, BRIDGE_ADDRESS)) as model,
        NatsCluster(
            environment.directory / "cluster", [(host.ip_address, host.command_prefix) for host in hosts]
        ) as cluster,
    ):
        os.environ.update(cluster.env)
        scenario = ChaosScenario(environment.directory, hosts, cluster, model, options)
        try:
            audits = anyio.run(scenario.run_scenario)
        finally:
            for worker in scenario.workers.values():
                worker.kill_and_wait()
        orphans = find_orphaned_processes(environment.directory)
    metrics = {
        "kills": scenario.kill_counts,
        "partitions": 1,
        "seconds": round(time.monotonic() - start_time),
        "runs": len(audits),
        "runs_finished": sum(audit.state == "delivered" for audit in audits),
        "different_trees": len({audit.tree_id for audit in audits if audit.tree_id}),
        "model_requests": len(script.requests),
        "unjournaled_requests": sum(audit.unjournaled_request_count for audit in audits),
        "lines_lost": sum(audit.lost_line_count for audit in audits),
        "actors_that_ended_by_themselves": Counter(scenario.exit_messages),
        "recorded_replies_requested_twice": sum(audit.repeated_request_count for audit in audits),
        "effects_repeated": sum(audit.repeated_effect_count for audit in audits),
        "orphan_processes": len(orphans),
    }
    are_all_delivered = metrics["runs_finished"] == len(audits)
    targets = {
        "every run delivers the same tree": are_all_delivered and metrics["different_trees"] == 1,
        "nothing is lost or unaccounted for": not (metrics["lines_lost"] or metrics["unjournaled_requests"]),
        "no recorded reply is requested twice": not metrics["recorded_replies_requested_twice"],
        "no effect is repeated": not metrics["effects_repeated"],
        "no process is orphaned": not orphans,
    }
    report_and_exit(metrics, targets, options.json)


if __name__ == "__main__":
    run_benchmark()
