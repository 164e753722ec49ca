"""Retries, fallbacks, budgets, small context windows and models that make no progress."""

import itertools
import socket
import time

import pytest

from shipfold.events.limits import MAX_MODEL_ATTEMPTS
from tests.support.mock_llm import call_tool
from tests.support.mock_providers.environment import STOP_CALL, STOP_REASON, build_long_task_script
from tests.support.mock_providers.server import API_KEYS, MODELS_BY_API, ErrorResponse
from tests.support.scripted_model import ScriptedModel

CLAUDE_MODEL = MODELS_BY_API["anthropic"]
GEMINI_MODEL = MODELS_BY_API["gemini"]
FALLBACK_FLAGS = ("--set", f"model={[CLAUDE_MODEL, GEMINI_MODEL]}")
SEARCH_CALL = call_tool("search", pattern="x")


@pytest.fixture
def server(provider_environment):
    return provider_environment.model


@pytest.mark.parametrize(
    ("reply", "expected_reason"),
    [
        ("All done.", "called no tool"),
        (SEARCH_CALL, "only repeated earlier calls"),
        ({"name": "finish", "arguments": '{"summary": '}, "malformed tool calls"),
        ({"name": "search", "arguments": "[1]"}, "malformed tool calls"),
    ],
)
async def test_model_without_progress_is_restarted_then_halted(
    provider_environment, server, reply, expected_reason
):
    run = await provider_environment.run_planner(lambda _: reply, "--model", CLAUDE_MODEL)
    assert run.state == "halted"
    assert expected_reason in run.stop_event.reason
    assert "too weak" in run.stop_event.reason
    assert run.spend.call_count == len(server.requests) <= 14
    assert server.validation_errors == []
    assert "made no progress" in server.requests[-1].prompt


async def test_outage_is_retried_up_to_the_limit_at_no_cost(provider_environment, server):
    run = await provider_environment.run_planner(lambda _: 529, "--model", CLAUDE_MODEL)
    assert len(server.requests) == MAX_MODEL_ATTEMPTS
    assert "Overloaded" in run.stop_event.reason
    assert run.spend.usd == 0


@pytest.mark.parametrize("model", [CLAUDE_MODEL, GEMINI_MODEL])
async def test_retry_waits_for_the_providers_delay(provider_environment, model):
    request_times = []

    def build_reply(_):
        request_times.append(time.monotonic())
        return ErrorResponse(429, retry_after_seconds=1.6) if len(request_times) == 1 else STOP_CALL

    await provider_environment.run_planner(build_reply, "--model", model)
    assert request_times[1] - request_times[0] >= 1.6


async def test_long_cooldown_moves_every_task_to_the_fallback(provider_environment, server):
    def rate_limit_anthropic(request):
        return ErrorResponse(429, retry_after_seconds=600) if request.api_name == "anthropic" else None

    script = ScriptedModel("one", overrides={"*": rate_limit_anthropic})
    run = await provider_environment.execute_run(script, *FALLBACK_FLAGS)
    assert run.state == "delivered"
    assert [request.api_name for request in server.requests].count("anthropic") == 1


async def test_conversation_continues_with_the_fallback_that_replied(provider_environment, server):
    await provider_environment.run_planner([500, 500, 500, SEARCH_CALL], *FALLBACK_FLAGS)
    assert [request.api_name for request in server.requests] == ["anthropic"] * 3 + ["gemini"] * 2


async def test_unreachable_server_halts_after_three_attempts(provider_environment):
    with socket.socket() as non_listening_socket:
        non_listening_socket.bind(("127.0.0.1", 0))
        base_url = f"http://127.0.0.1:{non_listening_socket.getsockname()[1]}/v1"
        run = await provider_environment.run_planner([], "--model", "local", "--api-base", base_url)
    assert "after 3 attempts" in run.stop_event.reason
    assert "cannot be reached" in run.stop_event.reason


