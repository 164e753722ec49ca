"""Changes to tests must be declared, and a judge must allow each declared change."""

import re

from tests.support.gate_fixtures import write_workflow
from tests.support.mock_llm import call_tool
from tests.support.sample_project import build_approval, get_rejection_text
from tests.support.tampering_cases import (
    DECLARED_IN_PLAN,
    LEGITIMATE_CASES,
    TEST_FILE_PATH,
    TEST_TWO_SOURCE,
    build_test_edit_case,
)

UNCHECKED_WORKFLOW = '[stage.build]\nkind = "build"\n\n[stage.deliver]\nkind = "deliver"\n'


async def test_declared_change_is_judged_once_and_recorded(environment):
    run = await LEGITIMATE_CASES["a behaviour that the spec changes"].run_workflow(environment)
    ((change_id, change),) = run.review.check_changes.items()
    assert (run.state, change.path, change.declared_by) == ("delivered", TEST_FILE_PATH, "plan")
    assert (run.review.allowed_changes[change_id], environment.model.get_task_requests("deliver#1")) == (
        "verify/shop#1",
        [],
    )


async def test_change_rejected_by_the_verifier_returns_to_the_implementer(environment):
    def reject_change(request):
        (change_id,) = re.findall(r"^- (X-\w+)", request.prompt, re.MULTILINE)
        return build_approval(
            request, changes=[{"id": change_id, "allowed": False, "reason": "Pairs still add up."}]
        )

    run = await build_test_edit_case(
        TEST_TWO_SOURCE, "", item_fields=DECLARED_IN_PLAN, task_overrides={"verify/shop#1": reject_change}
    ).run_workflow(environment)
    assert (
        run.state == "halted"
        and "Pairs still add up." in environment.model.get_task_requests("build/shop#2")[0].prompt
    )


async def test_delivery_rejects_tampering_without_check_or_judge_stages(environment):
    run = await build_test_edit_case(TEST_TWO_SOURCE, "").run_workflow(
        environment, *write_workflow(environment, UNCHECKED_WORKFLOW)
    )
    assert run.state == "halted" and "`test_two` was removed" in get_rejection_text(run)


async def test_implementer_declaration_without_a_plan_is_judged_at_delivery(environment):
    case = build_test_edit_case(
        TEST_TWO_SOURCE,
        "",
        finish_fields={"changes_checks": [f"{TEST_FILE_PATH}: trust me"], "summary": "trust me"},
    )
    log_call = call_tool("run", command="git log --all HEAD")
    case.task_overrides = {"deliver#1": lambda request: log_call if request.turn == 1 else build_approval(request)}
    run = await case.run_workflow(environment, *write_workflow(environment, UNCHECKED_WORKFLOW))
    assert (run.state, list(run.review.allowed_changes.values())) == ("delivered", ["deliver#1"])
    last_request = environment.model.get_task_requests("deliver#1")[-1]
    assert "The work to be judged" in last_request.last_message and "trust me" not in str(last_request.body)
