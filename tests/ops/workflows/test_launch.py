"""The built-in workflow `launch`."""

import pytest
from msgspec.structs import replace

from shipfold.actors.browser import chromium
from shipfold.events.results import DocumentResult, JudgeResult, PlanResult
from shipfold.events.value_objects import Evidence, Question
from shipfold.projections.reports.deferred_issues import list_deferred_issues
from tests.support.decider import FIX_VERDICT, MAJOR_FINDING, DeciderHarness, make_failed_check, make_item
from tests.support.mock_llm import call_tool
from tests.support.mock_site import serve_site
from tests.support.prerequisites import skip_if_unavailable
from tests.support.scripted_model import build_finding, build_finish_call
from tests.support.workflow_model import (
    BrowsingModel,
    WorkflowModel,
    answer_question,
    build_document_call,
    build_result_with_choices,
    build_valid_document_text,
    count_stage_tasks,
    read_delivered_file,
)


def make_screen_plan(screen_count):
    return PlanResult(tuple(make_item(f"s{index}") for index in range(screen_count)))


def test_intake_question_waits_for_user_input():
    harness = DeciderHarness("launch").run_until(intake=DocumentResult("", questions=(Question("For whom?"),)))
    assert (harness.run.state, count_stage_tasks(harness, "research")) == ("waiting", 0)
    assert answer_question(harness, "Cooks").open_task_ids == ["intake#2"]


@pytest.mark.parametrize(
    ("screen_count", "batch_sizes"), [(1, [1]), (6, [6]), (7, [4, 3]), (9, [5, 4]), (12, [4, 4, 4])]
)
def test_more_than_six_screens_are_designed_in_batches(screen_count, batch_sizes):
    harness = DeciderHarness("launch").run_until("plan#1", screens=make_screen_plan(screen_count))
    assert [len(batch.title.split(", ")) for batch in harness.run.items_by_step["design"].values()] == batch_sizes


def test_two_failed_previews_request_user_input():
    harness = DeciderHarness("launch").run_until(preview=make_failed_check())
    assert harness.run.state == "waiting"
    assert count_stage_tasks(harness, "preview") == 2
    assert count_stage_tasks(harness, "review") == 0
    assert answer_question(harness, "more").run_until("review#1")


def test_each_phase_is_announced():
    harness = DeciderHarness("launch").run_until("review#1").finish_task("review#1", FIX_VERDICT).run_until()
    announcement_prefixes = [" ".join(announcement.text.split()[:2]) for announcement in harness.run.announcements]
    assert announcement_prefixes == [
        "Intake is",
        "Research is",
        "Design is",
        "The build",
        "The fix",
        "Review is",
        "QA is",
    ]


@pytest.mark.parametrize(
    ("choice", "expected_task_id"), [("more", "mend#4"), ("ship", "critic#1"), ("redesign", "design/a#2")]
)
def test_user_chooses_route_after_three_repairs(choice, expected_task_id):
    harness = DeciderHarness("launch").run_until(review=FIX_VERDICT)
    assert harness.run.state == "waiting"
    assert count_stage_tasks(harness, "mend") == 3
    assert count_stage_tasks(harness, "preview") == 4
    assert answer_question(harness, choice).open_task_ids[0] == expected_task_id


def test_qa_and_marketing_plan_run_concurrently():
    assert DeciderHarness("launch").run_until("critic#1").open_task_ids == ["critic#1", "bugs#1", "market#1"]


@pytest.mark.parametrize(("grade", "repair_count"), [("C+", 0), ("C", 2)])
def test_grade_below_c_plus_fails_qa(grade, repair_count):
    harness = DeciderHarness("launch")
    harness.run_until(critic=build_result_with_choices(harness, grade=grade))
    assert count_stage_tasks(harness, "mend") == repair_count
    assert count_stage_tasks(harness, "market") == 1
    assert count_stage_tasks(harness, "deliver") == int(not repair_count)


def test_blocker_prevents_delivery():
    harness = DeciderHarness("launch").run_until(
        bugs=JudgeResult("fix", "c", (replace(MAJOR_FINDING, severity="blocker"),))
    )
    assert harness.run.state == "waiting"
    assert count_stage_tasks(harness, "bugs") == 3
    assert count_stage_tasks(harness, "deliver") == 0


