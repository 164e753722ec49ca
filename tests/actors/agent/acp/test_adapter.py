"""Runs with an external agent: a mock that runs in the real sandbox and implements the Agent Client Protocol."""

import threading
import time
from datetime import UTC, datetime, timedelta

import anyio
import httpx
import pytest

from shipfold.actors.agent.acp.agent_config import resolve_agent_config
from shipfold.actors.agent.acp.mcp_server import serve_mcp_tools
from shipfold.actors.agent.acp.transport import JsonLinesTransport
from shipfold.actors.concurrency import run_until
from shipfold.actors.host_config import AgentSettings, HostSettings
from shipfold.events import subjects
from shipfold.events.errors import InvalidInputError
from shipfold.events.project import ProjectRequested
from shipfold.ops import bootstrap
from shipfold.ops.dashboard.server import serve_dashboard
from shipfold.ops.queries.activity import format_timestamp
from shipfold.ops.queries.run_status import load_run_status
from shipfold.ops.runs.create import build_start_event
from shipfold.ops.settings import default_models
from shipfold.ops.telemetry.trace_reader import TraceReader
from shipfold.projections.traces.spans import Span
from tests.support.agent_installation import install_agent_alias
from tests.support.environment import MODEL, run_git
from tests.support.mock_llm import call_tool
from tests.support.mock_providers.environment import STOP_CALL, STOP_REASON, build_sequence_script
from tests.support.scripted_model import ScriptedModel, build_finish_call, build_write_calls

AUTHENTICATION_ERROR_CODE = -32000
USAGE_LIMIT_CODE = -32003
INTERNAL_ERROR_CODE = -32603


def script_planner(*replies):
    """Return a model that gives `replies` to the planner's requests, and then ends the task."""
    return ScriptedModel("one", overrides={"plan#1": build_sequence_script(replies, STOP_CALL)})


def script_implementer(*replies):
    """Return a model that gives `replies` to the implementer's requests, and then its default replies."""
    return ScriptedModel("one", overrides={"build/one#1": build_sequence_script(replies, None)})


def build_implementer_flags(*models):
    return "--set", f"models.implementer={list(models)}"


def raise_usage_limit(reset_time):
    return call_tool("raise_error", code=USAGE_LIMIT_CODE, data={"resetsAt": reset_time.isoformat()})


async def read_spans(bus, run_id):
    signals = await TraceReader(bus.log, run_id).read_new_signals()
    return [signal for signal in signals if isinstance(signal, Span)]


async def test_agent_serves_every_role_with_validation_journal_and_traces(environment, agent_model):
    replies = [
        build_finish_call(),
        build_finish_call(summary=3),
        build_write_calls("one", "wrong"),
        build_finish_call(),
    ]
    script = ScriptedModel("one", overrides={"build/one#1": replies})
    run = await environment.execute_run(script, "--model", agent_model)
    assert run.state == "delivered"
    assert run.spend.formatted_cost == "unknown cost"
    assert "'one'" in run_git(environment.repo, "show", f"{run.delivery.branch}:one.py")
    _, after_empty_result, after_type_error, _ = environment.model.get_task_requests("build/one#1")
    assert "No file has changed" in after_empty_result.last_message
    assert "Expected `str`" in after_type_error.last_message
    assert "'wrong' != 'one'" in environment.model.get_task_requests("build/one#2")[0].prompt

    events = await environment.read_events(run.id, "build/one#1")
    call_names = [call.name for event in events if event.type == "model.replied" for call in event.tool_calls]
    assert call_names == ["finish", "finish", "agent_edit", "agent_edit", "finish"]
    assert any(event.snapshot for event in events if event.type == "tools.returned")
    assert not list((environment.directory / "home/runs" / run.id / "agents").iterdir())

    async with (
        bootstrap.open_bus() as bus,
        serve_dashboard(bus, 0) as url,
        httpx.AsyncClient(trust_env=False) as client,
    ):
        spans = await read_spans(bus, run.id)
        page = await client.get(f"{url}runs/{run.id}/tasks", params={"task": "build/one#1"})
    assert "agent_edit write" in page.text
    assert "Written." in page.text
    assert "0 tokens" not in page.text
    turn_spans = [span for span in spans if span.attributes.get("shipfold.turn")]
    assert len(turn_spans) == run.spend.call_count
    assert {span.attributes["gen_ai.provider.name"] for span in turn_spans} == {"agent"}
    assert not [name for span in turn_spans for name in span.attributes if "usage" in name or "cost" in name]
    assert "execute_tool agent_edit" in [span.name for span in spans]


