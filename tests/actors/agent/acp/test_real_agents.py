"""Runs with real agents from npm, each configured to call the mock provider APIs."""

import json
import os
import re
import shutil

import pytest

from shipfold.actors.sandbox.agent_presets import AGENT_PRESETS
from tests.support.environment import run_git
from tests.support.mock_llm import MockRequest, call_tool
from tests.support.mock_providers.protocol import extract_text
from tests.support.mock_providers.server import API_KEYS
from tests.support.scripted_model import ScriptedModel, build_module_source, build_test_source

AGENTS_REQUIRED_IN_CI = ("gemini",)


def build_agent_config(agent_name, base_url):
    """Return the files in the user's home directory and the variables that direct the agent to `base_url`."""
    root_url = base_url.removesuffix("/v1")
    match agent_name:
        case "gemini":
            settings = {
                "security": {"auth": {"selectedType": "gemini-api-key"}},
                "model": {"name": "gemini-4-hydrogen"},
                "privacy": {"usageStatisticsEnabled": False},
                "general": {"enableAutoUpdate": False},
            }
            variables = {"GOOGLE_GEMINI_BASE_URL": root_url, "GEMINI_API_KEY": API_KEYS["GEMINI_API_KEY"]}
            return {".gemini/settings.json": json.dumps(settings)}, variables
        case "claude":
            env = {
                "ANTHROPIC_BASE_URL": root_url,
                "ANTHROPIC_AUTH_TOKEN": API_KEYS["ANTHROPIC_API_KEY"],
                "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            }
            return {".claude/settings.json": json.dumps({"env": env, "model": "claude-sonnet-5-5"})}, {}
        case "codex":
            config_text = (
                'model = "mock"\nmodel_provider = "mock"\nweb_search = "disabled"\nanalytics.enabled = false\n'
                "features.plugins = false\n"
                f'[model_providers.mock]\nname = "mock"\nbase_url = "{base_url}"\nenv_key = "OPENAI_API_KEY"\n'
            )
            return {".codex/config.toml": config_text}, {"OPENAI_API_KEY": API_KEYS["OPENAI_API_KEY"]}
    provider = {"npm": "@ai-sdk/openai-compatible", "options": {"baseURL": base_url}, "models": {"mock": {}}}
    files = {
        ".config/opencode/opencode.json": json.dumps({"model": "mock/mock", "provider": {"mock": provider}}),
        ".local/share/opencode/auth.json": json.dumps(
            {"mock": {"type": "api", "key": API_KEYS["OPENAI_API_KEY"]}}
        ),
    }
    return files, {"OPENCODE_DISABLE_MODELS_FETCH": "true"}


def translate_agent_request(script, request):
    """Return the reply of `script` to an agent's `request`, which has extra messages and different tool names."""
    tools = {tool["function"]["name"]: tool["function"] for tool in request.body["tools"]}
    messages = request.body["messages"]
    finish_name = next((name for name in tools if name.endswith("finish")), None)
    if not finish_name or "The task is over" in json.dumps(messages[-3:]):
        return "Done."
    prompt_index = next(
        index for index, message in enumerate(messages) if "# Your task" in extract_text(message["content"])
    )
    body = {
        "messages": [{"role": "system"}, *messages[prompt_index:]],
        "tools": [{"function": tools[finish_name] | {"name": "finish"}}],
    }
    call = script(MockRequest(body))
    if call["name"] == "finish":
        return call | {"name": finish_name}
    shell_name = next(name for name in tools if re.fullmatch("(?i)bash|run_shell_command|exec_command", name))
    command = json.loads(call["arguments"])["command"]
    parameters = tools[shell_name]["parameters"]["properties"]
    return call_tool(
        shell_name, **{key: command for key in ("command", "cmd", "description") if key in parameters}
    )


@pytest.mark.parametrize("agent_name", AGENT_PRESETS)
async def test_real_agent_implements_and_reviews(provider_environment, agent_name, monkeypatch):
    if not shutil.which(AGENT_PRESETS[agent_name].agent.command.split()[0]):
        if agent_name in AGENTS_REQUIRED_IN_CI and os.environ.get("CI"):
            pytest.fail(f"{agent_name} is not installed")
        pytest.skip(f"{agent_name} is not installed")
    server = provider_environment.model
    user_home = provider_environment.directory / "user"
    files, variables = build_agent_config(agent_name, server.url)
    for path, text in files.items():
        (user_home / path).parent.mkdir(parents=True, exist_ok=True)
        (user_home / path).write_text(text)
    for variable, value in (variables | {"HOME": str(user_home)}).items():
        monkeypatch.setenv(variable, value)

    command = (
        f"cat > one.py <<'END'\n{build_module_source('one')}END\n"
        f"cat > test_one.py <<'END'\n{build_test_source('one')}END"
    )
    agent_script = ScriptedModel("one", overrides={"build/*": [call_tool("run", command=command), None]})
    model_script = ScriptedModel("one")

    def route_request(request):
        if request.model == "gpt-4.1":
            return model_script(request)
        return translate_agent_request(agent_script, request)

    route_request.names = agent_script.names
    arguments = ["--model", "openai/gpt-4.1", "--set", f"agents.{agent_name}.env={list(variables)}"]
    for role in ("implementer", "reviewer"):
        arguments += ["--set", f"models.{role}=agent:{agent_name}"]
    run = await provider_environment.execute_run(route_request, *arguments)
    assert run.state == "delivered", (run.stop_event.reason, server.validation_errors)
    delivered_paths = run_git(provider_environment.repo, "ls-tree", "--name-only", run.delivery.branch).split()
    assert delivered_paths == ["one.py", "test_one.py"]
    events = await provider_environment.read_events(run.id, "build/one#1")
    call_names = [call.name for event in events if event.type == "model.replied" for call in event.tool_calls]
    assert call_names == ["agent_execute", "finish"]
