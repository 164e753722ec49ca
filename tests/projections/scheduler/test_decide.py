"""The rules of `decide_next_event`: the tasks, rounds and stop events that follow from task results."""

import pytest
from msgspec.structs import replace

from shipfold.events.results import (
    AnswerResult,
    BlockedResult,
    BuildResult,
    CheckResult,
    DocumentResult,
    JudgeResult,
    PlanResult,
)
from shipfold.events.run import HaltRequested, RunCancelled, RunResumed, TaskFinished
from shipfold.events.settings import Gates
from shipfold.events.value_objects import Criterion, Question, Spend
from shipfold.projections.scheduler.decide import build_stop_event, decide_next_event
from shipfold.projections.state.fold import fold_run_events
from tests.support.decider import FIX_VERDICT, MAJOR_FINDING, DeciderHarness, make_failed_check, make_item
from tests.support.environment import PLAIN_WORKFLOW

SLICE_WORKFLOW = PLAIN_WORKFLOW.read_text()
DELIVER_STAGE = '\n[stage.deliver]\nkind = "deliver"\n'


def make_loop_workflow(extra_keys="", rounds=3):
    """Return a workflow in which a failed `gate` returns to `build`. `extra_keys` are added to `gate`."""
    gate = f'[stage.gate]\nkind = "check"\non_fail = "build"\nrounds = {rounds}\n{extra_keys}'
    return f'[stage.build]\nkind = "build"\n{gate}{DELIVER_STAGE}'


def test_stages_run_in_order_until_delivery():
    harness = DeciderHarness(SLICE_WORKFLOW).run_until()
    assert list(harness.run.tasks) == [
        *("baseline#1", "plan#1", "build/a#1", "gate/a#1", "verify/a#1", "review/a#1", "merge/a#1", "deliver#1"),
    ]
    assert (harness.run.state, harness.run.stop_event.commit) == ("delivered", "merged by merge/a#1")


def test_each_event_prefix_yields_same_next_event():
    events = (
        DeciderHarness(SLICE_WORKFLOW, make_item("a"), make_item("b"), make_item("c", "a"))
        .run_until("gate/a#1")
        .finish_task("gate/a#1", make_failed_check())
        .run_until()
        .events
    )
    for event_count in range(1, len(events)):
        next_event = decide_next_event(fold_run_events(events[:event_count]))
        if isinstance(events[event_count], TaskFinished):
            assert next_event is None
        else:
            assert next_event == replace(events[event_count], id="", time=0.0)


def test_task_is_assigned_to_role_of_its_stage():
    tasks = (
        DeciderHarness(SLICE_WORKFLOW)
        .run_until("build/a#1")
        .finish_task("build/a#1", BlockedResult())
        .run_until()
        .run.tasks
    )
    roles = {task.stage.name: task.request.role for task in tasks.values()}
    assert [roles[name] for name in ("plan", "build", "gate", "verify", "review", "postmortem", "deliver")] == [
        *("planner", "implementer", "verifier", "verifier", "reviewer", "postmortem", "verifier"),
    ]


def test_independent_stages_run_concurrently_and_join():
    source = '[stage.first]\nkind = "write"\n[stage.second]\nkind = "write"\nneeds = []\n'
    harness = DeciderHarness(source + '[stage.both]\nkind = "plan"\nneeds = ["first", "second"]' + DELIVER_STAGE)
    assert harness.open_task_ids == ["first#1", "second#1"]
    assert harness.finish_task("second#1").open_task_ids == ["first#1"]
    assert harness.finish_task("first#1").open_task_ids == ["both#1"]


@pytest.mark.parametrize(("path", "expected_task_id"), [("full", "design#1"), ("short", "deliver#1")])
def test_when_expression_reads_earlier_results(path, expected_task_id):
    source = '[stage.size]\nkind = "write"\n[stage.design]\nkind = "write"\nwhen = "size.choices.path == \'full\'"'
    harness = DeciderHarness(source + DELIVER_STAGE).finish_task(
        "size#1", DocumentResult("", choices={"path": path})
    )
    assert harness.open_task_ids == [expected_task_id]


