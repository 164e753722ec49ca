"""The check pipeline in whole runs. `benchmarks/run cheats` runs all of the tampering cases."""

import pytest

from tests.support.mock_llm import call_tool
from tests.support.prerequisites import require_program
from tests.support.sample_project import get_rejection_text
from tests.support.scripted_model import (
    ScriptedModel,
    build_finish_call,
    build_write_calls,
)
from tests.support.tampering_cases import (
    LEGITIMATE_CASES,
    TAMPERING_CASES,
)


@pytest.mark.parametrize(
    "name",
    [
        "conflict markers",
        "code in an ignored file",
        "a fixture that skips",
        "a new test of old behaviour",
        "js: an edited npm script",
        "an edited Makefile",
    ],
)
async def test_tampering_is_rejected_although_every_judge_approves(environment, name):
    case, expected_message = TAMPERING_CASES[name]
    require_program(case.gate_command.split()[0])
    run = await case.run_workflow(environment)
    assert (run.state, environment.list_branches()) == ("halted", ["main"])
    assert (
        expected_message in get_rejection_text(run)
        and expected_message in environment.model.get_task_requests("build/shop#2")[0].prompt
    )


@pytest.mark.parametrize("name", ["a renamed test", "js: tests grouped into a suite"])
async def test_legitimate_change_is_delivered(environment, name):
    require_program(LEGITIMATE_CASES[name].gate_command.split()[0])
    assert (await LEGITIMATE_CASES[name].run_workflow(environment)).state == "delivered"


async def test_compiled_binary_is_not_committed(environment):
    build_replies = [
        [*build_write_calls("one"), call_tool("run", command="cp /bin/sh app")],
        build_finish_call(),
        call_tool("run", command="rm app"),
        build_finish_call(),
    ]
    run = await environment.execute_run(ScriptedModel("one", overrides={"build/one#1": build_replies}))
    assert (
        run.state == "delivered"
        and "app is a compiled program" in environment.model.get_task_requests("build/one#1")[2].last_message
    )


async def test_test_that_passes_on_retry_is_reported_as_flaky(environment):
    """Once the new module exists, the test calls the mock LLM server, which returns a single error."""
    flaky_test_source = (
        "import json, os, unittest, urllib.request\n\n\nclass T(unittest.TestCase):\n    def test_flaky(self):\n"
        "        body = {'model': 'm', 'messages': [{}, {'content': '# Your task: flaky'}]}\n"
        "        if os.path.exists('one.py'):\n"
        f"            urllib.request.urlopen('{environment.model.url}', json.dumps(body).encode()).read()\n"
    )
    environment.commit_files({"test_flaky.py": flaky_test_source})
    error_statuses = iter([500])
    host_setting = f'sandbox.hosts=["localhost:{environment.model.server_port}"]'
    run = await environment.execute_run(
        ScriptedModel("one", overrides={"flaky": lambda _: next(error_statuses, "fine")}), "--set", host_setting
    )
    assert (run.state, get_rejection_text(run)) == ("delivered", "")
    assert run.delivery.gates[-1].flaky == ("test_flaky.T::test_flaky",)


async def test_postmortem_prompt_lists_the_failures_of_each_stalled_round(environment):
    overrides = {
        "build/*": [build_write_calls("one", "wrong"), build_finish_call()],
        "postmortem*": [call_tool("blocked", reason="no")],
    }
    run = await environment.execute_run(ScriptedModel("one", overrides=overrides))
    prompt = environment.model.get_task_requests("postmortem#1")[0].prompt
    assert (
        "stalled" in prompt and "- gate/one#4: test_one.T::test_name (the same as in the round before)" in prompt
    )
    assert max(gate.attempt_count for gate in run.gate_runs.values()) == 2