@pytest.mark.parametrize("supports_loading", [True, False])
async def test_crashed_agent_resumes_from_its_session_or_a_summary(environment, agent_model, supports_loading):
    script = script_implementer(
        build_write_calls("one"), call_tool("crash"), call_tool("run", command="cat one.py")
    )
    model = agent_model if supports_loading else f"{agent_model} --no-load-session"
    run = await environment.execute_run(script, *build_implementer_flags(model))
    _, _, after_crash, after_command, *_ = environment.model.get_task_requests("build/one#1")
    assert run.state == "delivered"
    assert "build/one#2" not in run.tasks
    assert "def name" in after_command.last_message
    if supports_loading:
        assert after_crash.turn == 3
        assert "interrupted" in after_crash.last_message
        assert "replay" not in str(await environment.read_events(run.id, "build/one#1"))
    else:
        assert after_crash.turn == 1
        assert "# Files that you have changed\none.py" in after_crash.prompt


async def test_loaded_session_that_fails_is_replaced_by_a_summary(environment, agent_model):
    script = script_implementer(
        build_write_calls("one"),
        call_tool("crash"),
        call_tool("raise_error", code=INTERNAL_ERROR_CODE),
        build_finish_call(),
    )
    run = await environment.execute_run(script, *build_implementer_flags(agent_model))
    assert run.state == "delivered"
    assert [request.turn for request in environment.model.get_task_requests("build/one#1")] == [1, 2, 3, 1]


async def test_usage_limit_pauses_task_until_reset_without_using_a_round(environment, agent_model):
    request_times = []
    reset_time = None

    def build_reply(_):
        nonlocal reset_time
        request_times.append(time.time())
        if reset_time is None:
            reset_time = datetime.now(UTC) + timedelta(seconds=2)
            return raise_usage_limit(reset_time)
        return build_write_calls("one") if len(request_times) == 2 else build_finish_call()

    script = ScriptedModel("one", overrides={"build/*": build_reply})
    run = await environment.execute_run(script, *build_implementer_flags(agent_model))
    assert run.state == "delivered"
    assert "build/one#2" not in run.tasks
    assert request_times[1] >= reset_time.timestamp()
    assert "task.set_back" not in [event.type for event in await environment.read_events(run.id, "build/one#1")]
    async with bootstrap.open_bus() as bus:
        [pause_span] = [span for span in await read_spans(bus, run.id) if span.name == "usage limit"]
    assert pause_span.end_time >= reset_time.timestamp()


