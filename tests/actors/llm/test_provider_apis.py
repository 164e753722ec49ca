"""Each provider's requirements, tested through real litellm against mock APIs that validate every request."""

import base64
import json
from contextlib import aclosing

import httpx
import pytest

from shipfold.actors.agent.tools.base import ToolOutput
from shipfold.actors.agent.tools.builtin import BuiltinTools
from shipfold.ops import doctor
from tests.support.environment import PLAIN_WORKFLOW
from tests.support.mock_llm import call_tool
from tests.support.mock_providers.environment import STOP_CALL, STOP_REASON, build_long_task_script
from tests.support.mock_providers.protocol import SEARCH_ANSWER, SEARCH_SOURCE_URL
from tests.support.mock_providers.server import (
    API_KEYS,
    MODELS_BY_API,
    ClosedStream,
    ErrorResponse,
    StalledStream,
    TruncatedReply,
)
from tests.support.scripted_model import ScriptedModel

KEY_VARIABLES_BY_API = {
    "anthropic": "ANTHROPIC_API_KEY",
    "chat": "OPENAI_API_KEY",
    "responses": "OPENAI_API_KEY",
    "gemini": "GEMINI_API_KEY",
}

for_each_api = pytest.mark.parametrize("api_name", MODELS_BY_API)


@pytest.fixture
def server(provider_environment):
    return provider_environment.model


def call_search(pattern="x"):
    return call_tool("search", pattern=pattern)


def list_signed_flags(request):
    """Return, for each assistant message in `request`, whether it has the provider's signature."""
    return [message.get("is_signed") for message in request.body["messages"] if message["role"] == "assistant"]


@pytest.mark.parametrize("key_variable", API_KEYS)
async def test_single_api_key_completes_a_run(provider_environment, server, key_variable, capsys):
    provider_environment.retain_api_keys(key_variable)
    run = await provider_environment.execute_run(ScriptedModel("one"))
    assert (run.state, server.validation_errors) == ("delivered", [])
    planner_model = server.get_task_requests("plan#1")[0].model
    implementer_model = server.get_task_requests("build/one#1")[0].model
    stderr = capsys.readouterr().err
    assert planner_model != implementer_model
    assert planner_model in stderr
    assert implementer_model in stderr
    assert run.spend.usd > 0
    assert not run.spend.unpriced_call_count


async def test_reviewer_uses_a_different_provider_and_its_own_effort(provider_environment, server):
    provider_environment.retain_api_keys("ANTHROPIC_API_KEY", "GEMINI_API_KEY")
    effort_flags = ["--set", "effort.review=low", "--set", "effort.implementer=high"]
    await provider_environment.execute_run(ScriptedModel("one"), *effort_flags)
    build_request = server.get_task_requests("build/one#1")[0]
    review_request = server.get_task_requests("review/one#1")[0]
    assert build_request.api_name == "anthropic"
    assert build_request.raw_body["output_config"] == {"effort": "high"}
    assert review_request.api_name == "gemini"
    assert review_request.raw_body["generationConfig"]["thinkingConfig"]["thinkingLevel"] == "low"


@for_each_api
async def test_history_stays_valid_after_faults_and_a_resume(provider_environment, server, api_name):
    write_call = call_tool("write", path="partial.txt", content="cut")
    replies = [
        ["Searching.", call_search("a"), call_search("b")],
        ClosedStream(write_call),
        ErrorResponse(429),
        ErrorResponse(500),
        TruncatedReply(write_call),
        "",
        call_tool("no.such tool"),
        ErrorResponse("credit"),
        call_tool("run", command="ls partial.txt"),
    ]
    run = await provider_environment.run_planner(replies, "--model", MODELS_BY_API[api_name])
    assert run.state == "halted"
    assert KEY_VARIABLES_BY_API[api_name] in run.stop_event.reason
    assert len(server.requests) == 8, "a credit error must not be retried"
    assert "Send less" in server.requests[5].last_message

    run = await provider_environment.resume_run()
    last_request = server.requests[-1]
    assert STOP_REASON in run.stop_event.reason
    assert server.validation_errors == []
    assert "No such file" in last_request.last_message, "the calls of an incomplete reply must not be executed"
    if api_name != "chat":
        signed_flags = list_signed_flags(last_request)
        assert signed_flags[0]
        assert signed_flags[-1]


@for_each_api
async def test_invalid_api_key_halts_without_a_retry(provider_environment, server, api_name, monkeypatch):
    key_variable = KEY_VARIABLES_BY_API[api_name]
    monkeypatch.setenv(key_variable, "a-key-that-is-wrong")
    run = await provider_environment.run_planner([], "--model", MODELS_BY_API[api_name])
    assert server.validation_errors == ["key"]
    assert run.spend.usd == 0
    assert f"rejected the API key in {key_variable}" in run.stop_event.reason

    monkeypatch.setenv(key_variable, API_KEYS[key_variable] + "\r\n")
    assert STOP_REASON in (await provider_environment.resume_run()).stop_event.reason


@for_each_api
async def test_stalled_stream_times_out_and_is_billed(provider_environment, api_name):
    run = await provider_environment.run_planner(
        [StalledStream(call_search())], "--model", MODELS_BY_API[api_name], "--set", "silence_seconds=1"
    )
    events = await provider_environment.read_events(run.id, "plan#1")
    call_event = next(event for event in events if event.type == "model.called")
    failure_event = next(event for event in events if event.type == "model.failed")
    assert STOP_REASON in run.stop_event.reason
    assert "tools.returned" not in [event.type for event in events]
    assert failure_event.billed
    assert run.spend.usd > call_event.max_cost.usd > 0


