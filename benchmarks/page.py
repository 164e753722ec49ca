"""Measures the dashboard's page load time for a run of 10,000 events and for a list of 1,000 runs."""

import json
import math
import time
from statistics import median

import anyio
from msgspec.structs import replace

from benchmarks.support.harness import create_parser, open_temporary_environment, report_and_exit
from shipfold.actors.browser import chromium
from shipfold.events import codec, subjects
from shipfold.events.run import RunStarted
from shipfold.ops import bootstrap
from tests.support.decider import DeciderHarness, make_failed_check, make_item
from tests.support.environment import PLAIN_WORKFLOW

TARGET_SECONDS = 1.0
EVENTS_PER_SLICE = 23  # Including two failing rounds.
WAIT_FOR_PAINT_SCRIPT = "new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)))"
# The metric prefix, the URL path, and a selector that must match several elements.
PAGES = (("long_run", "runs/long", ".task"), ("all_runs", "", ".run"))


def generate_events(slice_count):
    """Return the events that the scheduler produces for a whole run in which each slice fails its gate twice."""
    items = [make_item(f"slice-{index}") for index in range(slice_count)]
    harness = DeciderHarness(PLAIN_WORKFLOW.read_text(), *items)
    return harness.run_until(gate=lambda task: make_failed_check() if task.round < 3 else None).events


async def store_run(log, run_id, events):
    """Store `events` as the history of `run_id`, one second apart and ending now."""
    address = subjects.get_run_address(run_id)
    start_time = time.time() - len(events)
    version = 0
    for position, event in enumerate(events, 1):
        event = replace(event, position=position, format_version=codec.FORMAT_VERSION, time=start_time + position)
        if isinstance(event, RunStarted):
            event = replace(event, run_id=run_id)
        data = codec.encode_event(event)
        version = await log.append_message(address.get_subject(event), data, address.subject_filter, version)


async def measure_page_load(environment, page, path, selector):
    """Start a dashboard, and return the seconds to first paint of `path` with a cold and a warm server."""
    with environment.start_cli("ui", "--port", "0", "--json") as server:
        try:
            url = json.loads(await anyio.to_thread.run_sync(server.stdout.readline))["url"]
            durations = []
            for _ in range(2):
                await page.goto("about:blank")
                start_time = time.perf_counter()
                await page.goto(url + path)
                await page.evaluate(WAIT_FOR_PAINT_SCRIPT)
                durations.append(time.perf_counter() - start_time)
                assert await page.locator(selector).count() > 1, (
                    f"page {path!r} has no elements matching {selector}"
                )
            return durations
        finally:
            server.terminate()


async def measure_pages(environment, options):
    """Store the runs, and return the median cold and warm load times of PAGES."""
    long_run_events = generate_events(math.ceil(options.events / EVENTS_PER_SLICE))
    short_run_events = generate_events(1)
    assert len(long_run_events) >= options.events, f"the long run has only {len(long_run_events)} events"
    metrics = {"events": len(long_run_events), "runs": options.runs}
    async with bootstrap.open_bus() as bus:
        async with anyio.create_task_group() as task_group:
            task_group.start_soon(store_run, bus.log, "long", long_run_events)
            for index in range(options.runs - 1):
                await store_run(bus.log, f"short-{index}", short_run_events)
        async with chromium.launch_page("") as page:
            for name, path, selector in PAGES:
                samples = [
                    await measure_page_load(environment, page, path, selector) for _ in range(options.repeats)
                ]
                cold_durations, warm_durations = zip(*samples, strict=True)
                metrics[f"{name}_seconds"] = round(median(cold_durations), 3)
                metrics[f"{name}_again_seconds"] = round(median(warm_durations), 3)
    return metrics


def run_benchmark():
    parser = create_parser(__doc__)
    parser.add_argument("--events", type=int, default=10_000)
    parser.add_argument("--runs", type=int, default=1_000)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    with open_temporary_environment() as environment:
        metrics = anyio.run(measure_pages, environment, options)
    targets = {
        f"a run of {options.events:,} events opens in under a second": metrics["long_run_seconds"]
        < TARGET_SECONDS,
        f"{options.runs:,} runs open in under a second": metrics["all_runs_seconds"] < TARGET_SECONDS,
    }
    report_and_exit(metrics, targets, options.json)


if __name__ == "__main__":
    run_benchmark()
