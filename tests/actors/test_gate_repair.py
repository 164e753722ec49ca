"""The planner's setup task, which replaces detected commands that fail on the base commit."""

import tomllib

import pytest

from shipfold.events import limits
from shipfold.events.results import BlockedResult, DocumentResult
from shipfold.events.run import RunResumed
from shipfold.events.settings import Gates
from tests.support.decider import DeciderHarness
from tests.support.environment import PLAIN_WORKFLOW
from tests.support.gate_fixtures import PASSING_BASE_FILES, write_workflow
from tests.support.mock_llm import call_tool
from tests.support.scripted_model import GATE, ScriptedModel, build_finish_call

BUILTIN_WORKFLOWS = ("slices", "debate", "roadmap", "launch")
SETUP_STAGE = (
    '[stage.setup_gates]\nkind = "write"\nwhen = "detected_gates"\nprompt = "setup-gates"\nrepairs_gates = true\n'
)
CONFIGURE_COMMAND = "touch local.ini"
UNCONFIGURED_FILES = PASSING_BASE_FILES | {
    ".gitignore": "local.ini\n",
    "Makefile": f"test:\n\t@cat local.ini\n\t{GATE}\n",
}
REPAIRED_GATES = Gates(setup=("install",), test=("check",))


def write_setup_workflow(environment):
    source = PLAIN_WORKFLOW.read_text().replace("[stage.baseline]", f"{SETUP_STAGE}\n[stage.baseline]")
    return write_workflow(environment, source)


def submit_commands(setup=(CONFIGURE_COMMAND,), test=("make test",)):
    return build_finish_call(setup=setup, format=[], build=[], test=test)


async def test_repair_is_verified_then_reused_and_written_by_init(environment):
    environment.commit_files(UNCONFIGURED_FILES)
    flags = write_setup_workflow(environment)
    replies = [
        call_tool("run", command=f"{CONFIGURE_COMMAND}; echo changed > old.py"),
        submit_commands(setup=[]),
        submit_commands(test=["echo 1 passed"]),
        submit_commands(setup=[CONFIGURE_COMMAND, "echo >> old.py"]),
        submit_commands(),
    ]
    run = await environment.execute_run(ScriptedModel("one", overrides={"setup*": replies}), *flags, gate=None)
    requests = environment.model.get_task_requests("setup_gates#1")
    assert "local.ini: No such file" in requests[0].prompt
    assert "one.name()" not in requests[0].prompt
    assert "local.ini: No such file" in requests[2].last_message
    assert "the result of no test" in requests[3].last_message
    assert "they changed old.py" in requests[4].last_message
    assert (run.state, run.gates.setup) == ("delivered", (CONFIGURE_COMMAND,))
    assert run.baseline.summary == "1 test passed"

    environment.model.requests.clear()
    script = ScriptedModel("one", overrides={"*": [call_tool("blocked", reason="no")]})
    run = await environment.execute_run(script, *flags, gate=None)
    assert (run.baseline.summary, environment.model.requests[0].task_id) == ("1 test passed", "plan#1")

    environment.run_cli_json("init", "--repo", "repo")
    gates = tomllib.loads((environment.repo / "shipfold.toml").read_text())["gates"]
    assert gates == {"setup": CONFIGURE_COMMAND, "test": "make test"}


async def test_task_halts_with_the_error_at_its_turn_cap(environment, monkeypatch):
    monkeypatch.setattr(limits, "MAX_GATE_REPAIR_TURNS", 2)
    environment.commit_files(UNCONFIGURED_FILES)
    script = ScriptedModel("one", overrides={"setup*": [call_tool("read", path="Makefile")]})
    run = await environment.execute_run(script, *write_setup_workflow(environment), gate=None)
    assert [request.task_id for request in environment.model.requests] == ["setup_gates#1"] * 2
    assert run.state == "halted"
    assert "local.ini: No such file" in run.stop_event.reason


async def test_gate_that_the_user_gave_is_not_repaired(environment):
    environment.commit_files(UNCONFIGURED_FILES)
    run = await environment.execute_run(ScriptedModel("one"), *write_setup_workflow(environment), gate="make test")
    assert (run.state, list(run.tasks), environment.model.requests) == ("halted", ["baseline#1"], [])


@pytest.mark.parametrize("workflow", BUILTIN_WORKFLOWS)
def test_repair_precedes_the_baseline_in_each_workflow(workflow):
    harness = DeciderHarness(workflow, detected_gate_kinds=("setup", "test"), gates=Gates())
    assert harness.open_task_ids == ["setup_gates#1"]
    harness.finish_task("setup_gates#1", DocumentResult("", gates=REPAIRED_GATES))
    (task,) = harness.run.open_tasks.values()
    assert task.stage.check_options.scope == "baseline"
    assert harness.run.gates == harness.run.settings.gates == REPAIRED_GATES


def test_repair_does_not_replace_a_command_that_the_user_gave_at_resume():
    harness = DeciderHarness("slices", detected_gate_kinds=("setup", "test"))
    harness.finish_task("setup_gates#1", BlockedResult(summary="no command works"))
    assert harness.run.state == "halted"
    harness.append_event(RunResumed("default", gates=Gates(test=("mine",))))
    harness.finish_task("setup_gates#2", DocumentResult("", gates=REPAIRED_GATES))
    assert harness.run.gates == Gates(setup=("install",), test=("mine",))
