"""The built-in workflow `roadmap`."""

import pytest

from shipfold.events.results import DocumentResult, JudgeResult
from shipfold.events.settings import Gates
from shipfold.events.value_objects import Criterion, Finding, Question
from tests.support.decider import FIX_VERDICT, MAJOR_FINDING, DeciderHarness, make_item
from tests.support.environment import run_git
from tests.support.mock_llm import call_tool
from tests.support.scripted_model import (
    GATE,
    build_finding,
    build_finish_call,
    build_module_source,
    build_write_calls,
)
from tests.support.workflow_model import (
    WorkflowModel,
    answer_question,
    count_stage_tasks,
    list_delivered_subjects,
    read_delivered_file,
)

MINOR_FINDING_VERDICT = JudgeResult("ship", "c", (Finding("minor", "Vague", "A little."),))


def make_spec_writer(criterion_count=1, items_with_questions=()):
    """Return a function that produces the result of a `spec` task."""

    def write_spec(task):
        item_id = task.item_ids[0]
        spec_criteria = tuple(Criterion(f"{item_id}.C{index}", "It works.") for index in range(criterion_count))
        has_question = item_id in items_with_questions and task.round == 1
        questions = (Question(f"{item_id}?"),) if has_question else ()
        return DocumentResult("spec", criteria=spec_criteria, questions=questions)

    return write_spec


def test_specs_run_concurrently_and_answers_rerun_only_those_with_questions():
    harness = DeciderHarness("roadmap", make_item("a"), make_item("b"), make_item("c")).run_until("spec/a#1")
    assert harness.open_task_ids == ["spec/a#1", "spec/b#1", "spec/c#1"]
    harness.run_until(spec=make_spec_writer(items_with_questions=("a", "c")))
    assert [question.text for question in harness.run.input_requests[0].questions] == ["a?", "c?"]
    assert answer_question(harness, "yes", "no").open_task_ids == ["spec/a#2", "spec/c#2"]
    harness.run_until(spec=make_spec_writer())
    assert harness.run.state == "delivered"
    assert count_stage_tasks(harness, "readiness") == 5
    assert count_stage_tasks(harness, "clarify") == 1


def test_core_and_warned_specs_require_individual_approval():
    harness = DeciderHarness("roadmap", make_item("a", tags=("core",)), make_item("b"), make_item("c"))
    harness.run_until(
        spec=make_spec_writer(), readiness=lambda task: MINOR_FINDING_VERDICT if task.item_ids == ("b",) else None
    )
    assert (harness.run.state, harness.open_task_ids) == ("waiting", ["glance/a#1", "glance/b#1"])
    assert "Warning: Vague" in harness.run.input_requests[1].text
    answer_question(answer_question(harness), approved=False)
    assert harness.open_task_ids == ["spec/b#2"]
    assert harness.run_until(spec=make_spec_writer()).run.state == "delivered"


def test_empty_project_scaffolding_requires_approval():
    harness = DeciderHarness("roadmap", gates=Gates()).run_until(spec=make_spec_writer())
    assert (harness.open_task_ids, count_stage_tasks(harness, "steps")) == (["look#1"], 0)
    assert answer_question(harness, approved=False).open_task_ids == ["scaffold#2"]
    assert answer_question(harness.run_until()).run_until().run.state == "delivered"


@pytest.mark.parametrize(
    ("criterion_count", "option", "review_count"), [(2, "auto", 0), (3, "auto", 1), (3, False, 0), (1, True, 1)]
)
def test_plan_review_threshold_and_build_per_criterion(criterion_count, option, review_count):
    harness = DeciderHarness("roadmap", options={"plan_review": option}).run_until(
        spec=make_spec_writer(criterion_count)
    )
    assert (count_stage_tasks(harness, "plan_review"), count_stage_tasks(harness, "build")) == (
        review_count,
        criterion_count,
    )


@pytest.mark.parametrize("stage", ["readiness", "plan_review"])
def test_document_review_has_a_round_cap(stage):
    harness = DeciderHarness("roadmap").run_until(spec=make_spec_writer(3), **{stage: FIX_VERDICT})
    assert (harness.run.state, count_stage_tasks(harness, stage)) == ("waiting", 3)


@pytest.mark.parametrize(
    ("depth", "verify_count", "skeptic_count"), [("full", 2, 1), ("lean", 1, 1), ("abridged", 1, 0)]
)
def test_depth_option_sets_verifier_and_second_review_counts(depth, verify_count, skeptic_count):
    harness = DeciderHarness("roadmap", options={"depth": depth}).run_until(
        "panel/a/e2e#1", spec=make_spec_writer(2)
    )
    harness.finish_task("panel/a/e2e#1", FIX_VERDICT).run_until(skeptic=FIX_VERDICT)
    assert count_stage_tasks(harness, "verify") == verify_count
    assert count_stage_tasks(harness, "skeptic") == skeptic_count
    assert count_stage_tasks(harness, "panel") == 8
    assert harness.run.state == "delivered"