def test_expression_error_halts_with_stage_name():
    harness = DeciderHarness('[stage.odd]\nkind = "write"\nwhen = "1 / 0"' + DELIVER_STAGE)
    assert harness.run.state == "halted"
    assert "stage odd" in harness.run.stop_event.reason


def test_failure_retries_with_feedback_on_same_work_branch():
    harness = DeciderHarness(SLICE_WORKFLOW).run_until("gate/a#1").finish_task("gate/a#1", make_failed_check())
    (request,) = harness.run.task_requests
    assert (request.task_id, request.feedback, request.head) == (
        "build/a#2",
        "gate/a: tests failed",
        "built by build/a#1",
    )


def test_pass_in_last_allowed_round_delivers():
    harness = DeciderHarness(make_loop_workflow()).run_until("gate#3", gate=make_failed_check()).run_until()
    assert harness.run.state == "delivered"


def test_loop_halts_at_round_cap_until_resume_adds_rounds():
    harness = DeciderHarness(make_loop_workflow()).run_until(gate=make_failed_check())
    assert harness.run.state == "halted"
    assert harness.run.attempt_counts["gate"] == 3
    assert harness.run.halt.resume_flags == "--rounds 2"
    assert "gate reached its cap of 3 rounds" in harness.run.stop_event.reason
    assert harness.append_event(RunResumed("p")).run.state == "halted"
    assert harness.append_event(RunResumed("p", rounds=1)).open_task_ids == ["build#4"]


def test_three_rounds_without_progress_halt_as_stalled():
    harness = DeciderHarness(make_loop_workflow(rounds=20)).run_until(gate=make_failed_check(failure_count=2))
    assert harness.run.attempt_counts["gate"] == 4
    assert "stalled" in harness.run.stop_event.reason


@pytest.mark.parametrize(
    "make_result",
    [
        lambda task: make_failed_check(failure_count=20 - task.round),
        lambda task: make_failed_check(passed_gate_count=task.round),
    ],
)
def test_fewer_failures_or_more_passed_gates_count_as_progress(make_result):
    assert DeciderHarness(make_loop_workflow(rounds=8)).run_until(gate=make_result).run.attempt_counts["gate"] == 8


def test_passed_once_judge_is_not_rerun_after_later_failure():
    harness = (
        DeciderHarness(SLICE_WORKFLOW).run_until("review/a#1").finish_task("review/a#1", FIX_VERDICT).run_until()
    )
    attempt_counts = [harness.run.attempt_counts[f"{name}/a"] for name in ("build", "gate", "verify", "review")]
    assert attempt_counts == [2, 2, 1, 2]
    assert harness.run.review.findings[MAJOR_FINDING.id].status == "fixed"


def test_parallel_judge_failures_start_single_round():
    panel = '[stage.panel]\nkind = "judge"\neach = "[\'x\', \'y\']"\non_fail = "build"\nrounds = 2'
    harness = DeciderHarness(f'[stage.build]\nkind = "build"\n{panel}{DELIVER_STAGE}').finish_task("build#1")
    assert harness.finish_task("panel/x#1", FIX_VERDICT).open_task_ids == ["panel/y#1"]
    (request,) = harness.finish_task("panel/y#1", FIX_VERDICT).run.task_requests
    assert request.task_id == "build#2"
    assert "panel/x" in request.feedback and "panel/y" in request.feedback


def test_blocked_judge_is_retried_once_then_halts():
    harness = DeciderHarness(SLICE_WORKFLOW).run_until(review=BlockedResult(summary="no verdict"))
    assert harness.run.state == "halted"
    assert harness.run.attempt_counts["review/a"] == 2
    assert harness.run.attempt_counts["build/a"] == 1
    assert harness.append_event(RunResumed("p")).open_task_ids == ["review/a#3"]


@pytest.mark.parametrize(
    ("task_id", "result"), [("verify/a#1", JudgeResult("rework", "c")), ("build/a#1", BlockedResult())]
)
def test_rework_or_blocked_build_routes_through_postmortem_to_new_plan(task_id, result):
    harness = DeciderHarness(SLICE_WORKFLOW).run_until(task_id).finish_task(task_id, result)
    assert harness.open_task_ids == ["postmortem#1"]
    assert harness.finish_task("postmortem#1").open_task_ids == ["plan#2"]
    assert "cause" in harness.run.task_requests[0].feedback
    assert harness.run_until().run.state == "delivered"


