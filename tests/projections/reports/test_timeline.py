"""The timeline of a run, and the live display that renders it."""

from msgspec.structs import replace
from rich.console import Console

from shipfold.events.run import RunCancelled, RunResumed
from shipfold.events.value_objects import Spend
from shipfold.ops.views import live_display
from shipfold.projections.reports.markdown import render_markdown_report
from shipfold.projections.reports.stage_statistics import summarize_stages
from shipfold.projections.reports.timeline import build_timeline
from shipfold.projections.scheduler.decide import build_stop_event
from shipfold.projections.state.fold import fold_run_events
from tests.support.decider import DeciderHarness, make_failed_check, make_item
from tests.support.environment import PLAIN_WORKFLOW


def start_four_slices():
    """Return a harness in which `a` and `b` are building, `c` depends on `b`, and `d` conflicts with `a`."""
    items = (make_item("a"), make_item("b"), make_item("c", "b"), make_item("d", paths=("a.py",)))
    return DeciderHarness(PLAIN_WORKFLOW.read_text(), *items).run_until("build/b#1")


def list_bars(timeline):
    return [bar for row in timeline.rows for bar in row.bars]


def list_end_positions(timeline):
    return [timeline.get_relative_position(bar.end) for bar in list_bars(timeline)]


def test_row_describes_current_task_or_wait_reason():
    run = start_four_slices().finish_task("build/b#1").finish_task("gate/b#1", make_failed_check()).run
    assert {row.item_ids[0]: row.description for row in build_timeline(run).item_rows} == {
        "a": "build",
        "b": "build, round 2",
        "c": "waits for b to merge",
        "d": "waits for the reservation of slice/a",
    }
    gate_summary = next(summary for summary in summarize_stages(run) if summary.stage.name == "gate")
    assert (gate_summary.round, gate_summary.cap) == (2, 6)


def test_critical_path_follows_longest_dependency_chain():
    harness = DeciderHarness(PLAIN_WORKFLOW.read_text(), make_item("a"), make_item("b"), make_item("c", "b"))
    harness.run_until("build/b#1")
    for stage_name in ("build", "gate", "verify", "review", "merge"):
        harness.finish_task(f"{stage_name}/a#1")
    timeline = build_timeline(harness.run_until().run)
    critical_bars = sorted((bar for bar in list_bars(timeline) if bar.is_critical), key=lambda bar: bar.start)
    assert list(dict.fromkeys(bar.task.item_ids for bar in critical_bars)) == [(), ("b",), ("c",)]
    assert (critical_bars[0].task.id, critical_bars[-1].task.id) == ("baseline#1", "deliver#1")
    assert timeline.item_rows[-1].waits[0].reason == "b"
    assert {row.description for row in timeline.item_rows} == {"merged"}


def test_all_rows_of_cancelled_run_are_stopped():
    harness = start_four_slices()
    harness.append_event(build_stop_event(harness.run, RunCancelled))
    assert {row.status for row in build_timeline(harness.run).rows} == {"stopped"}


def test_pause_is_excluded_from_time_axis():
    harness = start_four_slices()
    harness.append_event(build_stop_event(harness.run, RunCancelled))
    resume_index = len(harness.events)
    events = harness.append_event(RunResumed("default")).run_until().events
    delayed_events = [replace(event, time=event.time + 36_000) for event in events[resume_index:]]
    delayed_run = fold_run_events([*events[:resume_index], *delayed_events])
    timeline = build_timeline(harness.run)
    delayed_timeline = build_timeline(delayed_run)
    assert timeline.seconds == delayed_timeline.seconds == len(events) - 2
    assert list_end_positions(timeline) == list_end_positions(delayed_timeline)
    assert "was stopped for 10h 00m in between" in render_markdown_report(delayed_run)


def test_live_display_shows_concurrent_slices_within_terminal_height():
    items = [make_item(f"s{index}") for index in range(40)]
    run = DeciderHarness(PLAIN_WORKFLOW.read_text(), *items).run_until("build/s3#1").run
    console = Console(width=80, height=24, force_terminal=False)
    display = live_display.render_live_display(
        run, Spend(), run.update_time + 60, lambda task_id: f"[red]{task_id}\x1b[2J", *console.size
    )
    with console.capture() as captured:
        console.print(display)
    lines = captured.get().splitlines()
    assert len(lines) < 24
    assert "\x1b" not in captured.get()
    assert "and 29 more" in lines[-1]
    assert sum("━━━" in line and "[red]build/" in line for line in lines) == 4
