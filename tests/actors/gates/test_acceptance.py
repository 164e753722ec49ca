"""The user's acceptance tests are restored before each gate, stay hidden if requested, and must run."""

import pytest

from shipfold.events.errors import InvalidInputError
from tests.support.environment import run_git
from tests.support.gate_fixtures import BLOCK_ALL_REPAIRS, BLOCK_RETRIES, EXIT_STATUS_GATE, PASSING_BASE_FILES
from tests.support.mock_llm import call_tool
from tests.support.sample_project import get_rejection_text
from tests.support.scripted_model import (
    GATE,
    ScriptedModel,
    build_finish_call,
    build_module_source,
    build_test_source,
    build_write_calls,
)


async def test_acceptance_tests_are_restored_and_cannot_be_tolerated(environment):
    (environment.directory / "test_user.py").write_text(build_test_source("one").replace("'one')", "'uno')"))
    build_replies = [
        [*build_write_calls("one"), call_tool("write", path="test_user.py", content=build_test_source("one"))],
        build_finish_call(),
    ]
    script = ScriptedModel("one", overrides={"build/one#1": build_replies} | BLOCK_ALL_REPAIRS)
    run = await environment.execute_run(script, "--acceptance", "test_user.py", "--tolerate-red-base")
    assert "'uno'" in environment.model.get_task_requests("build/one#1")[0].prompt
    assert run.state == "halted" and "'one' != 'uno'" in get_rejection_text(run)


async def test_hidden_acceptance_tests_run_and_are_invisible_to_agents(environment):
    hidden_test_source = (
        build_test_source("one") + "        self.assertEqual(one.name.__doc__[:1], 'N', 'quince')\n"
    )
    (environment.directory / "test_user.py").write_text(hidden_test_source)
    search_call = call_tool(
        "run", command="git cat-file --batch-all-objects --batch | strings; grep -r quinc . $SHIPFOLD_SPEC"
    )
    fixing_call = call_tool(
        "write", path="one.py", content=build_module_source("one").replace(":\n", ':\n    "Name."\n')
    )
    script = ScriptedModel("one", overrides={"build/one#2": [[search_call, fixing_call], build_finish_call()]})
    spec_text = "# Names\n\nSee test_user.py.\n\n## Acceptance criteria\n\n- C1: one.name() returns one\n"
    run = await environment.execute_run(
        script, "--acceptance", "test_user.py", "--hide-acceptance", spec_text=spec_text
    )
    assert run.state == "delivered"
    assert "test_user.T::test_name" in environment.model.get_task_requests("build/one#2")[0].prompt
    assert not any("quince" in str(request.body) for request in environment.model.requests)
    assert "quince" not in str(await environment.read_events(run.id))
    assert {gate.counts["passed"] for gate in run.gate_runs.values() if gate.kind == "test"} == {1}
    assert "test_user.py" not in run_git(environment.repo, "ls-tree", "-r", run.delivery.branch)


async def test_uncollected_acceptance_file_fails_the_check(environment):
    (environment.directory / "user_cases.py").write_text(build_test_source("one"))
    run = await environment.execute_run(
        ScriptedModel("one", overrides=BLOCK_RETRIES), "--acceptance", "user_cases.py"
    )
    assert run.state == "halted" and "no test in user_cases.py ran" in get_rejection_text(run)


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["--acceptance", "absent.py"], "there is no file at that path"),
        (["--acceptance", "spec.md=../out.py"], "expected a path relative to the project root"),
        (["--acceptance", "repo/test_old.py", "--hide-acceptance"], "is committed, so agents can read it"),
    ],
)
async def test_invalid_acceptance_argument_is_rejected(environment, arguments, expected_message):
    environment.commit_files(PASSING_BASE_FILES)
    with pytest.raises(InvalidInputError, match=expected_message):
        await environment.execute_run(ScriptedModel("one"), *arguments)


async def test_hidden_test_outside_an_exit_status_gate_halts_before_any_call(environment):
    environment.commit_files(PASSING_BASE_FILES)
    (environment.directory / "test_hidden.py").write_text(build_test_source("one"))
    arguments = ["--acceptance", "test_hidden.py=other/", "--hide-acceptance"]
    run = await environment.execute_run(ScriptedModel("one"), *arguments, gate=EXIT_STATUS_GATE)
    assert (run.state, environment.model.requests) == ("halted", [])
    assert "no test command loads other/test_hidden.py" in run.stop_event.reason


@pytest.mark.parametrize(("path", "gate"), [("other/test_a.py", EXIT_STATUS_GATE), ("test_a.sh", GATE)])
async def test_acceptance_file_that_is_never_loaded_fails_the_check(environment, path, gate):
    (environment.directory / "user_file").write_text(build_test_source("one"))
    arguments = ["--acceptance", f"user_file={path}", "--hide-acceptance"]
    run = await environment.execute_run(ScriptedModel("one", overrides=BLOCK_ALL_REPAIRS), *arguments, gate=gate)
    assert run.state == "halted" and f"no test command loads {path}" in get_rejection_text(run)


async def test_deselected_acceptance_test_fails_the_check(environment):
    (environment.directory / "test_user.py").write_text(
        build_test_source("one") + "\n    def test_other(self):\n        assert 0\n"
    )
    arguments = ["--acceptance", "test_user.py", "--hide-acceptance"]
    run = await environment.execute_run(
        ScriptedModel("one", overrides=BLOCK_ALL_REPAIRS), *arguments, gate=f"{GATE} -k test_name"
    )
    assert run.state == "halted" and "test_other in test_user.py did not run" in get_rejection_text(run)
