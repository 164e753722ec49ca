"""MCP tools in tasks and whole runs, with servers that are built on the official SDK."""

import json
import socket
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
import uvicorn
from msgspec.structs import replace
from starlette.responses import Response

from shipfold.actors.agent.mcp import catalog
from shipfold.actors.agent.mcp.toolset import open_mcp_tools
from shipfold.actors.agent.tools.executor import execute_tool_calls
from shipfold.actors.mcp_config import McpServerSettings
from shipfold.events.errors import HaltError, InvalidInputError
from shipfold.events.journal import ModelReplied, ToolCall
from shipfold.events.limits import MAX_READ_CHARACTERS
from shipfold.events.value_objects import Spend
from tests.support import sample_mcp_server
from tests.support.environment import run_git
from tests.support.mock_llm import call_tool
from tests.support.mock_providers.environment import open_provider_environment
from tests.support.scripted_model import ScriptedModel, build_finish_call, build_module_source, build_test_source
from tests.support.task_fixture import open_ready_workspace, open_task_context

TOKEN = "k8Qz3Lm9Xw2Rt7Yb5Nc1"
SERVER_FILES = {"server.py": Path(sample_mcp_server.__file__).read_text()}


def build_flags(name="sample", **settings):
    assignments = (f"mcp.{name}.{key}={json.dumps(value)}" for key, value in settings.items())
    return [argument for assignment in assignments for argument in ("--set", assignment)]


@pytest.fixture
def http_server(monkeypatch):
    """A streamable HTTP server that requires TOKEN, with its `url`, its `calls` and the `flags` that select it."""
    monkeypatch.setenv("SAMPLE_ACCESS", TOKEN)
    calls = []
    application = sample_mcp_server.build_server(calls).streamable_http_app()

    async def require_token(scope, receive, send):
        is_allowed = scope["type"] != "http" or (b"authorization", f"Bearer {TOKEN}".encode()) in scope["headers"]
        await (application if is_allowed else Response(status_code=401))(scope, receive, send)

    server = uvicorn.Server(uvicorn.Config(require_token, log_config=None, timeout_graceful_shutdown=1))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        flags = build_flags(
            url=url, roles=["planner", "verifier"], **{"headers.Authorization": "Bearer ${SAMPLE_ACCESS}"}
        )
        yield SimpleNamespace(url=url, calls=calls, flags=flags)
        server.should_exit = True
        thread.join()


async def call_handler(tools, name, **arguments):
    return await next(tool for tool in tools if tool.name == f"mcp__sample__{name}").handler(arguments)


async def test_stdio_server_has_only_its_grants_and_restarts(environment, monkeypatch):
    environment.commit_files(SERVER_FILES)
    paths = [environment.directory / name for name in ("server-file", "command-file")]
    for path in paths:
        path.touch()
    monkeypatch.setenv("SAMPLE_ACCESS", TOKEN)
    monkeypatch.setenv("COMMAND_VALUE", "visible")
    flags = [
        *build_flags(command=sys.executable, args=["server.py"], roles=["verifier"], read=[str(paths[0])]),
        *build_flags(**{"env.VALUE": "${SAMPLE_ACCESS}", "env.MODE": "${SAMPLE_UNSET:-fast}"}),
        *("--set", "sandbox.env=['COMMAND_VALUE']", "--set", f"sandbox.read=['{paths[1]}']"),
    ]
    async with (
        open_task_context(environment, *flags) as context,
        open_ready_workspace(context) as workspace,
        open_mcp_tools(context, workspace) as tools,
    ):
        variables = ["VALUE", "MODE", "COMMAND_VALUE", "SAMPLE_ACCESS"]
        output = await call_handler(tools, "inspect_access", variables=variables, paths=list(map(str, paths)))
        redacted_value, *other_values = output.text.split()
        assert redacted_value.startswith("[redacted:")
        assert other_values == ["fast", "unset", "unset", "True", "False"]
        with pytest.raises(InvalidInputError, match=r"(?s)disconnected.*may have taken effect.*exit status 7"):
            await call_handler(tools, "exit_process")
        await call_handler(tools, "files_write", path="new.txt", text="content")
        assert await context.store.read_file(await workspace.create_snapshot(), "new.txt") == b"content"
    assert not list((context.run_directory / "mcp").iterdir())


async def test_results_are_converted_and_capped(environment, http_server):
    async with (
        open_task_context(environment, *http_server.flags, *build_flags(call_seconds=2)) as context,
        open_ready_workspace(context) as workspace,
        open_mcp_tools(context, workspace) as tools,
    ):
        with pytest.raises(InvalidInputError, match="did not respond within 2 s"):
            await call_handler(tools, "sleep_forever")
        with pytest.raises(InvalidInputError, match="the record is locked"):
            await call_handler(tools, "raise_error")
        output = await call_handler(tools, "repeat_text", text=f"{TOKEN} ", count=10_000)
        assert MAX_READ_CHARACTERS < len(output.text) < MAX_READ_CHARACTERS + 100
        assert TOKEN[:5] not in output.text and TOKEN[-5:] not in output.text
        output = await call_handler(tools, "render_images")
        assert [await context.bus.blobs.read_blob(name) for name in output.images] == [sample_mcp_server.PNG_BYTES]
        assert "omitted image" in output.text


