"""The built-in workflow `debate`."""

import json

import pytest
from msgspec.structs import replace

from shipfold.events.results import CheckResult, DiagnosisResult, GateRun
from tests.support.decider import FIX_VERDICT, DeciderHarness, make_failed_check
from tests.support.scripted_model import build_finding, build_finish_call
from tests.support.workflow_model import WorkflowModel, count_stage_tasks

WORKFLOW_FLAGS = ("--workflow", "debate")


def make_setup_failure(exit_status):
    return CheckResult(False, "c", (GateRun("k", "setup", "install", "c", "t", False, exit_status, 0, ""),))


@pytest.mark.parametrize(("exit_status", "attempt_count"), [(1, 3), (127, 1)])
def test_toolchain_failure_is_retried_unless_executable_is_missing(exit_status, attempt_count):
    harness = DeciderHarness("debate").run_until("postmortem#1", toolchain=make_setup_failure(exit_status))
    assert count_stage_tasks(harness, "toolchain") == attempt_count
    harness.finish_task("postmortem#1", DiagnosisResult("toolchain", ("cause",)))
    assert harness.run_until().run.state == "delivered"


@pytest.mark.parametrize(("stage", "failure"), [("chain", make_failed_check()), ("fidelity", FIX_VERDICT)])
def test_failed_check_is_repaired_until_postmortem(stage, failure):
    harness = DeciderHarness("debate").run_until("postmortem#1", **{stage: failure})
    assert count_stage_tasks(harness, stage) == 4
    assert count_stage_tasks(harness, "mend") == 3
    assert count_stage_tasks(harness, "review") == 0


def test_single_rejection_reruns_both_planners():
    harness = DeciderHarness("debate").run_until("review/second#1").finish_task("review/first#1")
    assert harness.finish_task("review/second#1", FIX_VERDICT).open_task_ids == ["postmortem#1"]
    assert harness.finish_task("postmortem#1").open_task_ids == ["drafts/first#2", "drafts/second#2"]
    assert harness.run.trunk_head == "merged by merge/a#1"


def test_repeated_rejections_halt_at_the_cap():
    harness = DeciderHarness("debate").run_until(review=replace(FIX_VERDICT, summary="no"))
    assert harness.run.state == "halted"
    assert count_stage_tasks(harness, "postmortem") == 3
    assert count_stage_tasks(harness, "plan") == 4


async def test_two_models_plan_and_review_independently(environment):
    script = WorkflowModel("one")
    script.overrides["drafts/*"] = lambda request: build_finish_call(
        items=script.build_plan_items(), summary=f"IDEA OF {request.task_id}"
    )
    run = await environment.execute_run(
        script, *WORKFLOW_FLAGS, "--set", "models.second=openai/other", gate=None, spec_text="Name things."
    )
    assert (run.state, list(run.criteria)) == ("delivered", ["C1"])
    second_model_task_ids = {
        request.task_id for request in environment.model.requests if request.body["model"] == "other"
    }
    assert second_model_task_ids == {"drafts/second#1", "review/second#1"}
    assert [
        environment.model.get_task_requests(task_id)[0].prompt.count("IDEA OF")
        for task_id in ("drafts/second#1", "plan#1")
    ] == [0, 2]


async def test_plan_must_answer_postmortem_that_reports_failure_trend(environment):
    script = WorkflowModel("one")

    def reject_with_finding(request):
        verdict = json.loads(script.build_verdict(request)["arguments"])
        return build_finish_call(
            **verdict | {"findings": [build_finding("one.py", f"Wrong {request.task_id}") | {"criterion": "C1"}]}
        )

    script.overrides = {
        "review/first#[12]": reject_with_finding,
        "plan#2": [build_finish_call(items=[], answers=[]), build_finish_call(items=[], answers=["Done."])],
        "plan#3": [build_finish_call(items=[], answers=["Done."])],
    }
    run = await environment.execute_run(script, *WORKFLOW_FLAGS)
    assert (run.state, "define#1" in run.tasks) == ("delivered", False)
    assert (
        "for each of the postmortem's 1 changes" in environment.model.get_task_requests("plan#2")[1].last_message
    )
    assert "Failing criteria: C1. That set is unchanged" in run.diagnoses[1].summary
