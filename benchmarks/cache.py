"""Measures the share of a 50-turn task's input tokens that each provider's prompt cache would serve."""

import asyncio
import sys
from contextlib import redirect_stdout

from benchmarks.support.harness import create_parser, open_temporary_environment, report_and_exit
from tests.support.mock_providers.environment import build_long_task_script, open_provider_environment
from tests.support.mock_providers.server import MODELS_BY_API

TURN_COUNT = 50
TARGET_CACHED_SHARE = 0.9


async def measure_cache_usage(model):
    """Run one task on `model`, and return its input token count and the cached share of those tokens."""
    with (
        open_temporary_environment() as base_environment,
        open_provider_environment(base_environment.directory) as environment,
        redirect_stdout(sys.stderr),
    ):
        run = await environment.run_planner(build_long_task_script(TURN_COUNT), "--model", model)
        call_count = len(environment.model.requests)
        if call_count != TURN_COUNT:
            raise SystemExit(f"expected {TURN_COUNT} calls to {model}, got {call_count}: {run.stop_event.reason}")
        spend = run.spend
        return {"input_tokens": spend.input_tokens, "cached": round(spend.cached_tokens / spend.input_tokens, 4)}


def run_benchmark():
    options = create_parser(__doc__).parse_args()
    metrics = {api: asyncio.run(measure_cache_usage(model)) for api, model in MODELS_BY_API.items()}
    is_met = all(usage["cached"] >= TARGET_CACHED_SHARE for usage in metrics.values())
    report_and_exit(
        metrics, {f"at least {TARGET_CACHED_SHARE:.0%} of input is cached on every wire": is_met}, options.json
    )


if __name__ == "__main__":
    run_benchmark()