@for_each_api
async def test_first_overflow_compacts_and_second_halts(provider_environment, server, api_name):
    overflow = ErrorResponse("overflow")
    replies = [["I searched for a.", call_search("a")], overflow, call_search("b"), overflow]
    run = await provider_environment.run_planner(replies, "--model", MODELS_BY_API[api_name])
    compacted_request = server.requests[2]
    assert compacted_request.turn == 1
    assert "I searched for a." in compacted_request.prompt
    assert "does not fit" in run.stop_event.reason
    assert len(server.requests) == 4


@pytest.mark.parametrize("api_names", [list(MODELS_BY_API), list(reversed(MODELS_BY_API))])
async def test_each_provider_accepts_the_history_of_the_others(provider_environment, server, api_names):
    def reply_once_per_provider(request):
        if request.turn == 5:
            return STOP_CALL
        if request.api_name != api_names[request.turn - 1]:
            return ErrorResponse("credit")
        return ["Next.", call_search(request.api_name), call_search()]

    models = [MODELS_BY_API[api_name] for api_name in api_names]
    run = await provider_environment.run_planner(reply_once_per_provider, "--set", f"model={models}")
    assert STOP_REASON in run.stop_event.reason
    assert server.validation_errors == []
    assert {request.api_name for request in server.requests} == set(MODELS_BY_API)


async def test_rejected_history_is_resent_without_thinking_blocks(provider_environment, server):
    replies = [call_search("a"), ErrorResponse("invalid"), call_search("b")]
    run = await provider_environment.run_planner(replies, "--model", MODELS_BY_API["anthropic"])
    assert STOP_REASON in run.stop_event.reason
    assert server.validation_errors == []
    assert [list_signed_flags(request) for request in server.requests] == [[], [True], [False], [False, True]]


@pytest.mark.parametrize("api_name", ["anthropic", "gemini"])  # The benchmark also covers the two slower APIs.
async def test_cache_hit_rate_of_a_50_turn_task_is_at_least_90_percent(provider_environment, server, api_name):
    run = await provider_environment.run_planner(build_long_task_script(50), "--model", MODELS_BY_API[api_name])
    assert len(server.requests) == 50
    assert run.spend.cached_tokens / run.spend.input_tokens >= 0.9
    cached_tokens = [request.cached_tokens for request in server.requests[1:]]
    assert cached_tokens == [request.input_tokens for request in server.requests[:-1]]


@pytest.mark.parametrize(
    ("path", "body", "expected_error"),
    [
        ("/messages", {"max_tokens": 9, "messages": [{"role": "assistant", "content": "Hi"}]}, "end with a user"),
        ("/chat/completions", {"messages": [{"role": "user", "thinking_blocks": []}]}, "extra inputs"),
        ("/responses", {"input": [{"role": "user", "content": "Hi"}, {"type": "reasoning"}]}, "needs its id"),
    ],
)
def test_mock_api_rejects_an_invalid_request(server, path, body, expected_error):
    api_key = API_KEYS["ANTHROPIC_API_KEY" if path == "/messages" else "OPENAI_API_KEY"]
    response = httpx.post(server.url + path, json=body | {"model": "m"}, headers={"authorization": api_key})
    assert response.status_code == 400
    assert expected_error in response.text


@pytest.mark.parametrize("api_name", ["anthropic", "responses", "gemini"])
async def test_web_search_is_billed_and_only_in_web_stages(provider_environment, server, api_name):
    workflow_path = provider_environment.directory / "web.toml"
    workflow_path.write_text(PLAIN_WORKFLOW.read_text().replace("[stage.plan]\n", "[stage.plan]\nweb = true\n"))
    replies = [call_tool("web_search", query="What is the answer?")]
    model_flags = ["--model", MODELS_BY_API[api_name]]
    run = await provider_environment.run_planner(replies, *model_flags, "--workflow", str(workflow_path))
    last_request = server.requests[-1]
    assert SEARCH_ANSWER in last_request.last_message
    assert SEARCH_SOURCE_URL in last_request.last_message
    assert (last_request.turn, server.validation_errors) == (2, [])
    events = await provider_environment.read_events(run.id, "plan#1")
    search_reply = next(event for event in events if event.type == "model.replied" and event.is_auxiliary)
    assert run.spend.call_count == 3
    assert run.spend.usd > search_reply.spend.usd >= 0.01

    await provider_environment.run_planner(replies, *model_flags)
    assert "no tool called web_search" in server.requests[-1].last_message


@for_each_api
async def test_images_in_tool_results_are_sent_to_the_model(provider_environment, server, api_name, monkeypatch):
    image = b"\x89PNG\r\n\x1a\n" + bytes(range(40))

    async def return_image(self, _):
        return ToolOutput("A page.", (await self.context.bus.blobs.store_blob(image),))

    monkeypatch.setattr(BuiltinTools, "search_files", return_image)
    replies = [[call_search("a"), call_search("b")]]
    await provider_environment.run_planner(replies, "--model", MODELS_BY_API[api_name])
    assert server.validation_errors == []
    assert json.dumps(server.requests[-1].raw_body).count(base64.b64encode(image).decode()) == 2


async def test_doctor_validates_each_api_key_with_its_provider(provider_environment, monkeypatch):
    async def run_key_check():
        async with aclosing(doctor.run_checks(provider_environment.directory, {}, try_keys=True)) as results:
            return await anext(result async for result in results if result.check == "keys")

    assert (await run_key_check()).detail.count(" works") == 3
    for key_variable in ("GEMINI_API_KEY", "OPENAI_API_KEY", "ANTHROPIC_API_KEY"):
        monkeypatch.setenv(key_variable, "mistyped")
        result = await run_key_check()
        assert result.state == "problem"
        assert result.detail.endswith(f"rejected the key in {key_variable}")