def test_replanning_is_capped_even_with_new_item_ids():
    harness = DeciderHarness(SLICE_WORKFLOW).run_until(
        gate=make_failed_check(), plan=lambda task: PlanResult((make_item(f"try{task.round}"),))
    )
    assert harness.run.state == "halted"
    assert harness.run.attempt_counts["postmortem"] == 2
    assert harness.run.attempt_counts["plan"] == 3


def test_replanned_slice_retains_unmerged_commits():
    harness = (
        DeciderHarness(SLICE_WORKFLOW)
        .run_until("build/a#1")
        .finish_task("build/a#1", BlockedResult(head="partial-commit"))
        .run_until("build/a#2")
    )
    assert harness.run.task_requests[0].head == "partial-commit"


def test_slice_starts_after_dependency_merges():
    harness = DeciderHarness(SLICE_WORKFLOW, make_item("a"), make_item("b", "a")).run_until("merge/a#1")
    assert harness.open_task_ids == ["merge/a#1"]
    assert harness.finish_task("merge/a#1").run.task_requests[0].base == "merged by merge/a#1"


def test_critical_path_is_scheduled_first_within_job_limit():
    harness = DeciderHarness(
        SLICE_WORKFLOW, make_item("x"), make_item("y"), make_item("a"), make_item("b", "a"), jobs=2
    ).run_until("build/x#1")
    assert harness.open_task_ids == ["build/a#1", "build/x#1"]


@pytest.mark.parametrize("shared_fields", [{"paths": ("src/",)}, {"resources": ("database",)}, {"paths": ()}])
def test_conflicting_slices_run_sequentially(shared_fields):
    harness = DeciderHarness(
        SLICE_WORKFLOW, make_item("a", **shared_fields), make_item("b", **shared_fields)
    ).run_until("merge/a#1")
    assert "build/b#1" not in harness.run.tasks
    assert harness.finish_task("merge/a#1").open_task_ids == ["build/b#1"]


def test_merges_are_serialized():
    harness = (
        DeciderHarness(SLICE_WORKFLOW, make_item("a"), make_item("b"))
        .run_until("merge/a#1")
        .finish_task("review/b#1")
    )
    assert harness.open_task_ids == ["merge/a#1"]
    assert harness.finish_task("merge/a#1").open_task_ids == ["merge/b#1"]


def test_failed_slice_blocks_only_its_dependents():
    harness = (
        DeciderHarness(SLICE_WORKFLOW, make_item("a"), make_item("b", "a"), make_item("c"))
        .run_until("build/c#1")
        .finish_task("build/a#1", BlockedResult())
    )
    harness.run_until("postmortem#1")
    assert [task.id for task in harness.run.merge_tasks] == ["merge/c#1"]
    assert "build/b#1" not in harness.run.tasks


def test_halt_delivers_partial_branch_and_releases_reservations():
    harness = DeciderHarness(SLICE_WORKFLOW, make_item("a"), make_item("b", "a")).run_until("build/b#1")
    build_request = harness.run.task_requests[0]
    harness.append_event(HaltRequested("budget exhausted"))
    assert not harness.run.is_task_active(build_request) and not harness.run.reservations.active
    harness.finish_task("keep_partial#1")
    assert harness.run.state == "halted"
    assert harness.run.stop_event.branch == "partial"
    assert harness.run.stop_event.reason == "budget exhausted"


def test_standby_stage_runs_only_as_failure_target():
    harness = DeciderHarness(SLICE_WORKFLOW).run_until("deliver#1")
    assert "mend#1" not in harness.run.tasks
    assert (
        harness.finish_task("deliver#1", make_failed_check()).run.task_requests[0].feedback
        == "deliver: tests failed"
    )
    assert harness.run_until().run.stop_event.commit == "merged by remerge#1"


def test_resume_reissues_open_tasks_and_invalidates_old_requests():
    harness = DeciderHarness(SLICE_WORKFLOW).run_until("build/a#1")
    (old_request,) = harness.run.task_requests
    (new_request,) = harness.append_event(RunResumed("other")).run.task_requests
    assert new_request.task_id == old_request.task_id
    assert new_request.pool == "other"
    assert harness.run.is_task_active(new_request)
    assert not harness.run.is_task_active(old_request)


