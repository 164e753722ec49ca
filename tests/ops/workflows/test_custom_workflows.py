"""Custom workflow files, workflow options, and the `workflow` command."""

import json
import re
from pathlib import Path

import pytest
from click.testing import CliRunner

from shipfold.events.errors import InvalidInputError
from shipfold.ops.commands.workflow import command
from shipfold.ops.workflows import loader
from shipfold.ops.workflows.options import validate_options
from shipfold.projections.state.workflow_index import WorkflowIndex
from tests.support.decider import DeciderHarness, load_test_workflow
from tests.support.workflow_model import WorkflowModel

EXTENDS_SLICES = 'extends = "slices"\n'
DOCUMENTATION = (Path(__file__).parents[3] / "docs/workflows.md").read_text()


def run_workflow_command(*arguments):
    return CliRunner().invoke(command, arguments, catch_exceptions=False).stdout


async def test_documented_example_adds_drops_and_overrides_stages(environment):
    Path("careful.toml").write_text(re.search(r"```toml\n(# careful.toml.*?)```", DOCUMENTATION, re.DOTALL)[1])
    assert "is valid" in run_workflow_command("check", "careful.toml")
    run = await environment.execute_run(WorkflowModel("one"), "--workflow", "careful.toml")
    assert (run.state, run.workflow_index.stages["review"].rounds) == ("delivered", 3)
    assert [task.stage.name for task in run.tasks.values()][-4:] == ["review", "security", "merge", "deliver"]
    assert re.search(
        "Split the work into slices.*migration", environment.model.get_task_requests("plan#1")[0].prompt, re.DOTALL
    )


def test_inserted_stage_blocks_its_successors():
    text = '[stage.legal]\nkind = "write"\nafter = "bugs"\n[stage.early]\nkind = "write"\nbefore = "market"'
    harness = DeciderHarness(f'extends = "launch"\n{text}').run_until("critic#1")
    assert harness.open_task_ids == ["critic#1", "bugs#1", "early#1"]
    for task_id in ("critic#1", "bugs#1", "early#1", "market#1"):
        harness.finish_task(task_id)
    assert harness.open_task_ids == ["legal#1"]


def test_dependents_of_dropped_stage_inherit_its_dependencies():
    assert WorkflowIndex(load_test_workflow(EXTENDS_SLICES + 'drop = ["dx"]')).dependencies["plan"] == (
        "uiux",
        "clarify",
    )
    assert DeciderHarness('extends = "launch"\ndrop = ["bugs"]').run_until().open_task_ids == ["production#1"]


def test_file_extends_file_with_bom_crlf_and_relative_prompt():
    Path("team").mkdir()
    Path("team/base.toml").write_bytes(
        b'\xef\xbb\xbfextends = "roadmap"\r\n[stage.spec]\r\nprompt = "spec.md"\r\n'
    )
    Path("team/spec.md").write_bytes(b"\xef\xbb\xbfBe brief.\r\n")
    Path("custom.toml").write_text('extends = "team/base.toml"\n[options]\ndepth = "full"\n')
    workflow = loader.load_workflow("custom.toml", Path.cwd())
    assert workflow.name == "custom"
    assert workflow.options["depth"] == "full"
    assert workflow.options["rounds"] == 3
    assert WorkflowIndex(workflow).stages["spec"].prompt == "Be brief.\n"


NEW_STAGE = '[stage.more]\nafter = "review"\n'


