"""User input requests, and the effect of each response."""

import pytest

from shipfold.events.results import AnswerResult, BlockedResult, CheckResult, PlanResult
from shipfold.events.run import RunForked, RunResumed
from shipfold.events.settings import Settings
from shipfold.events.value_objects import Question
from shipfold.ops.workflows import loader, validation
from shipfold.ops.workflows.approval_stages import add_approval_stages
from shipfold.projections.reports.status import get_status
from shipfold.projections.scheduler.cap_requests import list_pending_input_requests
from tests.support.decider import DeciderHarness, load_test_workflow, make_failed_check, make_item
from tests.support.environment import PLAIN_WORKFLOW

QUESTION = Question("Which colour?", ("red", "blue"), "red")
PRODUCTION_WORKFLOW = """
[stage.a]
kind = "build"
[stage.deliver]
kind = "deliver"
[stage.live]
kind = "deliver"
to = "production"
"""


def start_run_with_approvals(source, *items, **settings):
    """Return a harness for the workflow `source`, with the approval stages that `settings` require."""
    workflow = add_approval_stages(load_test_workflow(source), Settings(**settings))
    validation.validate_workflow(workflow, "with-approvals")
    return DeciderHarness(workflow, *items, **settings)


def answer_and_resume(harness, answer):
    """Respond to the only pending input request with `answer`, and resume the run."""
    (request,) = list_pending_input_requests(harness.run)
    if request.task_id not in harness.run.open_tasks:
        harness.append_event(request)
    harness.finish_task(request.task_id, answer)
    return harness.append_event(RunResumed("default"))


def test_plan_approval_precedes_builds_and_rejection_requests_new_plan():
    item = make_item("hats", goal="Sell them")
    harness = start_run_with_approvals(PLAIN_WORKFLOW.read_text(), item, approve_plan=True).run_until()
    run = harness.run
    assert (run.state, run.has_build_started) == ("waiting", False)
    assert "- hats: hats\n    Sell them" in run.input_requests[0].text
    assert get_status(run).next_command == "shipfold approve r"

    answer_and_resume(harness, AnswerResult(False, summary="Fewer slices"))
    assert "Fewer slices" in run.open_tasks["plan#2"].request.feedback
    harness.run_until()
    assert (run.state, run.has_build_started) == ("waiting", False)
    answer_and_resume(harness, AnswerResult()).run_until()
    assert run.state == "delivered"


@pytest.mark.parametrize("workflow_name", loader.list_builtin_workflows())
def test_built_in_workflow_does_not_build_before_plan_approval(workflow_name):
    harness = start_run_with_approvals(workflow_name, approve_plan=True).run_until()
    while not any(request.task_id.startswith("plan_approval") for request in harness.run.input_requests):
        answer_and_resume(harness, AnswerResult()).run_until()
    assert not harness.run.has_build_started
    assert "- a: a" in harness.run.input_requests[0].text


def test_independent_stage_runs_while_input_is_pending():
    source = '[stage.q]\nkind = "ask"\n[stage.a]\nkind = "build"\nneeds = []\n'
    source += '[stage.deliver]\nkind = "deliver"\nneeds = ["q", "a"]\n'
    harness = DeciderHarness(source)
    assert (harness.run.state, harness.open_task_ids) == ("running", ["q#1", "a#1"])
    assert harness.finish_task("a#1").run.state == "waiting"


def test_question_halts_autonomous_run_until_answered():
    plan = PlanResult((make_item("a"),), questions=(QUESTION, QUESTION))
    harness = start_run_with_approvals(PLAIN_WORKFLOW.read_text(), autonomous=True).run_until(plan=plan)
    run = harness.run
    assert (run.state, run.has_build_started) == ("halted", False)
    assert get_status(run).next_command == "shipfold answer r"
    assert "Which colour?" in run.stop_event.reason
    assert list_pending_input_requests(run)[0].questions == (QUESTION,)
    answer_and_resume(harness, AnswerResult(answers=("blue",))).run_until()
    assert run.state == "delivered"


@pytest.fixture
def capped_harness():
    """A run that halted because a loop reached its round cap."""
    harness = DeciderHarness(PLAIN_WORKFLOW.read_text()).run_until(gate=make_failed_check())
    assert harness.run.state == "halted"
    assert list_pending_input_requests(harness.run)[0].questions[0].options == ("more", "ship", "redesign")
    return harness


def test_ship_option_ends_run_as_unverified(capped_harness):
    answer_and_resume(capped_harness, AnswerResult(answers=("ship",))).run_until(gate=make_failed_check())
    assert capped_harness.run.state == "unverified"
    assert "tests failed" in capped_harness.run.accepted_issues[0].issues


def test_redesign_option_requests_new_plan_with_user_comment(capped_harness):
    answer_and_resume(capped_harness, AnswerResult(answers=("redesign",), summary="Use a table"))
    (request,) = capped_harness.run.task_requests
    assert request.task_id.startswith("plan#")
    assert "Use a table" in request.feedback
    assert capped_harness.run_until().run.state == "delivered"


def test_more_option_adds_rounds_until_next_cap(capped_harness):
    run = capped_harness.run
    initial_attempt_count = run.attempt_counts["gate/a"]
    answer_and_resume(capped_harness, AnswerResult(answers=("more",))).run_until(gate=make_failed_check())
    assert run.state == "halted"
    assert run.attempt_counts["gate/a"] > initial_attempt_count
    assert len(list_pending_input_requests(run)) == 1


def test_each_production_deployment_attempt_requires_new_approval():
    harness = DeciderHarness(PRODUCTION_WORKFLOW).run_until()
    assert answer_and_resume(harness, AnswerResult(False)).run.state == "halted"
    assert harness.append_event(RunResumed("default")).run.state == "waiting"
    assert answer_and_resume(harness, AnswerResult()).run_until(live=make_failed_check()).run.state == "halted"
    assert harness.append_event(RunResumed("default")).run.state == "waiting"
    unknown_outcome = BlockedResult(summary="interrupted", questions=(Question("Done?", ("done", "again")),))
    assert answer_and_resume(harness, AnswerResult()).run_until(live=unknown_outcome).run.state == "waiting"
    assert answer_and_resume(harness, AnswerResult(answers=("again",))).run_until().run.state == "delivered"


def test_fork_does_not_inherit_production_approval():
    harness = answer_and_resume(DeciderHarness(PRODUCTION_WORKFLOW).run_until(), AnswerResult())
    assert harness.open_task_ids == ["live#2"]
    harness.append_event(RunForked("source", "event")).run_until()
    assert harness.run.state == "waiting"
    assert [request.task_id for request in harness.run.input_requests] == ["live#3"]


def test_undelivered_commit_is_not_deployed_to_production():
    source = PRODUCTION_WORKFLOW.replace("[stage.live]", '[stage.late]\nkind = "check"\n[stage.live]')
    run = DeciderHarness(source).run_until(late=CheckResult(True, "c", head="formatted")).run
    assert (run.state, run.input_requests) == ("halted", [])
    assert "not been verified" in run.stop_event.reason
