"""Prints a progress line for each event of a run and, on a terminal, shows the live display below them."""

import os
import sys
import time
from contextlib import nullcontext

import anyio

from shipfold.bus.log import EventLog
from shipfold.ops.queries.live_run import LiveRun
from shipfold.ops.terminal import print_progress
from shipfold.ops.views import progress
lazy from shipfold.ops.views.live_display import open_live_display

MIN_FRAME_SECONDS = 0.1
IDLE_FRAME_SECONDS = 0.5
# This process may also be executing the run, so rendering is limited to a tenth of its time.
_SLEEP_TO_RENDER_RATIO = 9
_MAX_SLEEP_SECONDS = 1


async def watch_run(log: EventLog, run_id: str, skipped_event_count: int = 0) -> None:
    """Display the run on stderr until it stops. Its first `skipped_event_count` events get no progress line."""
    live_run = LiveRun(log, run_id)
    is_live = _supports_live_display()
    min_sleep_seconds = MIN_FRAME_SECONDS if is_live else 0
    new_events = (await live_run.apply_new_events())[skipped_event_count:]
    print_progress("\n".join(progress.format_run_header(live_run.run)))
    with open_live_display(live_run) if is_live else nullcontext(_print_lines) as display_lines:
        async with log.subscribe_to_changes(live_run.subject_filter) as notifier:
            while True:
                new_events += await live_run.apply_new_events()
                render_start_time = time.monotonic()
                run = live_run.run
                lines = [progress.format_progress_line(run, event) for event in new_events]
                display_lines([line for line in lines if line])
                if run.state != "running":
                    return
                new_events = []
                render_seconds = time.monotonic() - render_start_time
                sleep_seconds = min(_MAX_SLEEP_SECONDS, _SLEEP_TO_RENDER_RATIO * render_seconds)
                await anyio.sleep(max(min_sleep_seconds, sleep_seconds))
                with anyio.move_on_after(IDLE_FRAME_SECONDS if is_live else None):
                    await notifier.wait_for_change()


def _supports_live_display() -> bool:
    """Return whether stderr is a Unicode terminal with cursor control, outside CI."""
    if not sys.stderr.isatty() or os.environ.get("TERM") == "dumb" or os.environ.get("CI"):
        return False
    return sys.stderr.encoding.lower().startswith("utf")


def _print_lines(lines: list[str]) -> None:
    for line in lines:
        print_progress(line)
