"""A test that is skipped because the sandbox withholds an environment variable halts the run."""

import pytest

from shipfold.projections.reports.status import get_status
from tests.support.environment import PLAIN_WORKFLOW
from tests.support.gate_fixtures import EXIT_STATUS_GATE, PASSING_BASE_FILES
from tests.support.scripted_model import (
    GATE,
    ScriptedModel,
    build_test_source,
)


def build_conditional_test(condition, reason="unavailable"):
    decorator = f"@unittest.skipUnless({condition}, {reason!r})\nclass"
    return {"test_database.py": "import os\n" + build_test_source("old").replace("class", decorator)}


@pytest.mark.parametrize(
    ("condition", "reason", "gate"),
    [
        ("os.getenv('SHOP_DATABASE')", "unavailable", GATE),
        ("os.getenv('SHOP_DATABASE', '').startswith('sqlite')", "needs SHOP_DATABASE", "pytest -q"),
        ("os.getenv('SHOP_DATABASE')", "unavailable", EXIT_STATUS_GATE),
    ],
)
async def test_skip_caused_by_a_withheld_variable_halts_before_any_call(
    environment, monkeypatch, condition, reason, gate
):
    monkeypatch.setenv("SHOP_DATABASE", "sqlite:///private.db")
    monkeypatch.setenv("SHOP_THEME", "dark")
    environment.commit_files(
        PASSING_BASE_FILES | build_conditional_test(condition, reason) | {"theme.py": "NAME = 'SHOP_THEME'\n"}
    )
    run = await environment.execute_run(ScriptedModel("one"), gate=gate)
    assert (run.state, environment.model.requests) == ("halted", [])
    assert 'sandbox.env=["SHOP_DATABASE"]' in run.stop_event.reason
    assert 'allow_skips_without=["SHOP_DATABASE"]' in run.stop_event.reason


@pytest.mark.parametrize(("setting", "skipped_count"), [("sandbox.env", 0), ("allow_skips_without", 1)])
async def test_resume_continues_with_a_grant_or_an_accepted_skip(environment, monkeypatch, setting, skipped_count):
    monkeypatch.setenv("SHOP_SLOW_TESTS", "1")
    environment.commit_files(PASSING_BASE_FILES | build_conditional_test("os.getenv('SHOP_SLOW_TESTS') == '1'"))
    assert (await environment.execute_run(ScriptedModel("one"))).state == "halted"
    run = await environment.resume_run(f'{setting}=["SHOP_SLOW_TESTS"]')
    assert run.state == "delivered"
    for result in (run.baseline, run.delivery):
        assert result.gates[-1].counts.get("skipped", 0) == skipped_count
    assert ("SHOP_SLOW_TESTS" in str(get_status(run).verification_gaps)) == bool(skipped_count)


async def test_unrelated_skip_does_not_halt(environment, monkeypatch):
    monkeypatch.setenv("SHOP_THEME", "dark")
    environment.commit_files(
        PASSING_BASE_FILES | build_conditional_test("os.name == 'nt' and os.getenv('SHOP_THEME')")
    )
    assert (await environment.execute_run(ScriptedModel("one"))).state == "delivered"


async def test_withheld_skip_halts_a_workflow_without_a_baseline(environment, monkeypatch):
    monkeypatch.setenv("SHOP_DATABASE", "sqlite:///private.db")
    environment.commit_files(PASSING_BASE_FILES | build_conditional_test("os.getenv('SHOP_DATABASE')"))
    workflow = PLAIN_WORKFLOW.read_text()
    (environment.directory / "no-baseline.toml").write_text(workflow[workflow.index("[stage.plan]") :])
    run = await environment.execute_run(ScriptedModel("one"), "--workflow", "no-baseline.toml")
    assert (run.state, run.baseline) == ("halted", None)
    assert 'allow_skips_without=["SHOP_DATABASE"]' in run.stop_event.reason
