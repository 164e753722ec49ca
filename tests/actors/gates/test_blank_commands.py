"""A blank gate command, which would always pass, is rejected wherever it is configured."""

import pytest

from shipfold.events.errors import InvalidInputError
from shipfold.events.project import ProjectRequested
from shipfold.ops.runs.create import _build_request_layer
from tests.support.gate_fixtures import PASSING_BASE_FILES
from tests.support.scripted_model import (
    GATE,
    ScriptedModel,
    build_finish_call,
)


@pytest.mark.parametrize(
    "arguments", [["--gate", " "], ["--gate", "# later"], ["--set", "gates.build="], ["--set", 'gates.test=[""]']]
)
async def test_blank_gate_flag_is_rejected(environment, arguments):
    with pytest.raises(InvalidInputError, match="is blank"):
        await environment.execute_run(ScriptedModel("one"), *arguments)


def test_blank_gate_in_a_request_is_rejected():
    with pytest.raises(InvalidInputError, match=r"gates\.test is blank"):
        _build_request_layer(ProjectRequested("/repo", "spec", gates=""))


def test_blank_gate_in_settings_exits_with_status_2(environment):
    environment.commit_files({"shipfold.toml": '[gates]\ntest = ""\n'})
    for arguments in (
        ["doctor", "--repo", "repo"],
        ["run", *environment.prepare_run_arguments(ScriptedModel("one"), gate=None)],
    ):
        process = environment.run_cli(*arguments)
        assert (process.returncode, "gates.test is blank" in process.stderr) == (2, True)


async def test_blank_gate_is_rejected_at_resume(environment):
    environment.commit_files(PASSING_BASE_FILES)
    await environment.execute_run(ScriptedModel("one"), gate="no-such-runner")
    with pytest.raises(InvalidInputError, match=r"gates\.test is blank"):
        await environment.resume_run("gates.test= ")


async def test_blank_gate_from_the_planner_is_rejected(environment):
    script = ScriptedModel("one")
    proposals = [
        build_finish_call(items=script.build_plan_items(), gates={"test": [command]}) for command in (" ", GATE)
    ]
    script.overrides = {"plan#1": proposals}
    run = await environment.execute_run(script, gate=None)
    assert "gates.test is blank" in environment.model.get_task_requests("plan#1")[1].last_message
    assert run.gates.test == (GATE,)