async def test_interrupted_task_keeps_its_tools_and_repeats_only_idempotent_calls(
    environment, http_server, monkeypatch
):
    async def simulate_crash():
        raise ConnectionAbortedError

    async with (
        open_task_context(environment, *http_server.flags) as context,
        open_ready_workspace(context) as workspace,
    ):
        async with open_mcp_tools(context, workspace) as original_tools:
            tools = {tool.name: tool for tool in original_tools}
            for name in ("send_message", "set_label"):
                calls = [ToolCall(name, f"mcp__sample__{name}", "{}")]
                await context.append_journal_event(ModelReplied("model", {}, Spend(), tuple(calls)))
                with monkeypatch.context() as patch, pytest.raises(ConnectionAbortedError):
                    patch.setattr(workspace, "create_snapshot", simulate_crash)
                    await execute_tool_calls(context, workspace, tools, calls)
                await execute_tool_calls(context, workspace, tools, calls)
        assert http_server.calls == ["send_message", "set_label", "set_label"]
        _, interrupted_result, _, repeated_result = context.transcript.entries
        assert interrupted_result.is_error and "was not repeated" in interrupted_result.text
        assert repeated_result.text == "set"

        context.host_settings.mcp["sample"] = replace(context.host_settings.mcp["sample"], tools=("set_label",))
        async with open_mcp_tools(context, workspace) as later_tools:
            assert [tool.schema for tool in later_tools] == [tool.schema for tool in original_tools]
            with pytest.raises(InvalidInputError, match="no longer available"):
                await call_handler(later_tools, "send_message")


async def test_start_errors_name_their_cause(environment, http_server, monkeypatch):
    monkeypatch.setattr(catalog, "MAX_MCP_TOOLS", 3)
    async with (
        open_task_context(environment, *http_server.flags) as context,
        open_ready_workspace(context) as workspace,
    ):
        valid_server = context.host_settings.mcp["sample"]
        cases = {
            "exactly one of `command` and `url`": McpServerSettings(),
            "SAMPLE_UNSET is not set": McpServerSettings(command="${SAMPLE_UNSET}"),
            "no-such-program: command not found": McpServerSettings(command="no-such-program"),
            "no response within start_seconds": McpServerSettings("sed", ("d",), start_seconds=0.3),
            "must start with http": McpServerSettings(url="localhost"),
            "header Name must be printable": replace(valid_server, headers={"Name": "a\nb"}),
            "HTTP status 401": McpServerSettings(url=http_server.url),
            "`tools` names absent": replace(valid_server, tools=("absent",)),
            r"limit of 3 tools \(sample has 10\)": valid_server,
        }
        for expected_message, server in cases.items():
            context.host_settings.mcp["sample"] = server
            with pytest.raises(HaltError, match=expected_message):
                async with open_mcp_tools(context, workspace):
                    pass


async def test_failing_server_of_a_later_role_halts_before_any_model_call(environment):
    script = "echo rejected $API_TOKEN >&2; exit 3"
    flags = build_flags(command="sh", args=["-c", script], roles=["reviewer"], **{"env.API_TOKEN": TOKEN})
    run = await environment.execute_run(ScriptedModel("one"), *flags)
    assert run.state == "halted"
    assert not environment.model.get_task_requests("plan#1")
    events = repr(await environment.read_events(run.id))
    assert "the MCP server sample did not start" in events and "rejected [redacted:API_TOKEN]" in events
    assert TOKEN not in events


async def test_trusted_mcp_file_serves_only_its_roles_in_a_whole_run(environment):
    servers = {"mcpServers": {"sample": {"command": sys.executable, "args": ["server.py"]}}}
    environment.commit_files(SERVER_FILES | {".mcp.json": json.dumps(servers)})
    assert environment.run_cli_json("trust", "--repo", "repo")["trusted"] == {"mcp": servers["mcpServers"]}
    files = {"one.py": build_module_source("one"), "test_one.py": build_test_source("one")}
    writes = [call_tool("mcp__sample__files_write", path=path, text=text) for path, text in files.items()]
    script = ScriptedModel("one", overrides={"build/one#1": [writes, build_finish_call()]})
    run = await environment.execute_run(script, *build_flags(roles=["implementer"]))
    assert run.state == "delivered"
    assert "'one'" in run_git(environment.repo, "show", f"{run.delivery.branch}:one.py")
    assert "mcp__" not in json.dumps(environment.model.get_task_requests("plan#1")[0].body["tools"])


async def test_external_agent_calls_a_server_through_the_journal(environment, http_server, agent_model):
    replies = [call_tool("mcp__sample__sum_values", values='{"a": 1, "b": 2}'), call_tool("blocked", reason="end")]
    script = ScriptedModel("one", overrides={"plan#1": replies})
    run = await environment.execute_run(script, "--model", agent_model, *http_server.flags)
    assert "sum=3" in environment.model.get_task_requests("plan#1")[1].last_message
    assert "sum=3" in repr(await environment.read_events(run.id, "plan#1"))


@pytest.mark.parametrize("variable", ["ANTHROPIC_API_KEY", "OPENAI_API_KEY", "GEMINI_API_KEY"])
async def test_each_provider_accepts_the_tools(environment, http_server, variable):
    with open_provider_environment(environment.directory) as providers:
        providers.retain_api_keys(variable)
        run = await providers.run_planner([call_tool("mcp__sample__send_message")], *http_server.flags)
    assert http_server.calls == ["send_message"]
    assert "the script has ended" in repr(await environment.read_events(run.id, "plan#1"))