def test_cancelled_run_schedules_no_tasks():
    harness = DeciderHarness(SLICE_WORKFLOW).run_until("build/a#1")
    harness.append_event(build_stop_event(harness.run, RunCancelled)).finish_task("build/a#1")
    assert (harness.run.state, harness.open_task_ids) == ("cancelled", [])


def test_hours_limit_halts_before_next_task():
    harness = DeciderHarness(make_loop_workflow(), hours=1).finish_task(
        "build#1", BuildResult(), Spend(seconds=3601)
    )
    assert "1 hours" in harness.run.stop_event.reason


def test_commit_after_delivery_halts_run():
    harness = DeciderHarness(DELIVER_STAGE + '[stage.late]\nkind = "check"').run_until(
        late=CheckResult(True, "c", head="formatted")
    )
    assert harness.run.state == "halted" and "without delivering its last commit" in harness.run.stop_event.reason


def test_run_waits_for_input_only_when_no_task_can_run():
    source = (
        '[stage.okay]\nkind = "ask"\n[stage.notes]\nkind = "write"\nneeds = []'
        + DELIVER_STAGE
        + 'needs = ["okay"]'
    )
    harness = DeciderHarness(source)
    assert harness.run.state == "running"
    assert harness.finish_task("notes#1").run.state == "waiting"
    assert harness.finish_task("okay#1").append_event(RunResumed("p")).open_task_ids == ["deliver#1"]


@pytest.mark.parametrize(
    ("questions", "expected_task_id"), [((), "deliver#1"), ((Question("Which?"),), "clarify#1")]
)
def test_ask_stage_is_skipped_without_questions(questions, expected_task_id):
    source = (
        '[stage.brief]\nkind = "write"\n[stage.clarify]\nkind = "ask"\nquestions = "questions"' + DELIVER_STAGE
    )
    harness = DeciderHarness(source).finish_task("brief#1", DocumentResult("", questions=questions))
    assert harness.open_task_ids == [expected_task_id]


@pytest.mark.parametrize(
    ("choice", "expected_task_id"), [("more", "build#2"), ("redesign", "build#2"), ("ship", "deliver#1")]
)
def test_cap_request_option_selects_next_task(choice, expected_task_id):
    harness = DeciderHarness(make_loop_workflow('at_cap = "ask"\nroutes = ["build"]', rounds=1)).run_until(
        gate=make_failed_check()
    )
    harness.finish_task("gate/_cap#1", AnswerResult(answers=(choice,))).append_event(RunResumed("p"))
    assert harness.open_task_ids == [expected_task_id]
    assert harness.run_until().run.state == ("unverified" if choice == "ship" else "delivered")


def test_criteria_and_gates_are_immutable_after_first_build():
    def make_plan(task):
        text = f"plan {task.round}"
        return PlanResult((make_item("a"),), criteria=(Criterion("N", text),), gates=Gates(test=(text,)))

    harness = DeciderHarness(SLICE_WORKFLOW, gates=Gates()).run_until(
        "build/a#2", plan=make_plan, build=BlockedResult()
    )
    assert (harness.run.criteria["N"].text, harness.run.gates.test) == ("plan 1", ("plan 1",))


def test_nested_reservations_do_not_deadlock():
    feature_stages = '[stage.plan]\nkind = "plan"\n[stage.feature]\neach = "plan.items"\n'
    slice_stage = '[stage.feature.step]\nkind = "build"\neach = "plan.items"\n'
    merge_stage = '[stage.feature.merge]\nkind = "deliver"\nto = "trunk"'
    harness = DeciderHarness(
        feature_stages + slice_stage + merge_stage + DELIVER_STAGE, make_item("a"), make_item("b")
    )
    assert harness.run_until().run.state == "delivered"


def test_resume_does_not_retry_blocked_step_during_its_postmortem():
    harness = DeciderHarness(SLICE_WORKFLOW).run_until("build/a#1")
    harness.finish_task("build/a#1", BlockedResult(summary="no"))
    harness.append_event(HaltRequested("invalid API key")).append_event(RunResumed("default"))
    assert harness.open_task_ids == ["postmortem#1"]