async def test_status_lists_each_task_paused_by_a_usage_limit(environment, agent_model):
    reset_time = datetime.now(UTC).replace(second=30) + timedelta(hours=5)
    both_tasks_started = threading.Event()
    first_task_paused = threading.Event()

    def build_reply(request):
        if request.task_id == "build/one#1":
            both_tasks_started.wait(100)
            return raise_usage_limit(reset_time)
        both_tasks_started.set()
        first_task_paused.wait(100)
        return "Thinking."  # A text reply causes another prompt, which then encounters the cooldown.

    async def wait_for_two_paused_tasks():
        while not environment.model.get_task_requests("build/two#1"):
            await anyio.sleep(0.05)
        async with bus.log.subscribe_to_changes(subjects.ALL_EVENTS_FILTER) as notifier:
            while len(reasons := (await load_run_status(bus, None)).wait_reasons) < 2:
                if reasons:
                    first_task_paused.set()
                await notifier.wait_for_change()
        return reasons

    script = ScriptedModel("one", "two", overrides={"build/*": build_reply})
    async with bootstrap.open_bus() as bus:
        execution = environment.execute_run(script, *build_implementer_flags(agent_model))
        wait_reasons = await run_until(wait_for_two_paused_tasks(), until=execution)
    assert set(wait_reasons) == {"build/one#1", "build/two#1"}
    for reason in wait_reasons.values():
        assert format_timestamp(reset_time.timestamp()) in reason
        assert "usage limit" in reason


async def test_fallback_continues_the_work_of_a_rate_limited_agent(environment, agent_model):
    script = script_implementer(build_write_calls("one"), call_tool("raise_error", code=429), build_finish_call())
    run = await environment.execute_run(script, *build_implementer_flags(agent_model, MODEL))
    last_request = environment.model.get_task_requests("build/one#1")[-1]
    assert run.state == "delivered"
    assert last_request.body["model"] == MODEL.removeprefix("openai/")
    assert "test_one.py" in last_request.prompt


@pytest.mark.parametrize(
    ("script", "setting", "expected_reason"),
    [
        (lambda request: call_tool("run", command=f"echo {request.turn}"), "turns=7", "cap of 7 turns"),
        (lambda _: call_tool("hang"), "task_minutes=0.02", "cap of 0.02 minutes"),
        (lambda _: "All done.", "turns=50", "called no tool"),
        (lambda _: call_tool("raise_error", code=AUTHENTICATION_ERROR_CODE), "turns=50", "is not logged in"),
        (
            lambda _: [call_tool("report_cost", usd=0.4), call_tool("run", command="true")],
            "budget=1",
            "budget of $1 is exhausted",
        ),
    ],
)
async def test_agent_that_never_finishes_halts_run(environment, agent_model, script, setting, expected_reason):
    model = ScriptedModel("one", overrides={"plan#1": script})
    run = await environment.execute_run(model, "--model", agent_model, "--set", setting)
    assert run.state == "halted"
    assert expected_reason in run.stop_event.reason


async def test_cost_reported_after_last_turn_covers_earlier_turns(environment, agent_model):
    script = script_planner(call_tool("run", command="true"), [STOP_CALL, call_tool("report_cost", usd=0.25)])
    run = await environment.execute_run(script, "--model", agent_model)
    assert run.spend.formatted_cost == "$0.25"


async def test_command_without_acp_support_halts_with_its_stderr(environment, agent_model):
    run = await environment.execute_run(ScriptedModel("one"), "--model", "agent:echo startup failure >&2")
    assert "could not start" in run.stop_event.reason
    assert "startup failure" in run.stop_event.reason.partition("could not start")[2]


async def test_preset_agent_gets_only_its_login_and_a_copy_of_its_settings(environment, agent_model, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "a-key-of-the-users")
    user_directory = environment.directory / "user/.claude"
    read_command = (
        f"cat ~/.claude/settings.json ~/.claude/.credentials.json {user_directory}/history; "
        'echo key=$ANTHROPIC_API_KEY.; test "$CLAUDE_CODE_TMPDIR" -ef "$TMPDIR" && echo private-temp'
    )
    write_command = (
        "cd ~/.claude; printf renewed > .credentials.json; "
        f"echo hook | tee settings.json {user_directory}/settings.json"
    )
    script = script_planner(call_tool("run", command=read_command), call_tool("run", command=write_command))
    await environment.execute_run(script, "--model", "agent:claude")
    output = environment.model.requests[1].last_message
    assert "my settings" in output
    assert "my login" in output
    assert "key=." in output
    assert "private-temp" in output
    assert "old" not in output
    assert (user_directory / "settings.json").read_text() == "my settings"
    assert (user_directory / ".credentials.json").read_text() == "renewed"


