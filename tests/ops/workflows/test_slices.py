"""The built-in workflow `slices`: its routing for given results, and end-to-end runs."""

import json

import pytest

from shipfold.actors.analysis.markdown import MarkdownDocument
from shipfold.events.results import BlockedResult, DocumentResult, JudgeResult
from shipfold.events.value_objects import Question
from tests.support.decider import FIX_VERDICT, MAJOR_FINDING, DeciderHarness, make_failed_check
from tests.support.mock_llm import call_tool
from tests.support.scripted_model import build_finding, build_finish_call, build_module_source, build_write_calls
from tests.support.workflow_model import (
    WorkflowModel,
    answer_question,
    build_document_call,
    build_result_with_choices,
    count_stage_tasks,
    list_delivered_subjects,
    read_delivered_file,
)

WORKFLOW_FLAGS = ("--workflow", "slices")
DECISION = dict.fromkeys(("why", "rejected", "cost_to_change", "cost_to_users"), "so") | {"choice": "Use cents"}


def list_stage_names(harness):
    return [state.stage.name for state in harness.run.tasks.values()]


def test_full_path_runs_only_the_selected_design_stages():
    harness = DeciderHarness("slices")
    harness.run_until("uiux#1", size=build_result_with_choices(harness, screen="yes", public="yes"))
    assert harness.open_task_ids == ["uiux#1", "dx#1"]
    assert list_stage_names(DeciderHarness("slices").run_until()) == [
        *("baseline", "size", "plan", "build", "gate", "verify", "walk", "review", "merge", "qa", "deliver")
    ]


def test_blocked_short_change_switches_to_full_path():
    harness = DeciderHarness("slices")
    harness.run_until(
        size=build_result_with_choices(harness, path="short"), change=BlockedResult(summary="which schema?")
    )
    assert list_stage_names(harness)[1:5] == ["size", "change", "size", "plan"]
    assert (harness.run.state, count_stage_tasks(harness, "change")) == ("delivered", 1)


def test_failing_short_change_is_planned_after_postmortem():
    harness = DeciderHarness("slices")
    harness.run_until(size=build_result_with_choices(harness, path="short"), quick_gate=make_failed_check())
    assert harness.run.state == "delivered"
    assert count_stage_tasks(harness, "change") == 4
    assert count_stage_tasks(harness, "plan") == 1


def test_skipped_request_halts_with_reason():
    harness = DeciderHarness("slices").run_until(
        size=DocumentResult("", choices={"path": "skip"}, summary="It is fixed already.")
    )
    assert (harness.run.state, count_stage_tasks(harness, "plan")) == ("halted", 0)
    assert "It is fixed already." in harness.run.stop_event.reason


def test_questions_are_asked_before_planning():
    harness = DeciderHarness("slices").run_until(
        size=DocumentResult("", choices={"path": "full"}, questions=(Question("Which?"),))
    )
    assert (harness.run.state, count_stage_tasks(harness, "plan")) == ("waiting", 0)
    assert answer_question(harness, "This").open_task_ids == ["size#2"]


@pytest.mark.parametrize(("stage", "cap"), [("verify", 3), ("walk", 3), ("review", 2), ("qa", 3)])
def test_judge_cap_routes_to_postmortem(stage, cap):
    harness = DeciderHarness("slices").run_until("postmortem#1", **{stage: FIX_VERDICT})
    assert count_stage_tasks(harness, stage) == cap
    assert harness.finish_task("postmortem#1").open_task_ids == ["plan#2"]


def test_passed_judge_is_not_rerun_after_another_judge_fails():
    harness = (
        DeciderHarness("slices")
        .run_until("review/a/part-1#1")
        .finish_task("review/a/part-1#1", FIX_VERDICT)
        .run_until()
    )
    assert [count_stage_tasks(harness, stage) for stage in ("verify", "gate", "review")] == [1, 2, 2]


def test_rework_verdict_routes_to_postmortem_until_its_cap():
    harness = DeciderHarness("slices").run_until(review=JudgeResult("rework", "c", (MAJOR_FINDING,)))
    assert harness.run.state == "halted"
    assert count_stage_tasks(harness, "review") == 3
    assert count_stage_tasks(harness, "postmortem") == 2


@pytest.mark.parametrize("is_approved", [True, False])
def test_knowledge_update_requires_approval(is_approved):
    harness = answer_question(
        DeciderHarness("slices", options={"knowledge": "ask"}).run_until(), approved=is_approved
    ).run_until()
    assert (harness.run.state, count_stage_tasks(harness, "learn")) == ("delivered", int(is_approved))


