"""Limits are enforced before money or storage is spent, and the error message names the limit."""

import pytest

from shipfold.actors.agent.tools.builtin import BuiltinTools, RunArguments
from shipfold.events.limits import MAX_PLAN_ITEMS
from tests.support.environment import MODEL, run_git
from tests.support.mock_llm import call_tool
from tests.support.scripted_model import ScriptedModel, build_finish_call, build_spec, build_write_calls
from tests.support.task_fixture import open_ready_workspace, open_task_context


@pytest.mark.parametrize("small_model_role", ["default", "verifier"])
async def test_spec_larger_than_a_context_window_is_refused_before_any_call(environment, small_model_role):
    settings = [
        *("--set", f"models.{small_model_role}=openai/small"),
        *("--set", 'endpoints={"openai/small" = {context_tokens = 8000}}'),
    ]
    text = build_spec("one") + "\n## Background\n\n" + "The function returns its name. " * 2000
    run = await environment.execute_run(ScriptedModel("one"), *settings, spec_text=text)
    assert "context window of openai/small, 8,000 tokens" in run.stop_event.reason
    assert not environment.model.requests
    assert (await environment.resume_run(f"models.{small_model_role}={MODEL}")).state == "delivered"


@pytest.mark.parametrize(
    ("gate", "setting", "expected_limit"),
    [
        ("yes output | head -c 34M", "jobs=1", "output limit of 32 MiB"),
        ("sleep 20", "gate_seconds=0.5", "gate_seconds"),
        ("head -c 20M /dev/zero > data; sleep 20", "sandbox.disk_mb=8", "sandbox.disk_mb"),
    ],
    ids=["output", "time", "disk"],
)
async def test_gate_stopped_at_a_limit_on_the_base_halts_before_any_call(
    environment, gate, setting, expected_limit
):
    environment.commit_files({"existing.py": ""})
    run = await environment.execute_run(ScriptedModel("one"), "--set", setting, gate=gate)
    assert "did not finish within its limits" in run.stop_event.reason
    assert expected_limit in run.stop_event.reason
    assert not environment.model.requests


async def test_oversized_plan_gets_single_retry(environment):
    def build_plan(request):
        items = [{"id": f"s{index}", "title": f"Turn {request.turn}"} for index in range(MAX_PLAN_ITEMS + 1)]
        return build_finish_call(items=items)

    run = await environment.execute_run(ScriptedModel("one", overrides={"plan#*": build_plan}))
    assert f"501 items, over the limit of {MAX_PLAN_ITEMS}" in run.stop_event.reason
    assert len(environment.model.requests) == 2


async def test_turn_limit_names_the_setting_and_the_last_rejection(environment):
    def build_plan(request):
        return build_finish_call(items=[{"id": "one", "title": f"Turn {request.turn}", "needs": ["absent"]}])

    run = await environment.execute_run(ScriptedModel("one", overrides={"plan#*": build_plan}), "--set", "turns=3")
    assert "the setting turns" in run.stop_event.reason
    assert "one needs absent" in run.stop_event.reason


async def test_large_new_file_is_neither_delivered_nor_stored(environment):
    replies = [
        [
            *build_write_calls("one"),
            call_tool("run", command="head -c 11M /dev/urandom > dump.bin"),
            build_finish_call(),
        ],
        build_finish_call(),
    ]
    run = await environment.execute_run(ScriptedModel("one", overrides={"build/one#1": replies}))
    assert run.state == "delivered"
    assert run_git(environment.repo, "ls-tree", "--name-only", run.delivery.commit).split() == [
        "one.py",
        "test_one.py",
    ]
    build_requests = [request for request in environment.model.requests if request.task_id == "build/one#1"]
    assert "dump.bin will not be committed" in build_requests[1].last_message
    assert "10 MiB" in build_requests[1].last_message
    assert "file_mb" in build_requests[1].last_message
    stored_files = [path for path in (environment.directory / "home").rglob("*") if path.name != "dump.bin"]
    assert max(path.lstat().st_size for path in stored_files) < 5_000_000


async def test_file_limit_applies_to_growth(environment):
    environment.commit_files({"large": "x" * 2_000_000, "small": "x"})
    async with (
        open_task_context(environment, "--set", "file_mb=1") as context,
        open_ready_workspace(context) as workspace,
    ):
        tools = BuiltinTools(context, workspace)
        assert "not be committed" not in await tools.run_command(
            RunArguments("echo more >> large; echo start > log")
        )
        await workspace.create_snapshot()
        output = await tools.run_command(RunArguments("head -c 2M /dev/zero | tee -a log >> small"))
        assert "log will not be committed" in output
        assert "small will not be committed" in output
        assert await context.store.list_changed_paths(
            context.run.start_event.base, await workspace.create_snapshot()
        ) == ["large"]