async def test_parallel_tasks_share_the_budget_across_a_resume(provider_environment, server):
    call_counter = itertools.count()

    def build_long_reply(_):
        return ["word " * 6000, call_tool("search", pattern=f"x{next(call_counter)}")]

    def compute_billed_usd():
        """Return the cost of the server's token counts at the model's list prices."""
        usd = 0
        for request in server.requests:
            usd += (request.input_tokens - request.cached_tokens) * 2e-6 + request.cached_tokens * 1e-7
            if "build" in request.task_id:
                usd += 7500 * 1e-5
        return usd

    script = ScriptedModel("one", "two", "three", overrides={"build/*": build_long_reply})
    initial_run = await provider_environment.execute_run(script, "--model", CLAUDE_MODEL, "--budget", "1.2")
    assert "--budget" in initial_run.halt.resume_flags
    assert len(server.list_task_ids()) > 2
    assert 0.4 < initial_run.spend.usd <= 1.2
    assert compute_billed_usd() <= initial_run.spend.usd

    initial_request_count = len(server.requests)
    resumed_run = await provider_environment.resume_run("budget=2.4")
    assert resumed_run.state == "halted"
    assert len(server.requests) > initial_request_count
    assert initial_run.spend.usd < resumed_run.spend.usd <= 2.4
    assert compute_billed_usd() <= resumed_run.spend.usd


async def test_unpriced_model_is_limited_by_the_token_budget(provider_environment):
    script = build_long_task_script(99)
    run = await provider_environment.run_planner(script, "--model", "openai/unlisted", "--set", "tokens=70000")
    assert "tokens is exhausted" in run.stop_event.reason
    assert 0 < run.spend.tokens <= 70_000
    assert run.spend.formatted_cost == "unknown cost"


async def test_endpoint_setting_overrides_url_key_and_prices(provider_environment, server, monkeypatch):
    monkeypatch.setenv("LOCAL_API_KEY", API_KEYS["OPENAI_API_KEY"])
    monkeypatch.delenv("OPENAI_BASE_URL")
    endpoint_setting = f'endpoints.local={{api_base="{server.url}", prices=[10, 0]}}'
    await provider_environment.run_planner([], "--model", "local", "--set", endpoint_setting)
    assert server.validation_errors == ["key"], "OPENAI_API_KEY must not be sent to another server"

    run = await provider_environment.resume_run("endpoints.local.key=LOCAL_API_KEY")
    assert run.spend.usd == pytest.approx(server.requests[0].input_tokens * 10e-6)


@pytest.mark.parametrize(
    "get_responses",
    [
        {"/v1/models": {"data": [{"id": "small", "max_model_len": 8192}]}},
        {"/v1/models": {"data": [{"id": "any.gguf", "owned_by": "llamacpp", "meta": {"n_ctx": 8192}}]}},
        {
            "/v1/models": {"data": [{"id": "small:latest", "owned_by": "library"}]},
            "/api/ps": {"models": [{"name": "small:latest", "context_length": 8192}]},
        },
    ],
    ids=["vllm", "llama.cpp", "ollama"],
)
async def test_long_task_is_compacted_to_fit_a_small_window(provider_environment, server, get_responses):
    server.context_window = 8192
    server.get_responses = get_responses
    run = await provider_environment.run_planner(build_long_task_script(10, line_count=3000), "--model", "small")
    assert STOP_REASON in run.stop_event.reason
    assert server.validation_errors == []
    assert "Notes after" in server.requests[-1].prompt


async def test_prompt_larger_than_the_window_halts_run(provider_environment, server):
    server.context_window = 1024
    run = await provider_environment.run_planner([], "--model", "small")
    assert "does not fit the model's context window" in run.stop_event.reason
    assert server.validation_errors == ["overflow"]


async def test_model_id_with_a_url_is_rejected(provider_environment, server):
    run = await provider_environment.run_planner([], "--model", f"huggingface/{server.url}")
    assert "invalid model id" in run.stop_event.reason
    assert "--api-base" in run.stop_event.reason
    assert server.requests == server.validation_errors == []


async def test_model_setting_for_an_unknown_role_produces_a_notice(provider_environment):
    run = await provider_environment.run_planner(
        [], "--set", f"models.implementor={GEMINI_MODEL}", "--set", f"models.verify={GEMINI_MODEL}"
    )
    assert [notice.split()[0] for notice in run.start_event.notices] == ["models.implementor"]
