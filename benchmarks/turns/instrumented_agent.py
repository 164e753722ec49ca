"""instrumented_agent.py OUTPUT shipfold|mini ARGUMENTS...: runs an agent and times its litellm calls.

It runs under each agent's own interpreter, so an agent's package is imported only when that agent is selected.
"""

import atexit
import json
import sys
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter

import litellm
import litellm.cost_calculator  # mini-swe-agent uses this module without importing it.
lazy from minisweagent.agents.default import DefaultAgent
lazy from minisweagent.config import get_config_from_spec
lazy from minisweagent.environments.local import LocalEnvironment
lazy from minisweagent.models.litellm_model import LitellmModel

lazy from shipfold.ops import cli

BUILD_TASK_MARKER = "Your task: build"


@dataclass
class ModelCall:
    prompt: str
    start_time: float
    duration_seconds: float = 0.0


calls = []


def record_call_start(arguments):
    calls.append(ModelCall(str(arguments["messages"][1]["content"]), perf_counter()))


def record_call_end():
    calls[-1].duration_seconds = perf_counter() - calls[-1].start_time


def write_build_calls(output_path):
    """Write the start time and duration of each call of the build task to `output_path`, as JSON."""
    timings = [(call.start_time, call.duration_seconds) for call in calls if BUILD_TASK_MARKER in call.prompt]
    Path(output_path).write_text(json.dumps(timings))


def run_shipfold(*cli_arguments):
    """Run the CLI. A streamed call includes the time to assemble its chunks, as a `completion` call does."""
    original_acompletion = litellm.acompletion
    original_chunk_builder = litellm.stream_chunk_builder
    original_aclose = litellm.CustomStreamWrapper.aclose

    async def start_stream(**arguments):
        record_call_start(arguments)
        return await original_acompletion(**arguments)

    async def close_stream(stream):
        await original_aclose(stream)
        record_call_end()

    def assemble_chunks(*arguments, **options):
        start_time = perf_counter()
        response = original_chunk_builder(*arguments, **options)
        if sys._getframe(1).f_globals["__name__"].startswith("shipfold."):
            calls[-1].duration_seconds += perf_counter() - start_time
        return response

    litellm.acompletion = start_stream
    litellm.stream_chunk_builder = assemble_chunks
    litellm.CustomStreamWrapper.aclose = close_stream
    sys.argv[1:] = cli_arguments
    cli.main()


def run_mini_swe_agent(model, url, work_directory, trajectory_path):
    """Run with the settings of the `mini` command. A nonempty `trajectory_path` is rewritten after each step."""
    original_completion = litellm.completion

    def time_completion(**arguments):
        record_call_start(arguments)
        response = original_completion(**arguments)
        record_call_end()
        return response

    litellm.completion = time_completion
    config = get_config_from_spec("mini")
    model_config = config["model"] | {"model_name": model, "model_kwargs": {"api_base": url, "api_key": "none"}}
    templates = {name: text for name, text in config["agent"].items() if name.endswith("_template")}
    DefaultAgent(
        LitellmModel(**model_config),
        LocalEnvironment(**config["environment"], cwd=work_directory),
        **templates,
        cost_limit=0,
        output_path=trajectory_path or None,
    ).run(BUILD_TASK_MARKER)


if __name__ == "__main__":
    output_path, agent_name, *agent_arguments = sys.argv[1:]
    atexit.register(write_build_calls, output_path)
    run_agent = {"shipfold": run_shipfold, "mini": run_mini_swe_agent}[agent_name]
    run_agent(*agent_arguments)
