"""A stage's `passes` is evaluated once and recorded. Routing, resume and all views read that value."""

import pytest
from msgspec.structs import replace

from shipfold.events.results import BuildResult, DocumentResult, JudgeResult
from shipfold.events.run import HaltRequested, RunResumed, TaskEvaluated, TaskFinished
from shipfold.events.value_objects import Spend
from shipfold.projections.reports.status import get_status
from shipfold.projections.reports.timeline import get_task_status
from shipfold.projections.scheduler import expressions
from shipfold.projections.scheduler.decide import decide_next_event
from shipfold.projections.state.fold import fold_run_events
from shipfold.projections.traces.run_trace import RunTrace
from shipfold.projections.traces.spans import Span
from tests.support.decider import FIX_VERDICT, DeciderHarness

WORKFLOW = """
[options]
strict = true

[stage.rate]
kind = "{kind}"
choices = {{ grade = ["A", "F"] }}
passes = "{passes}"

[stage.deliver]
kind = "deliver"
"""
GRADE_IS_A = "result.choices.grade == 'A' or not options.strict"
SHIP_WITH_GRADE_F = JudgeResult("ship", "base", choices={"grade": "F"}, summary="acceptable")


def start_run(kind, passes):
    return DeciderHarness(WORKFLOW.format(kind=kind, passes=passes))


def list_span_errors(events, task_id):
    trace = RunTrace()
    spans = [signal for event in events for signal in trace.apply_event(event) if isinstance(signal, Span)]
    return [span.error for span in spans if span.attributes.get("shipfold.task") == task_id]


def test_ship_verdict_with_false_passes_is_failed_and_retried():
    harness = start_run("judge", GRADE_IS_A).finish_task("rate#1", SHIP_WITH_GRADE_F)
    assert harness.run.state == "halted" and GRADE_IS_A in harness.run.stop_event.reason
    assert get_task_status(harness.run, harness.run.tasks["rate#1"]) == "failed"
    assert get_status(harness.run).failed_attempts == ["rate#1: acceptable"]
    assert list_span_errors(harness.events, "rate#1") == ["acceptable"]
    assert harness.append_event(RunResumed("pool")).open_task_ids == ["rate#2"]


def test_fix_verdict_with_true_passes_is_passed_and_not_retried():
    harness = start_run("judge", "true").finish_task("rate#1", FIX_VERDICT)
    assert get_task_status(harness.run, harness.run.tasks["rate#1"]) == "passed"
    assert harness.append_event(HaltRequested("paused")).append_event(RunResumed("pool")).open_task_ids == [
        "deliver#1"
    ]


def test_expression_error_halts_run_and_fold_does_not_evaluate_it(monkeypatch):
    harness = start_run("write", "1 > result.choices.grade")
    harness.finish_task("rate#1", DocumentResult("text", choices={"grade": "A"}))
    assert "1 > result.choices.grade" in harness.run.stop_event.reason
    assert get_task_status(harness.run, harness.run.tasks["rate#1"]) == "failed"
    assert harness.append_event(RunResumed("pool")).open_task_ids == ["rate#2"]
    monkeypatch.setattr(
        expressions, "compile_expression", lambda source: pytest.fail(f"the fold evaluated {source}")
    )
    assert get_status(fold_run_events(harness.events)) == get_status(harness.run)


def test_changed_options_reevaluate_false_passes():
    harness = start_run("judge", GRADE_IS_A).finish_task("rate#1", SHIP_WITH_GRADE_F)
    settings = replace(harness.run.settings, options={"strict": False})
    assert harness.append_event(RunResumed("pool", settings=settings)).open_task_ids == ["deliver#1"]


def test_resume_retries_failed_step_in_log_without_evaluations():
    harness = start_run("write", GRADE_IS_A).finish_task("rate#1", DocumentResult("text", choices={"grade": "F"}))
    harness.events = [event for event in harness.events if not isinstance(event, TaskEvaluated)]
    harness.run = fold_run_events(harness.events)
    assert harness.run.state == "halted"
    assert harness.append_event(RunResumed("pool")).open_task_ids == ["rate#2"]


def test_inconsistent_event_halts_run_without_raising():
    harness = start_run("judge", "true")
    run = fold_run_events(
        [*harness.events, TaskFinished("absent#1", BuildResult(), Spend(), position=3), RunResumed("pool")]
    )
    assert (get_status(run).state, decide_next_event(run)) == ("halted", None)
    assert "shipfold fork r --at 2" in get_status(run).reason