@pytest.mark.parametrize(
    ("text", "expected_error"),
    [
        (NEW_STAGE + 'kind = "judge"\non_fail = "build"', "stage more: its loop has no cap: add `rounds"),
        (NEW_STAGE + 'kind = "build"\nstandby = true', "stage more: it is unreachable"),
        (NEW_STAGE + 'kind = "judge"\nwhen = "false"', "stage more: it is unreachable"),
        (NEW_STAGE + 'kind = "judge"\nof = "more"', "stage more: a judge cannot read its own result"),
        (NEW_STAGE + 'kind = "judge"\nwords = 9', "stage more: `words` requires a stage of kind write"),
        (NEW_STAGE + 'kind = "write"\nof = "build"', "stage more: `of` requires a stage of kind judge"),
        ("[stage.reveiw]\nrounds = 3", "stage reveiw: a new stage requires either `after` or `before`"),
        ("[stage.review]\nround = 3", "stage review: unknown key `round`; did you mean `rounds`"),
        ("[stage.review]\nrounds = 0", "stage review: Expected `int` >= 1"),
        ('[stage.review]\nwhen = "options.deep"', "stage review: `when` uses options.deep"),
        ('[stage.review]\nwhen = "plan | nosuch"', "stage review: `when` has a syntax error"),
        ('[stage.review]\nprompt = "../secret.txt"', "stage review: unknown prompt"),
        ('[stage.review]\nneeds = 3\n[stage.x]\nafter = "walk"', "stage review: `needs` must be a list"),
        (f'[stage.review]\nprompt = "{"x" * 300}"', "stage review: unknown prompt"),
        ('[stage.review]\neach = "gate.cohort"', "stage review: `each` uses gate.cohort, which no result has"),
        ('[stage.merge]\nwhen = "empty"', "stage merge: a merge cannot have `when`"),
        ('[stage.more]\nafter = "deliver"\nkind = "build"', "stage more: its commits would not be delivered"),
        ('[stage.deliver]\nneeds = ["plan"]', "stage build: its commits would not be delivered"),
        ('drop = ["nosuch"]', "unknown stage nosuch"),
        ('drop = ["postmortem"]', "postmortem"),
        ('[options]\nknowledge = "maybe"', "expected one of no, ask, yes"),
    ],
)
def test_validation_error_names_file_stage_and_correction(text, expected_error):
    Path("secret.txt").write_text("secret")
    Path("repo").mkdir()
    Path("repo/custom.toml").write_text(EXTENDS_SLICES + text)
    with pytest.raises(InvalidInputError, match=r"custom\.toml: .*" + re.escape(expected_error)):
        loader.load_workflow("repo/custom.toml", Path.cwd())


def test_prompt_without_spaces_is_not_treated_as_file_name():
    prompt = "安全性を確認すること。" * 20
    assert (
        WorkflowIndex(load_test_workflow(f'{EXTENDS_SLICES}[stage.review]\nprompt = "{prompt}"'))
        .stages["review"]
        .prompt
        == prompt
    )


@pytest.mark.parametrize("expression", ["plan", "3", "plan.items | map('nosuch')"])
def test_non_list_expression_halts_run_without_bug_report(expression):
    for override in (
        f'[stage.slice]\neach = "{expression}"',
        f'[stage.settle]\nwhen = ""\nquestions = "{expression}"',
    ):
        run = DeciderHarness(EXTENDS_SLICES + override).run_until().run
        assert (run.state, run.halt.is_bug) == ("halted", False)
        assert "expected a list" in run.stop_event.reason


def test_string_expression_yields_single_question():
    run = (
        DeciderHarness(f"""{EXTENDS_SLICES}[stage.settle]\nwhen = ""\nquestions = "'Which colour?'" """)
        .run_until()
        .run
    )
    assert [question.text for question in run.input_requests[0].questions] == ["Which colour?"]


def test_cyclic_extends_is_rejected():
    with pytest.raises(InvalidInputError, match="`extends` forms a cycle"):
        load_test_workflow('extends = "custom.toml"\n')


@pytest.mark.parametrize("options", [{"depht": "full"}, {"rounds": True}, {"rounds": 2}, {"invariants": "one"}])
def test_invalid_option_value_is_rejected(options):
    validate_options(
        loader.load_workflow("roadmap"), {"rounds": "converge", "plan_review": False, "invariants": ["one"]}
    )
    with pytest.raises(InvalidInputError, match=next(iter(options))):
        validate_options(loader.load_workflow("roadmap"), options)


async def test_invalid_option_is_rejected_before_run_starts(environment):
    with pytest.raises(InvalidInputError, match="expected one of full, lean, abridged"):
        await environment.execute_run(WorkflowModel("one"), "--workflow", "roadmap", "--set", "options.depth=deep")


def test_list_and_show_commands():
    workflows = json.loads(run_workflow_command("list", "--json"))
    assert [workflow["name"] for workflow in workflows if workflow["default"]] == ["slices"]
    assert "options.depth = lean  (one of full, lean, abridged)" in run_workflow_command("show", "roadmap")
    assert "Challenge every one" in run_workflow_command("show", "roadmap", "--prompt", "skeptic")


@pytest.mark.parametrize("name", loader.list_builtin_workflows())
def test_documented_diagrams_are_current(name):
    assert f"```mermaid\n{run_workflow_command('show', name, '--mermaid')}```" in DOCUMENTATION
