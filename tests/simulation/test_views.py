"""Traces and dashboard pages of simulated runs, in which workers are killed, suspended and replaced."""

import pytest

from shipfold.events import subjects
from shipfold.ops.dashboard.pages import TABS, PageRenderer, RunPage
from shipfold.projections.reports.markdown import render_markdown_report
from shipfold.projections.state.fold import fold_run_events
from shipfold.projections.traces.run_trace import RunTrace
from shipfold.projections.traces.spans import Span
from shipfold.projections.traces.task_trace import TaskTrace
from tests.simulation.invariants import RUN_ADDRESS, RUN_ID
from tests.simulation.runner import Simulation

RENDERER = PageRenderer("")


def simulate_histories(seed):
    """Return the run events of `seed`, and its journal events by task id."""
    simulation = Simulation(seed)
    simulation.execute_run()

    def decode_history(address):
        return [address.decode_event(entry.data) for entry in simulation.server.histories[address.subject_filter]]

    task_ids = simulation.invariants.run.tasks
    journals = {task_id: decode_history(subjects.get_journal_address(RUN_ID, task_id)) for task_id in task_ids}
    return decode_history(RUN_ADDRESS), journals


def assert_spans_form_single_tree(events, journals):
    run_trace = RunTrace()
    signals = [signal for event in events for signal in run_trace.apply_event(event)]
    signals += run_trace.end_open_spans(run_trace.run.update_time)
    for task_id, journal in journals.items():
        task_trace = TaskTrace(run_trace, task_id, capture_content=False)
        signals += [signal for event in journal for signal in task_trace.apply_event(event)]
    spans = [signal for signal in signals if isinstance(signal, Span)]
    span_ids = {span.id for span in spans}
    assert len(span_ids) == len(spans)
    assert [span.parent_id for span in spans if span.parent_id not in span_ids] == [None]
    assert {span.attributes.get("shipfold.task") for span in spans} >= set(run_trace.run.tasks)


def assert_pages_render(events, journals, event_count):
    """Render every dashboard tab and the Markdown report for the first `event_count` of `events`."""
    run = fold_run_events(events[:event_count])
    last_task = next(reversed(run.tasks.values()), None)
    journal = journals[last_task.id] if last_task else []
    for tab in TABS:
        page = RunPage(
            tab, run, events[:event_count], len(events), run.update_time, selected_task=last_task, journal=journal
        )
        assert f'pill {run.state}"' in RENDERER.render_run_page(page, {})
    assert ("**Delivered.**" in render_markdown_report(run)) == (run.state == "delivered")


@pytest.mark.parametrize("seed", range(24))
def test_trace_is_single_tree_and_every_page_renders(seed):
    events, journals = simulate_histories(seed)
    assert_spans_form_single_tree(events, journals)
    for event_count in (len(events) // 3, 2 * len(events) // 3, len(events)):
        assert_pages_render(events, journals, event_count)
