"""Measures the wall-clock time and resident memory of shipfold processes."""

import subprocess
import tempfile
import threading
import time
from contextlib import contextmanager, suppress

import psutil

BYTES_PER_MB = 1e6
SAMPLE_INTERVAL_SECONDS = 0.02


@contextmanager
def sample_memory(processes):
    """Yield a list to which a thread periodically appends the total resident megabytes of `processes`."""
    samples = [0.0]
    stop_event = threading.Event()

    def collect_samples():
        while not stop_event.wait(SAMPLE_INTERVAL_SECONDS):
            with suppress(psutil.Error):
                samples.append(sum(process.memory_info().rss for process in processes) / BYTES_PER_MB)

    thread = threading.Thread(target=collect_samples)
    thread.start()
    try:
        yield samples
    finally:
        stop_event.set()
        thread.join()


def measure_command(environment, *arguments, repeat_count=1):
    """Return the minimum seconds and peak megabytes of `shipfold *arguments`, asserting that it succeeds."""
    durations = []
    memory_samples = []
    for _ in range(repeat_count):
        with tempfile.TemporaryFile("w+") as stderr_file:
            start_time = time.perf_counter()
            process = environment.start_cli(*arguments, stdout=subprocess.DEVNULL, stderr=stderr_file)
            with sample_memory([psutil.Process(process.pid)]) as samples:
                exit_status = process.wait()
                durations.append(time.perf_counter() - start_time)
            stderr_file.seek(0)
            assert exit_status == 0, f"shipfold {' '.join(arguments)}: {stderr_file.read()[-2000:]}"
        memory_samples += samples
    return {"seconds": min(durations), "mb": max(memory_samples)}


@contextmanager
def run_actors(environment):
    """Run `shipfold up`, yield the actor processes by role, and run `shipfold down` on exit."""
    supervisor = psutil.Process(environment.run_cli_json("up", "--api-base", environment.model.url)["pid"])
    try:
        processes_by_role = {}
        for child in supervisor.children():
            command_line = child.cmdline()
            if "actor" in command_line:
                processes_by_role[command_line[command_line.index("actor") + 1]] = child
        yield processes_by_role
    finally:
        environment.run_cli_json("down")


def wait_until_run_exists(environment, run_id):
    """Poll `shipfold status` until a planner has started the submitted run `run_id`."""
    while environment.run_cli("status", run_id).returncode:
        pass
