"""Measures the takeover latency after a worker receives SIGKILL or SIGTERM, and the latency of `cancel`."""

import signal
import time

import anyio
import psutil

from benchmarks.support.harness import create_parser, open_temporary_environment, report_and_exit
from shipfold.ops import bootstrap
from shipfold.ops.queries import run_lookup
from tests.support.crash_injection.audit import BUILD_TASK_ID, create_blocking_model, prepare_hanging_run
from tests.support.crash_injection.processes import ForkedCommand, wait_until


async def measure_takeover(environment, signal_number):
    """Return the seconds from sending `signal_number` to a worker until the next model request of its task."""
    script = create_blocking_model(2)
    directory = environment.directory
    actor_command = ("actor", "--api-base", environment.model.url)
    with ForkedCommand(directory, *actor_command, "planner", "verifier", "implementer") as first_worker:
        ForkedCommand(directory, "submit", *environment.prepare_run_arguments(script)).wait_for_exit()
        await wait_until(script.blocked.is_set)
        with ForkedCommand(directory, *actor_command, "implementer") as second_worker:
            await wait_until(lambda: "serving" in second_worker.output)
            first_worker.send_signal(signal_number)
            signal_time = time.time()
            await wait_until(lambda: len(environment.model.get_task_requests(BUILD_TASK_ID)) > 2)
            return time.time() - signal_time


def find_sleep_processes(ancestor_pid):
    return [
        process for process in psutil.Process(ancestor_pid).children(recursive=True) if process.name() == "sleep"
    ]


async def measure_cancel(environment):
    """Return the seconds from `run.cancelled` until every process started by a hanging command has exited."""
    _, arguments, marker_path = prepare_hanging_run(environment)
    with ForkedCommand(environment.directory, *arguments) as run_process:
        await wait_until(lambda: marker_path.exists() and len(find_sleep_processes(run_process.pid)) == 2)
        sleep_processes = find_sleep_processes(run_process.pid)
        async with bootstrap.open_bus() as bus:
            run_id = await run_lookup.resolve_run_id(bus, None)
            with ForkedCommand(environment.directory, "cancel", run_id):
                await wait_until(lambda: not any(process.is_running() for process in sleep_processes))
                return time.time() - (await run_lookup.load_run(bus, run_id)).state.stop_event.time


def run_measurement(measure_seconds, *arguments):
    with open_temporary_environment() as environment:
        return round(anyio.run(measure_seconds, environment, *arguments), 2)


def run_benchmark():
    options = create_parser(__doc__).parse_args()
    metrics = {
        "after_sigkill_s": run_measurement(measure_takeover, signal.SIGKILL),
        "after_sigterm_s": run_measurement(measure_takeover, signal.SIGTERM),
        "cancel_s": run_measurement(measure_cancel),
    }
    targets = {
        "work goes on within 15 s of a death": metrics["after_sigkill_s"] < 15,
        "SIGTERM hands work over within 2 s": metrics["after_sigterm_s"] < 2,
        "cancel ends a command within 2 s": metrics["cancel_s"] < 2,
    }
    report_and_exit(metrics, targets, options.json)


if __name__ == "__main__":
    run_benchmark()
