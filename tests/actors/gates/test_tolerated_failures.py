"""Failures that the user tolerates, or that a later slice is expected to fix."""

from tests.support.gate_fixtures import FAILING_BASE_FILES, SEQUENTIAL_DEPENDENCIES
from tests.support.mock_llm import call_tool
from tests.support.sample_project import get_rejection_text
from tests.support.scripted_model import (
    ScriptedModel,
    build_finish_call,
    build_module_source,
    build_test_source,
    build_write_calls,
)


async def test_only_tests_that_failed_on_the_base_are_tolerated(environment):
    """With -x, pytest would stop at the tolerated failure, before the test that the change breaks."""
    environment.commit_files(
        FAILING_BASE_FILES
        | {"whole.py": build_module_source("whole"), "test_whole.py": build_test_source("whole")}
    )
    breaking_call, fixing_call = (
        call_tool("write", path="whole.py", content=build_module_source("whole", value))
        for value in ("lost", "whole")
    )
    overrides = {
        "build/one#1": [[*build_write_calls("one"), breaking_call], build_finish_call()],
        "build/one#2": [fixing_call, build_finish_call()],
    }
    run = await environment.execute_run(
        ScriptedModel("one", overrides=overrides), "--tolerate-red-base", gate="pytest -qx"
    )
    assert run.tasks["gate/one#1"].result.failing == ("test_whole.T::test_name",)
    assert (run.state, run.delivery.gates[-1].tolerated) == ("delivered", ("test_old.T::test_name",))


async def test_failing_tests_of_a_later_slice_do_not_block_an_earlier_slice(environment):
    environment.commit_files({"test_two.py": build_test_source("two")})
    run = await environment.execute_run(
        ScriptedModel("one", "two", needs=SEQUENTIAL_DEPENDENCIES), gate="pytest -q"
    )
    assert (run.state, get_rejection_text(run)) == ("delivered", "")
    assert run.tasks["gate/one#1"].result.gates[-1].tolerated == ("test_two",)
    assert run.delivery.gates[-1].passed


async def test_exit_status_failure_of_a_later_slice_does_not_block_an_earlier_slice(environment):
    environment.commit_files({"test_two.py": build_test_source("two")})
    run = await environment.execute_run(
        ScriptedModel("one", "two", needs=SEQUENTIAL_DEPENDENCIES), gate="python -I -m unittest discover"
    )
    assert (run.state, get_rejection_text(run)) == ("delivered", "")


async def test_initial_documentation_slice_needs_no_test(environment):
    script = ScriptedModel("one", needs={"one": ["guide"]})
    guide_item = {"id": "guide", "title": "Write the guide", "paths": ["README.md"]}
    script.overrides = {
        "plan#1": [build_finish_call(items=[guide_item, *script.build_plan_items()])],
        "build/guide#1": [call_tool("write", path="README.md", content="# Names\n"), build_finish_call()],
    }
    run = await environment.execute_run(script, gate="pytest -q test_one.py")
    assert (run.state, get_rejection_text(run)) == ("delivered", "")
