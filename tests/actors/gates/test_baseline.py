"""Gates that fail, or cannot run, on the base commit."""

from tests.support.gate_fixtures import BLOCK_RETRIES, FAILING_BASE_FILES, PASSING_BASE_FILES
from tests.support.sample_project import get_rejection_text
from tests.support.scripted_model import (
    GATE,
    ScriptedModel,
)


async def test_base_failures_are_reported_and_must_be_fixed(environment):
    environment.commit_files(FAILING_BASE_FILES)
    run = await environment.execute_run(ScriptedModel("one", overrides=BLOCK_RETRIES))
    assert run.baseline.failing == ("test_old.T::test_name",)
    assert "test_old.T::test_name" in environment.model.get_task_requests("plan#1")[0].prompt
    assert run.state == "halted" and "test_old.T::test_name" in get_rejection_text(run)


async def test_fail_fast_command_prevents_tolerating_base_failures(environment):
    environment.commit_files(FAILING_BASE_FILES | {"check.sh": f"{GATE} && ./lint\n"})
    run = await environment.execute_run(ScriptedModel("one"), "--tolerate-red-base", gate="bash check.sh")
    assert (run.state, environment.model.requests) == ("halted", [])
    assert "&& ./lint` stops at a failure" in run.stop_event.reason


async def test_missing_gate_command_halts_before_any_model_call(environment):
    environment.commit_files(PASSING_BASE_FILES)
    run = await environment.execute_run(ScriptedModel("one"), gate="no-such-runner")
    assert (run.state, environment.model.requests) == ("halted", [])
    assert "cannot run on the base commit" in run.stop_event.reason


async def test_gate_that_fails_before_any_test_halts_until_it_is_allowed(environment):
    environment.commit_files(PASSING_BASE_FILES)
    gate = f"{{ test -f one.py || {{ echo no database | tr a-z A-Z; false; }}; }} && {GATE}"
    run = await environment.execute_run(ScriptedModel("one"), gate=gate)
    assert (run.state, environment.model.requests) == ("halted", [])
    assert "before it executes any test" in run.stop_event.reason
    assert "NO DATABASE" in run.stop_event.reason
    assert (await environment.resume_run("allow_broken_base=true")).state == "delivered"
