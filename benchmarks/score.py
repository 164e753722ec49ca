"""Scores setups on tasks with hidden tests. This benchmark calls real models, with your keys and settings."""

import os
import shlex
import sys
from pathlib import Path

import anyio
import msgspec
from filelock import FileLock, Timeout

from benchmarks.scoring.attempts import Attempt
from benchmarks.scoring.grading import check_sandbox_hides
from benchmarks.scoring.setups import parse_setups
from benchmarks.scoring.summary import format_result_line, print_summary_table, summarize_results
from benchmarks.scoring.tasks import BUILTIN_TASKS_DIRECTORY, find_tasks
from benchmarks.support.harness import create_parser
from shipfold.actors.concurrency import run_until, unwrap_exception_group
from shipfold.events.errors import InvalidInputError, ShipfoldError
from shipfold.ops.processes.foreground import wait_for_termination_signal
from shipfold.ops.terminal import print_progress

INTERRUPTED_EXIT_STATUS = 130


def parse_arguments():
    parser = create_parser(__doc__)
    parser.add_argument(
        "directory", nargs="?", type=Path, default=BUILTIN_TASKS_DIRECTORY, help="a task, or a directory of tasks"
    )
    parser.add_argument(
        "--setup",
        action="append",
        default=[],
        metavar="NAME=FLAGS",
        help="flags of `shipfold run`, as in 'small=--model ID --workflow slices'; repeat it for each setup",
    )
    parser.add_argument("--no-baseline", action="store_true", help="omit the bare agent")
    parser.add_argument("--only", action="append", default=[], metavar="PATTERN", help="tasks to score, by name")
    parser.add_argument("--repeat", type=int, default=1, metavar="N", help="attempts per task (default 1)")
    parser.add_argument("--parallel", type=int, default=4, metavar="N", help="concurrent attempts (default 4)")
    parser.add_argument(
        "--budget", default="2", metavar="USD", help="per attempt, unless its setup sets one (default 2)"
    )
    parser.add_argument("--out", type=Path, default=Path("scores"), help="output directory (default scores)")
    parser.add_argument("--dry-run", action="store_true", help="print the maximum cost and exit")
    options = parser.parse_args()
    if min(options.repeat, options.parallel) < 1:
        parser.error("--repeat and --parallel must be 1 or more")
    return options


async def run_attempts(attempts, max_concurrency):
    """Run `attempts` in order, and return the results of those that end before a termination signal."""
    results = []
    semaphore = anyio.Semaphore(max_concurrency)

    async def run_attempt(attempt):
        try:
            result = await attempt.run_and_grade()
        finally:
            semaphore.release()
        results.append(result)
        print_progress(f"[{len(results)}/{len(attempts)}] {format_result_line(result)}")

    async def run_all_attempts():
        with unwrap_exception_group():
            async with anyio.create_task_group() as task_group:
                for attempt in attempts:
                    await semaphore.acquire()
                    task_group.start_soon(run_attempt, attempt)

    await run_until(run_all_attempts(), until=wait_for_termination_signal())
    return results


async def score_setups(options):
    """Run and grade every attempt, print the summary, and return the exit status."""
    output_directory = options.out.resolve()
    tasks = find_tasks(options.directory.resolve(), options.only, output_directory)
    setups = parse_setups(options.setup, options.budget, include_baseline=not options.no_baseline)
    # The setup varies fastest, so that an interrupted scoring has compared all setups on the same tasks.
    attempts = [
        Attempt(output_directory, setup, task, number)
        for number in range(1, options.repeat + 1)
        for task in tasks
        for setup in setups
    ]
    if not output_directory.exists():
        output_directory.mkdir(parents=True)
        (output_directory / ".gitignore").write_text("*\n")
    await check_sandbox_hides(output_directory, *(task.directory for task in tasks))
    for setup in setups:
        print_progress(f"{setup.name}: {shlex.join(setup.flags)}")
    pending_attempts = [attempt for attempt in attempts if not attempt.end_marker_path.exists()]
    max_cost = sum(attempt.setup.budget for attempt in pending_attempts)
    print_progress(
        f"{len(attempts)} attempts in {output_directory}; {len(pending_attempts)} pending, "
        f"with a maximum total cost of ${max_cost:g}"
    )
    if options.dry_run:
        return 0

    with FileLock(output_directory / "lock", timeout=0):
        results = await run_attempts(attempts, options.parallel)
    if len(results) < len(attempts):
        print_progress("interrupted; run the same command to resume")
        return INTERRUPTED_EXIT_STATUS
    results.sort(key=lambda result: (result.task_name, result.setup_name, result.number))
    summaries = {
        setup.name: summarize_results([result for result in results if result.setup_name == setup.name])
        for setup in setups
    }
    if options.json:
        print(msgspec.json.encode({"setups": summaries, "attempts": results}).decode())
    else:
        print_summary_table(summaries)
    return 1 if any(summary["errors"] for summary in summaries.values()) else 0


def run_benchmark():
    options = parse_arguments()
    # The tasks' gates and hidden tests use this environment's Python and pytest.
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    try:
        sys.exit(anyio.run(score_setups, options))
    except Timeout:
        print_progress(f"score: another process has locked {options.out}: wait for it, or use a different --out")
        sys.exit(2)
    except (ShipfoldError, OSError) as error:
        print_progress(f"score: {error}")
        sys.exit(2 if isinstance(error, InvalidInputError) else 1)


if __name__ == "__main__":
    run_benchmark()