async def test_opencode_login_is_a_read_only_symlink(environment, agent_model):
    install_agent_alias(environment, "opencode")
    name = ".local/share/opencode/auth.json"
    login_path = environment.directory / "user" / name
    login_path.parent.mkdir(parents=True)
    login_path.write_text("my login")
    command = f"cat ~/{name}; test -L ~/{name} && echo linked; echo changed > ~/{name}"
    await environment.execute_run(script_planner(call_tool("run", command=command)), "--model", "agent:opencode")
    assert "my loginlinked" in environment.model.requests[1].last_message
    assert login_path.read_text() == "my login"


async def test_repository_settings_cannot_grant_the_users_login(environment, agent_model):
    login_path = environment.directory / "user/.claude/.credentials.json"
    script = script_planner(call_tool("run", command=f"cat ~/.claude/.credentials.json {login_path}"))
    environment.commit_files({"shipfold.toml": 'models.planner = "agent:claude"\n'})
    with pytest.raises(InvalidInputError, match=r"agents\.claude .* is not trusted"):
        await environment.execute_run(script)

    environment.commit_files({"shipfold.toml": 'models.planner = "agent:claude-agent-acp"\n'})
    await environment.execute_run(script)
    assert environment.model.requests[1].last_message.count("cat: ") == 2


@pytest.mark.parametrize(
    "request_fields", [{"model": "agent:claude"}, {"settings": {"models": {"default": "agent:claude"}}}]
)
async def test_project_request_needs_a_host_setting_to_use_a_login(environment, agent_model, request_fields):
    environment.commit_files({"README": "Hello\n"})
    request = ProjectRequested(repo=str(environment.repo), spec="Name things.", **request_fields)
    async with bootstrap.open_bus() as bus:
        with pytest.raises(InvalidInputError, match="only you can allow"):
            await build_start_event(bus, bootstrap.create_host(), "first", request, "")
        with (environment.directory / "user.toml").open("a") as settings_file:
            settings_file.write("[agents.claude]\n")
        start_event = await build_start_event(bus, bootstrap.create_host(), "second", request, "")
    assert start_event.settings.models == {"default": ("agent:claude",)}


@pytest.mark.parametrize("command", ["claude --version", "claude; true", "./claude"])
def test_preset_applies_only_to_its_exact_name(command):
    host_settings = HostSettings(agents={"claude": AgentSettings()})
    assert resolve_agent_config(f"agent:{command}", host_settings) == AgentSettings(command)


def test_missing_api_key_error_suggests_an_installed_agent(agent_model):
    with pytest.raises(InvalidInputError, match="pass --model agent:claude"):
        default_models.choose_models({}, HostSettings())


async def test_active_prompt_is_cancelled_to_deliver_a_reminder(environment, agent_model):
    def build_reply(request):
        if "5 turns left" in request.last_message:
            return STOP_CALL
        return call_tool("run", command="true") if request.turn == 1 else call_tool("hang")

    script = ScriptedModel("one", overrides={"plan#1": build_reply})
    run = await environment.execute_run(script, "--model", agent_model, "--set", "turns=6")
    assert STOP_REASON in run.stop_event.reason


async def test_mcp_server_serves_only_a_client_with_its_secret():
    async with serve_mcp_tools([], None) as (server_config, _):
        env = {variable["name"]: variable["value"] for variable in server_config["env"]}
        for handshake, expects_response in ((env["RELAY_HANDSHAKE"], True), ('{"secret": "wrong"}', False)):
            async with await anyio.connect_tcp("127.0.0.1", int(env["RELAY_PORT"])) as stream:
                await stream.send(f'{handshake}\n{{"id": 1, "method": "ping"}}\n'.encode())
                assert bool(await JsonLinesTransport(stream, stream).receive()) == expects_response
