"""A test environment with an API key for each provider, whose model calls all go to a MockProviderServer."""

import os
from contextlib import contextmanager
from dataclasses import dataclass
from unittest.mock import patch

from tests.support.environment import Environment
from tests.support.mock_llm import call_tool, serve_in_thread
from tests.support.mock_providers.server import API_KEYS, MockProviderServer
from tests.support.scripted_model import ScriptedModel

STOP_REASON = "the script has ended"
STOP_CALL = call_tool("blocked", reason=STOP_REASON)


@dataclass
class ProviderEnvironment(Environment):
    def prepare_run_arguments(self, *args, **options):
        """Return the arguments without `--model` and `--api-base`, so that the API keys select the models."""
        arguments = super().prepare_run_arguments(*args, **options)
        return arguments[: arguments.index("--model")]

    def retain_api_keys(self, *variables):
        """Unset the API keys that are not in `variables`."""
        for variable in API_KEYS.keys() - set(variables):
            del os.environ[variable]

    async def run_planner(self, replies, *arguments):
        """Execute a run whose first task gets `replies`: a script, or one reply per request and then STOP_CALL."""
        script = replies if callable(replies) else build_sequence_script(replies, STOP_CALL)
        return await self.execute_run(ScriptedModel("one", overrides={"plan#1": script}), *arguments)


@contextmanager
def open_provider_environment(directory):
    with serve_in_thread(MockProviderServer()) as server, patch.dict(os.environ, server.build_environment()):
        yield ProviderEnvironment(directory, server)


def build_sequence_script(replies, default_reply):
    """Return a script that gives the next of `replies` to each request or retry, then `default_reply`."""
    remaining_replies = iter(replies)
    return lambda _: next(remaining_replies, default_reply)


def build_long_task_script(turn_count, line_count=60):
    """Return a script whose turns each print `line_count` unique lines. Every tenth also makes 12 searches."""
    turn_numbers = iter(range(1, turn_count))

    def build_reply(request):
        if "nearly full" in request.last_message:
            return f"Notes after {request.turn} turns."
        turn_number = next(turn_numbers, None)
        if turn_number is None:
            return STOP_CALL
        calls = [call_tool("run", command=f"seq -f 'turn {turn_number} prints the line %g of many' {line_count}")]
        if turn_number % 10 == 0:
            calls += [call_tool("search", pattern=f"word{turn_number}x{index}") for index in range(12)]
        return calls

    return build_reply
