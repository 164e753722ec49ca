"""Checks that time and memory grow at most linearly, from a quarter of each case's full size to its full size."""

import shutil
import threading
import time
from itertools import pairwise
from statistics import median

import anyio
import msgspec
from msgspec.structs import replace

from benchmarks.support.harness import create_parser, open_temporary_environment, report_and_exit
from benchmarks.support.processes import measure_command, run_actors, sample_memory
from shipfold.actors.runtime.run_cache import append_pending_events, open_run_log
from shipfold.bus.history import create_list_history
from shipfold.events import subjects
from shipfold.events.limits import MAX_PLAN_ITEMS
from shipfold.events.run import RunStarted, RunStopped, TaskFinished
from shipfold.events.value_objects import Spend
from shipfold.ops import bootstrap
from tests.support.decider import DeciderHarness, make_failed_check, make_item
from tests.support.environment import MODEL, PLAIN_WORKFLOW, run_git
from tests.support.mock_llm import call_tool
from tests.support.scripted_model import GATE, ScriptedModel, build_finish_call, build_spec, build_write_calls

NOISE_TOLERANCE = 1.3
TIMEOUT_SECONDS = 1800
EDIT_TURN_COUNT = 20


async def execute_runs(directory, run_ids):
    """Request a run for each of `run_ids`, each in a new repository under `directory`, and wait for delivery."""
    workflow = DeciderHarness(PLAIN_WORKFLOW.read_text()).run.start_event.workflow
    common_fields = {"spec": build_spec("a"), "workflow": workflow, "gates": GATE, "model": MODEL}
    async with bootstrap.open_bus() as bus:
        for run_id in run_ids:
            data = msgspec.json.encode({"id": run_id, "repo": str(directory / run_id)} | common_fields)
            await bus.log.publish_message(subjects.PROJECT_REQUESTED_SUBJECT, data, {})
        with anyio.fail_after(TIMEOUT_SECONDS):
            for run_id in run_ids:
                history = create_list_history(bus.log, subjects.get_run_address(run_id))
                async for event in history.follow_events():
                    if isinstance(event, RunStopped):
                        assert event.type == "run.delivered", event
                        break


def measure_concurrent_runs(environment, run_count):
    """Measure `run_count` whole runs on five actors. A barrier at the plan stage makes them all concurrent."""
    script = ScriptedModel("a")
    barrier = threading.Barrier(run_count)

    def reply_after_barrier(request):
        if request.stage == "plan":
            barrier.wait(TIMEOUT_SECONDS)
        return script(request)

    environment.model.script = script
    with run_actors(environment) as actors:
        anyio.run(execute_runs, environment.directory, ["warm-up"])
        environment.model.script = reply_after_barrier
        with sample_memory(actors.values()) as samples:
            start_time = time.perf_counter()
            anyio.run(execute_runs, environment.directory, [f"run-{index}" for index in range(run_count)])
            return {"all": {"seconds": time.perf_counter() - start_time, "mb": max(samples)}}