async def test_short_path_makes_single_commit_with_four_model_calls(environment):
    environment.commit_files({"one.py": build_module_source("one", "wrong")})
    script = WorkflowModel("one", overrides={"size#1": lambda request: build_document_call(request, path="short")})
    run = await environment.execute_run(script, *WORKFLOW_FLAGS)
    assert (run.state, len(list_delivered_subjects(environment, run))) == ("delivered", 1)
    assert [request.stage for request in environment.model.requests] == ["size", "change", "change", "deliver"]


async def test_prompts_include_matching_guides_and_only_durable_notes_are_committed(environment):
    environment.commit_files(
        {
            "AGENTS.md": "ALWAYS-GUIDE",
            ".shipfold/guides/two.md": "\ufeff---\r\npaths: [two.py]\r\n---\r\nPATH-GUIDE",
            ".shipfold/guides/review.md": "Stages: review\n\nSTAGE-GUIDE",
            ".shipfold/guides/screens.md": "Kinds: screen\n\nKIND-GUIDE",
            "docs/architecture-decisions.md": "# Decisions\n\n## AD-041: An old one\n",
            "docs/memory/old/MEMORY.md": "# Old\nPaths: one.py\n\n- OLD-MEMORY",
            "docs/knowledge/index.md": "KNOWN-CONCEPTS",
        }
    )
    overrides = {
        "size#1": lambda request: build_document_call(request, public="yes"),
        "dx#1": [build_finish_call(text="## Routes\n\nOne.\n\n## Verbs\n"), None],
        "build/one#1": [build_write_calls("one"), build_finish_call(memory="REMEMBERED", decisions=[DECISION])],
    }
    run = await environment.execute_run(
        WorkflowModel("one", "two", needs={"two": ["one"]}, overrides=overrides), *WORKFLOW_FLAGS
    )
    assert run.state == "delivered"
    assert 'needs a heading "Verbs"' in environment.model.get_task_requests("dx#1")[1].last_message

    def find_markers_in_prompt(task_id):
        markers = ("ALWAYS-GUIDE", "PATH-GUIDE", "STAGE-GUIDE", "KIND-GUIDE", "REMEMBERED", "KNOWN-CONCEPTS")
        return [
            marker
            for marker in (*markers, "OLD-MEMORY")
            if marker in environment.model.get_task_requests(task_id)[0].prompt
        ]

    review_prompt, qa_prompt = (
        str(environment.model.get_task_requests(task_id)[0].body["messages"])
        for task_id in ("review/one/part-1#1", "qa#1")
    )
    assert all(text in review_prompt and text not in qa_prompt for text in ("<diff>", "as its future maintainer"))
    assert find_markers_in_prompt("plan#1") == ["ALWAYS-GUIDE", "KNOWN-CONCEPTS"]
    assert find_markers_in_prompt("build/one#1") == ["ALWAYS-GUIDE", "OLD-MEMORY"]
    assert find_markers_in_prompt("build/two#1") == ["ALWAYS-GUIDE", "PATH-GUIDE", "REMEMBERED"]
    assert find_markers_in_prompt("review/one/part-1#1") == ["ALWAYS-GUIDE", "STAGE-GUIDE"]
    assert list_delivered_subjects(environment, run) == [
        "Add one",
        "Add two",
        "Record the feature's implementation notes",
        "Record the decisions",
    ]
    memory = MarkdownDocument(read_delivered_file(environment, run, "docs/memory/name-things/MEMORY.md"))
    assert (memory.list_items, memory.get_header_values("Paths")[::2]) == (["REMEMBERED"], ("one.py", "two.py"))
    assert "An old one\n\n## AD-042: Use cents" in read_delivered_file(
        environment, run, "docs/architecture-decisions.md"
    )


class ScenarioModel(WorkflowModel):
    """Passes each QA scenario in its prompt, and records which task executed it."""

    def __init__(self, *names, **options):
        super().__init__(*names, **options)
        self.executed_scenarios = []

    def build_verdict(self, request, **fields):
        pending_names = [
            name for name in ("code", "tests", "other") if f"- docs/qa/{name}.md: Execute" in request.prompt
        ]
        self.executed_scenarios += [(request.task_id, name) for name in pending_names]
        reply = super().build_verdict(request, **fields)
        scenario_evidence = [
            {"criterion": f"docs/qa/{name}.md", "met": True, "reason": "seen", "files": ["one.py"]}
            for name in pending_names
        ]
        verdict = json.loads(reply["arguments"])
        return (
            build_finish_call(**verdict | {"evidence": verdict["evidence"] + scenario_evidence})
            if pending_names
            else reply
        )


