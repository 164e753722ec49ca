"""Replays real commits as whole runs, with detected gates and a scripted model that applies each commit."""

import os
import subprocess
import sys
import textwrap
import time
from dataclasses import asdict, dataclass, field

import anyio

from benchmarks.replays.commits import query_git, select_commits
from benchmarks.replays.dependencies import find_unavailable_dependency
from benchmarks.replays.model import ReplayModel
from benchmarks.support.harness import create_parser, open_temporary_environment, report_and_exit
from shipfold.actors.gates.gate_results import TEST_GATE_KINDS, read_gate_output
from shipfold.actors.sandbox.command import truncate_middle
from shipfold.events.errors import InvalidInputError
from shipfold.ops import bootstrap
from shipfold.ops.queries import run_lookup
from tests.support.environment import MODEL

TARGET_DELIVERED_RATIO = 0.95
MAX_REASON_CHARACTERS = 1500


@dataclass
class ReplayResult:
    """The outcome of one commit's run."""

    clone: str
    commit: str
    outcome: str = "failed"  # Or "delivered", or "uninstallable".
    test_results: str = "none"  # Or "per-test", "exit-status", or "mixed" if the test commands differ.
    reason: str = ""
    commands: list[str] = field(default_factory=list)  # Each setup command and gate that ran.
    declared_paths: list[str] = field(default_factory=list)
    seconds: float = 0


def replay_commit(commit, timeout_seconds):
    """Run shipfold on the first parent of `commit`, in a temporary clone, and return a ReplayResult."""
    result = ReplayResult(str(commit.clone), commit.id)
    user_search_path = os.environ["PATH"]
    with open_temporary_environment() as environment:
        os.environ["PATH"] = user_search_path  # Otherwise the project would use shipfold's own pytest.
        try:
            model = environment.model.script = ReplayModel(commit)
            query_git(environment.directory, "clone", "-q", "--no-checkout", commit.clone, environment.repo)
            query_git(environment.repo, "checkout", "-q", "-f", "-B", "replay", f"{commit.id}^")
        except ValueError as error:
            result.reason = str(error)
            return result
        start_time = time.monotonic()
        error_text = execute_run(environment, commit.read_message(), timeout_seconds)
        result.seconds = round(time.monotonic() - start_time, 1)
        result.declared_paths = model.declared_paths
        result.reason = model.blocked_reason or error_text
        anyio.run(record_run_outcome, result)
    result.reason = truncate_middle(result.reason.strip(), MAX_REASON_CHARACTERS)
    return result


def execute_run(environment, message, timeout_seconds):
    """Execute `shipfold run` with `message` as its request. Return its stderr, or a description of a timeout."""
    model_flags = ["--model", MODEL, "--api-base", environment.model.url]
    with environment.start_cli("run", "-m", message, "--repo", "repo", *model_flags) as process:
        try:
            return process.communicate(timeout=timeout_seconds)[1]
        except subprocess.TimeoutExpired:
            process.terminate()
            return f"timeout after {timeout_seconds} s\n{process.communicate()[1]}"


async def record_run_outcome(result):
    """Complete `result` from the log of the latest run. It is unchanged if shipfold refused to start one."""
    async with bootstrap.open_bus() as bus:
        try:
            run = (await run_lookup.load_run(bus, None)).state
        except InvalidInputError:
            return
        gate_runs = list(run.gate_runs.values())
        result.commands = list(dict.fromkeys([*run.gates.setup, *(gate_run.command for gate_run in gate_runs)]))
        result.test_results = classify_test_results(gate_runs)
        if run.state == "delivered":
            result.outcome, result.reason = "delivered", ""
            return
        for gate_run in gate_runs:
            # A test's own output can mention a failed download.
            if not gate_run.passed and not gate_run.counts:
                output = await read_gate_output(bus.blobs, gate_run)
                if line := find_unavailable_dependency(output):
                    result.outcome, result.reason = "uninstallable", f"{gate_run.command}: {line}"
                    return


def classify_test_results(gate_runs):
    """Return whether all, some or none of the test commands in `gate_runs` reported per-test results."""
    test_runs = [gate_run for gate_run in gate_runs if gate_run.kind in TEST_GATE_KINDS]
    reporting_commands = {gate_run.command for gate_run in test_runs if gate_run.counts}
    if not reporting_commands:
        return "exit-status" if test_runs else "none"
    return "per-test" if reporting_commands == {gate_run.command for gate_run in test_runs} else "mixed"


def summarize_results(results):
    """Return the totals of `results`. The ratio excludes the commits whose dependencies cannot be installed."""
    delivered = [result for result in results if result.outcome == "delivered"]
    installable_count = sum(result.outcome != "uninstallable" for result in results)
    per_test_count = sum(result.test_results == "per-test" for result in delivered)
    return {
        "commits": len(results),
        "uninstallable": len(results) - installable_count,
        "failed": installable_count - len(delivered),
        "delivered": len(delivered),
        "delivered_with_per_test_results": per_test_count,
        "delivered_with_exit_status": len(delivered) - per_test_count,
        "delivered_ratio": len(delivered) / installable_count if installable_count else None,
    }


def run_benchmark():
    parser = create_parser(__doc__)
    parser.add_argument("clones", nargs="+", metavar="CLONE[@REVISION]", help="a local git repository")
    parser.add_argument("--commits", type=int, default=1, help="commits for each clone without a revision")
    parser.add_argument("--timeout", type=int, default=900, help="seconds for each run")
    options = parser.parse_args()
    if options.commits < 1 or options.timeout < 1:
        parser.error(f"--commits ({options.commits}) and --timeout ({options.timeout}) must be at least 1")
    try:
        commits = [commit for clone in options.clones for commit in select_commits(clone, options.commits)]
    except ValueError as error:
        parser.error(str(error))
    results = []
    for commit in commits:
        results.append(result := replay_commit(commit, options.timeout))
        print(f"{result.outcome}, {result.test_results}: {commit.clone}@{commit.id[:12]}", file=sys.stderr)
        if result.reason:
            print(textwrap.indent(result.reason, "  "), file=sys.stderr)
    totals = summarize_results(results)
    targets = {
        "95% of installable commits are delivered": (totals["delivered_ratio"] or 0) >= TARGET_DELIVERED_RATIO,
        "each delivered commit has per-test results": not totals["delivered_with_exit_status"],
    }
    rows = [asdict(result) for result in results]
    details = (
        {"results": rows} if options.json else {f"commit {number}": row for number, row in enumerate(rows, 1)}
    )
    report_and_exit(details | totals, targets, options.json)


if __name__ == "__main__":
    run_benchmark()