def measure_long_run(environment, event_count):
    """Measure writing and reading a run of at least `event_count` events, whose slices repeatedly fail a gate."""
    slice_count = min(MAX_PLAN_ITEMS, max(1, event_count // 200))
    failing_rounds = event_count // slice_count // 5 - 2
    workflow_text = PLAIN_WORKFLOW.read_text().replace("rounds = 6", f"rounds = {failing_rounds + 1}")
    harness = DeciderHarness(workflow_text, *(make_item(f"s{index}") for index in range(slice_count)), hours=1e6)

    async def write_events():
        async with bootstrap.open_bus() as bus:
            run_log = open_run_log(bus.log, harness.run.id)
            run = harness.run = run_log.state
            await run_log.append_event(harness.events[0])
            await append_pending_events(run_log)
            while run.task_requests:
                task = run.open_tasks[run.task_requests[0].task_id]
                if task.stage.name == "gate" and task.round <= failing_rounds:
                    result = make_failed_check(failing_rounds + 1 - task.round)
                else:
                    result = harness.make_passing_result(task)
                await run_log.append_event(TaskFinished(task.id, result, Spend()))
                await append_pending_events(run_log)
            assert run.state == "delivered", run.stop_event
            assert run_log.event_count >= event_count, run_log.event_count

    start_time = time.perf_counter()
    anyio.run(write_events)
    measurements = {"write": {"seconds": time.perf_counter() - start_time}}
    for command in ("status", "events", "list"):
        measurements[command] = measure_command(environment, command, repeat_count=2)
    return measurements


async def copy_run(source_id, copy_count):
    """Store `copy_count` copies of the history, journals and directory of run `source_id` under new ids."""
    host = bootstrap.create_host()
    async with bootstrap.open_bus() as bus:
        source_log = open_run_log(bus.log, source_id)
        run_events = await source_log.apply_new_events()
        events_by_task = {}
        for task_id in source_log.state.tasks:
            journal = create_list_history(bus.log, subjects.get_journal_address(source_id, task_id))
            events_by_task[task_id] = await journal.apply_new_events()
        for index in range(copy_count):
            run_id = f"copy-{index}"
            for task_id, task_events in events_by_task.items():
                journal = create_list_history(bus.log, subjects.get_journal_address(run_id, task_id))
                for event in task_events:
                    await journal.append_event(event)
            history = create_list_history(bus.log, subjects.get_run_address(run_id))
            for event in run_events:
                await history.append_event(
                    replace(event, run_id=run_id) if isinstance(event, RunStarted) else event
                )
            shutil.copytree(host.get_run_directory(source_id), host.get_run_directory(run_id), symlinks=True)


def measure_finished_runs(environment, run_count):
    """Measure commands in a home that has `run_count` finished runs: one real run and its copies."""
    arguments = environment.prepare_run_arguments(ScriptedModel("a"))
    anyio.run(copy_run, environment.run_cli_json("run", *arguments)["run"], run_count - 1)
    return {
        "status": measure_command(environment, "status", repeat_count=7),
        "list": measure_command(environment, "list", repeat_count=3),
        "run": measure_command(environment, "run", *arguments, repeat_count=3),
        "submit": measure_command(environment, "submit", *arguments, repeat_count=7),
    }


def measure_large_repository(environment, file_count):
    """Measure a whole run, and its median turn, in a repository of `file_count` files. Each turn edits a file."""
    environment.commit_files({"README": ""})
    for key in ("gc.autoDetach", "maintenance.autoDetach"):  # Otherwise git would repack during the measurement.
        run_git(environment.repo, "config", key, "false")
    environment.commit_files(
        {f"data/{index // 100}/{index}.txt": f"line {index}\n" * 100 for index in range(file_count)}
    )
    request_times = []

    def reply_with_edit(request):
        request_times.append(time.perf_counter())
        if request.turn <= EDIT_TURN_COUNT:
            return call_tool("write", path="a.py", content=f"turn = {request.turn}\n")
        return build_write_calls("a") if request.turn == EDIT_TURN_COUNT + 1 else build_finish_call()

    arguments = environment.prepare_run_arguments(ScriptedModel("a", overrides={"build*": reply_with_edit}))
    run_measurement = measure_command(environment, "run", *arguments)
    turn_seconds = median(later - earlier for earlier, later in pairwise(request_times))
    return {"run": run_measurement, "turn": {"seconds": turn_seconds}}


# The measuring function and the full size of each case.
CASES = {
    "runs": (measure_concurrent_runs, 200),
    "events": (measure_long_run, 100_000),
    "finished": (measure_finished_runs, 1000),
    "files": (measure_large_repository, 50_000),
}


def run_case(name, size_fraction):
    """Measure the case `name` at a small and a large size, and return its metrics and targets."""
    measure_case, full_size = CASES[name]
    large_size = max(4, round(full_size * size_fraction))
    small_size = 1 if name == "finished" else large_size // 4
    with open_temporary_environment() as environment:
        small_measurements = measure_case(environment, small_size)
    with open_temporary_environment() as environment:
        large_measurements = measure_case(environment, large_size)
    metrics = {"sizes": (small_size, large_size)}
    targets = {}
    for operation, values_by_unit in small_measurements.items():
        must_be_constant = name == "finished" and operation != "list"
        description = "do not grow" if must_be_constant else "grow no faster than the work"
        max_ratio = 1 if must_be_constant else large_size / small_size
        for unit, small_value in values_by_unit.items():
            large_value = large_measurements[operation][unit]
            metrics[f"{operation}_{unit}"] = [round(small_value, 3), round(large_value, 3)]
            is_met = large_value <= small_value * max_ratio * NOISE_TOLERANCE
            targets[f"{name}: {operation}_{unit} {description}"] = is_met
    return metrics, targets


def run_benchmark():
    parser = create_parser(__doc__)
    parser.add_argument("--case", action="append", choices=CASES, help="run only this case; may be repeated")
    parser.add_argument("--size", type=float, default=1.0, help="fraction of the full sizes to use")
    options = parser.parse_args()
    metrics = {}
    targets = {}
    for name in options.case or CASES:
        metrics[name], case_targets = run_case(name, options.size)
        targets |= case_targets
    report_and_exit(metrics, targets, options.json)


if __name__ == "__main__":
    run_benchmark()