def test_dismissed_finding_causes_no_repair():
    harness = DeciderHarness("roadmap").run_until(
        spec=make_spec_writer(),
        panel=FIX_VERDICT,
        skeptic=JudgeResult("ship", "c", closed_finding_ids=(MAJOR_FINDING.id,)),
    )
    assert (harness.run.state, count_stage_tasks(harness, "mend")) == ("delivered", 0)


@pytest.mark.parametrize(("rounds", "cap"), [(1, 1), (3, 3), (5, 5), ("converge", 8)])
def test_open_major_findings_request_user_input_at_the_cap(rounds, cap):
    def reject_with_fewer_findings(task):
        return JudgeResult("fix", "c", (MAJOR_FINDING,) * (10 - task.round))

    harness = DeciderHarness("roadmap", options={"rounds": rounds}).run_until(
        spec=make_spec_writer(), panel=FIX_VERDICT, skeptic=reject_with_fewer_findings
    )
    assert (harness.run.state, count_stage_tasks(harness, "skeptic")) == ("waiting", cap)
    assert answer_question(harness, "ship").run_until().run.state == "unverified"


def test_lenses_option_adds_and_removes_reviews():
    harness = DeciderHarness("roadmap", options={"lenses": {"cost": "Check the cost.", "ux": ""}})
    harness.run_until("panel/a/e2e#1", spec=make_spec_writer())
    assert harness.open_task_ids == [f"panel/a/{lens}#1" for lens in ("e2e", "integration", "security", "cost")]


def test_features_that_share_a_resource_run_sequentially():
    features = make_item("a", resources=("migrations",)), make_item("b", resources=("migrations",)), make_item("c")
    harness = DeciderHarness("roadmap", *features).run_until("steps/a#1", spec=make_spec_writer())
    assert {task.split("/")[1][0] for task in harness.open_task_ids} == {"a", "c"}


async def test_todo_list_is_delivered_with_roadmap_specs_and_feedback(environment):
    approved_spec = (
        "Status: Approved\n\n# Two\n\n## Acceptance criteria\n\n- [ ] **AC-7:** two.name() returns\n  two\n"
    )
    environment.commit_files({"docs/specs/two.md": approved_spec})
    (environment.repo / "docs/todo.md").write_text("# To do\n\n- [ ] one\n* two\n- some day\n", "utf-16")
    environment.commit_files({})
    script = WorkflowModel("one", "two")
    script.overrides = {
        "roadmap#1": [
            build_finish_call(
                items=[item | {"criteria": [], "wishes": [item["id"]]} for item in script.build_plan_items()]
            )
        ],
        "panel/one/security#1": [build_finish_call(findings=[build_finding("one.py", "It leaks")])],
        "skeptic/one#1": [build_finish_call(findings=[], closed=[])],
        "mend/one#1": [
            call_tool("run", command="git show HEAD:docs/specs/one.feedback.md"),
            call_tool("write", path="one.py", content=build_module_source("one") + "# Repaired.\n"),
            build_finish_call(),
        ],
    }
    invariant_flags = ("--set", 'options.invariants=["NO-NETWORK"]')
    run = await environment.execute_run(
        script, "--workflow", "roadmap", *invariant_flags, spec_text="Build docs/todo.md."
    )
    assert (run.state, sorted(run.criteria)) == ("delivered", ["one.C1", "two.AC-7"])
    assert not {"spec/two#1", "readiness/two#1"} & set(environment.model.list_task_ids())
    assert "NO-NETWORK" in environment.model.get_task_requests("readiness/one#1")[0].prompt
    assert "It leaks" in environment.model.get_task_requests("mend/one#1")[1].last_message
    assert (
        read_delivered_file(environment, run, "docs/roadmap.md")
        == "# Roadmap\n\n- [x] `one`: Add one\n- [x] `two`: Add two"
    )
    assert read_delivered_file(environment, run, "docs/specs/one.md").endswith("- one.C1: one.name() works")
    assert read_delivered_file(environment, run, "docs/specs/two.md") == approved_spec.strip()
    assert "is fixed." in read_delivered_file(environment, run, "docs/specs/one.feedback.md")
    assert sorted(line for line in list_delivered_subjects(environment, run) if line.startswith("Add")) == [
        "Add one",
        "Add two",
    ]
    run_git(environment.repo, "switch", run.delivery.branch)
    assert (environment.repo / "docs/todo.md").read_text("utf-16") == "# To do\n\n- some day\n"


async def test_new_project_takes_its_gates_from_scaffolding(environment):
    script = WorkflowModel("one", overrides={"scaffold#1": [build_write_calls("app"), build_finish_call()]})
    flags = ("--workflow", "roadmap", "--set", "autonomous=true", "--set", "options.depth=full")
    run = await environment.execute_run(script, *flags, gate=None, spec_text="A module that knows its name.")
    assert (run.state, run.gates.test) == ("delivered", (GATE,))
    assert "criteria that this work must meet" not in environment.model.get_task_requests("scaffold#1")[0].prompt
    assert list_delivered_subjects(environment, run)[1:3] == ["Scaffold the project", "Add one"]