SCENARIOS = {
    f"docs/qa/{name}.md": f"# {name}\n\nPaths: {path}\n\n1. Try it.\n"
    for name, path in {"code": "/one.py", "tests": "test_*.py", "other": "lib/**"}.items()
}


async def test_repair_reruns_only_affected_qa_scenarios(environment):
    environment.commit_files(SCENARIOS)
    overrides = {
        "review/one/part-1#1": [build_finish_call(findings=[build_finding("one.py")])],
        "build/one#2": [
            call_tool("write", path="one.py", content=build_module_source("one") + "# Repaired.\n"),
            build_finish_call(),
        ],
    }
    script = ScenarioModel("one", overrides=overrides)
    run = await environment.execute_run(script, *WORKFLOW_FLAGS)
    assert run.state == "delivered"
    assert script.executed_scenarios == [("walk/one#1", "code"), ("walk/one#1", "tests"), ("walk/one#2", "code")]


async def test_unexecuted_qa_scenario_blocks_short_path(environment):
    environment.commit_files(SCENARIOS)
    script = WorkflowModel("one", overrides={"size#1": lambda request: build_document_call(request, path="short")})
    run = await environment.execute_run(script, *WORKFLOW_FLAGS, "--set", "turns=3")
    assert (run.state, run.delivery) == ("halted", None)
    assert (
        "exactly one entry for the criterion docs/qa/code.md"
        in environment.model.get_task_requests("deliver#1")[1].last_message
    )


async def test_screen_item_must_add_qa_scenario(environment):
    script = WorkflowModel("one")
    script.overrides["plan#1"] = [build_finish_call(items=[script.build_plan_items()[0] | {"tags": ["screen"]}])]
    script.overrides["postmortem#1"] = [call_tool("blocked", reason="enough")]
    await environment.execute_run(script, *WORKFLOW_FLAGS, "--set", "turns=3")
    assert "Write docs/qa/one.md" in environment.model.get_task_requests("build/one#1")[2].last_message


async def test_knowledge_directory_is_protected_and_validated(environment):
    def write_page(name, text):
        return call_tool("write", path=f"docs/knowledge/{name}.md", content=text)

    write_index = write_page("index", "[Names](names.md), [contradictions](contradictions.md)")
    overrides = {
        "build/one#1": [
            [*build_write_calls("one"), write_index],
            build_finish_call(),
            call_tool("run", command="rm -r docs"),
            build_finish_call(),
        ],
        "learn#1": [
            [write_index, write_page("names", "# Names\n\n## Sources\n\n[code](../../gone.py)")],
            build_finish_call(),
            [
                write_page("names", "# Names\n\n## Sources\n\n[code](../../one.py)"),
                write_page("contradictions", "None."),
            ],
            build_finish_call(),
        ],
    }
    run = await environment.execute_run(
        WorkflowModel("one", overrides=overrides), *WORKFLOW_FLAGS, "--set", "options.knowledge=yes"
    )
    assert "only when the user asks" in environment.model.get_task_requests("build/one#1")[2].last_message
    rejection = environment.model.get_task_requests("learn#1")[2].last_message
    assert "links to gone.py, which does not exist" in rejection
    assert "contradictions.md is missing" in rejection
    assert list_delivered_subjects(environment, run) == ["Add one", "Update the knowledge base"]


async def test_agent_without_progress_is_reminded_restarted_then_escalated(environment):
    overrides = {
        "build/*": [call_tool("search", pattern="x")],
        "postmortem#1": [call_tool("blocked", reason="enough")],
    }
    await environment.execute_run(WorkflowModel("one", overrides=overrides), *WORKFLOW_FLAGS)
    conversations = [
        str(request.body["messages"][1:]) for request in environment.model.get_task_requests("build/one#1")
    ]
    reminder_index = next(index for index, text in enumerate(conversations) if "Try a different approach" in text)
    assert reminder_index < next(
        index for index, text in enumerate(conversations) if "in an earlier conversation" in text
    )
    assert "after a reminder and a restart" in environment.model.get_task_requests("postmortem#1")[0].prompt