@pytest.mark.parametrize(("grade", "expected_status"), [("B", "filed"), ("D", "open")])
def test_major_findings_are_deferred_and_verdicts_reset_when_qa_passes(grade, expected_status):
    finding = replace(MAJOR_FINDING, criterion="C1")
    harness = DeciderHarness("launch").run_until(
        "critic#1", review=JudgeResult("ship", "c", evidence=(Evidence("C1", True, ""),))
    )
    review = harness.finish_task(
        "critic#1", JudgeResult("ship", "c", (finding,), choices={"grade": grade})
    ).run.review
    assert (review.findings[finding.id].status, "C1" in review.verdicts) == (
        expected_status,
        expected_status == "open",
    )
    assert len(list_deferred_issues(harness.run)) == (expected_status == "filed")


def test_design_finding_reruns_only_its_screen():
    design_verdict = JudgeResult("fix", "c", (replace(MAJOR_FINDING, file="docs/design/s1.md"),))
    harness = (
        DeciderHarness("launch")
        .run_until("bugs#1", screens=make_screen_plan(3))
        .finish_task("bugs#1", design_verdict)
        .run_until("mend#1")
    )
    assert [task_id for task_id in harness.run.tasks if "design" in task_id] == ["design/s0#1", "redesign/s1#1"]


@pytest.mark.parametrize(("approved", "state"), [(True, "delivered"), (False, "halted")])
def test_production_deployment_requires_approval(approved, state):
    harness = DeciderHarness("launch").run_until()
    assert (harness.run.state, harness.open_task_ids) == ("waiting", ["production#1"])
    assert answer_question(harness, approved=approved).run_until().run.state == state


async def test_idea_is_researched_designed_previewed_and_deployed(environment):
    skip_if_unavailable("" if chromium.find_chromium() else "needs Chromium")
    with serve_site({"/": "<h1>Live</h1>", "/rival": "<p>It costs 9.</p>"}) as site:
        claims = f"\n\nIt costs 9 ({site.url}/rival).\n\nIt is loved ({site.url}/unread)."
        research_replies = [
            call_tool("fetch", url=f"{site.url}/rival"),
            build_finish_call(text="## Market\n\nShort."),
        ]
        overrides = {
            "research#1": lambda request: (
                research_replies[request.turn - 1]
                if request.turn < 3
                else build_document_call(request, text=build_valid_document_text(request) + claims)
            ),
            "screens#1": [
                build_finish_call(items=[{"id": "home", "title": "Home"}, {"id": "list", "title": "List"}])
            ],
        }
        script = BrowsingModel("one", overrides=overrides)
        overrides["bugs#1"] = lambda request: script.build_verdict(
            request, findings=[build_finding("one.py", "It is slow")]
        )
        settings = [f'fetch_allow=["{site.address}"]']
        for target in ("preview", "production"):
            settings += [f"deploy.{target}.command=echo {site.url}/?{target}"]
        flags = [f"--set={setting}" for setting in settings]
        run = await environment.execute_run(script, "--workflow", "launch", *flags)
        assert (run.state, run.deployment_url) == ("waiting", f"{site.url}/?preview"), run.stop_event.reason
        final_report = environment.run_cli_json("approve", run.id)["reason"]

    assert [issue.title for issue in list_deferred_issues(run)] == ["It is slow"]
    assert "mend#1" not in run.tasks
    _, after_fetch, after_short_document = environment.model.get_task_requests("research#1")
    assert "It costs 9." in after_fetch.last_message
    assert 'needs a heading "Competitors"' in after_short_document.last_message
    assert "needs 800" in after_short_document.last_message
    research_text = read_delivered_file(environment, run, "docs/launch/research.md")
    assert research_text.endswith(f"/rival).\n\nIt is loved ({site.url}/unread). *(no source opened)*")
    assert "<body>" in read_delivered_file(environment, run, "docs/design/list.html")
    assert "## Launch week" in read_delivered_file(environment, run, "docs/launch/go-to-market.md")
    assert f"live at {site.url}/?production\nScreens: Home, List\nReview: approved\nGrade: A\n" in final_report


async def test_design_with_missing_file_or_section_is_rejected(environment):
    write_partial_design = call_tool("write", path="docs/design/one.md", content="## Tokens\n\nBlue.")
    script = WorkflowModel(
        "one",
        "two",
        overrides={
            "design/*": [write_partial_design, build_finish_call(text="x"), call_tool("blocked", reason="no")]
        },
    )
    deploy_flags = ("--set", 'deploy.preview.command="true"', "--set", 'deploy.production.command="true"')
    await environment.execute_run(script, "--workflow", "launch", *deploy_flags)
    rejection = environment.model.get_task_requests("design/one#1")[2].last_message
    assert 'one.md needs a heading "Overflow"' in rejection
    assert '"Tokens"' not in rejection
    assert "one.html is missing" in rejection
    assert "two.md is missing" in rejection
