"""Measures an agent turn's time outside the litellm call, and compares it with mini-swe-agent on one endpoint."""

import json
import os
import shutil
import subprocess
import sys
from functools import partial
from importlib.metadata import version
from pathlib import Path
from statistics import mean, median

from benchmarks.support.harness import create_parser, open_temporary_environment, report_and_exit
from benchmarks.support.peer_environments import ensure_virtualenv
from tests.support import mock_llm
from tests.support.mock_llm import call_tool
from tests.support.scripted_model import ScriptedModel, build_finish_call, build_write_calls

PEER_REQUIREMENT = "mini-swe-agent==2.4.6"
MODEL = "openai/gpt-4.1"  # It has a known price, so both agents compute the cost of each call.
AGENT_SCRIPT = Path(__file__).with_name("turns") / "instrumented_agent.py"
FILE_COUNT = 200
SHORT_TURN_COUNT = 20
LONG_TURN_COUNT = 200
LITELLM_VARIABLES = {
    "LITELLM_OFFLINE_MODE": "true",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_MODE": "PRODUCTION",
}


def build_project_files():
    source = "".join(f"def step_{index}(value):\n    return value + {index}\n\n\n" for index in range(30))
    return {f"src/part{index % 10}/file{index}.py": source for index in range(FILE_COUNT)}


def build_shell_command(turn):
    """Return the command of `turn`. Of every four commands, two read, one edits and one creates a file."""
    path = f"src/part{turn % 10}/file{turn % FILE_COUNT}.py"
    commands = (
        f"head -40 {path}",
        f"grep -n 'def step_1' {path}",
        f"sed -i 's/value + 1$/value + {turn}/' {path}",
        f"echo 'N = {turn}' > src/new{turn}.py",
    )
    return commands[turn % len(commands)]


class NonStreamingHandler(mock_llm._ChatRequestHandler):
    """Extends the mock model with the non-streaming responses that mini-swe-agent requests, under /v1/whole/."""

    def do_POST(self):
        self.server.requests.clear()
        if not self.path.startswith("/v1/whole/"):
            return super().do_POST()
        request = mock_llm.MockRequest(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        delta_chunk, _, usage_chunk = mock_llm._build_chunks(request, self.server.script(request))
        choice = {"index": 0, "message": delta_chunk["choices"][0]["delta"], "finish_reason": "tool_calls"}
        response = usage_chunk | {
            "id": "reply",
            "object": "chat.completion",
            "model": request.body["model"],
            "choices": [choice],
        }
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(response).encode())


def run_instrumented_agent(environment, python, turn_count, *arguments):
    """Run AGENT_SCRIPT, and return the mean milliseconds per turn outside litellm and in total.

    A turn lasts from the start of one model call to the start of the next.
    """
    output_path = environment.directory / "calls.json"
    env = os.environ | LITELLM_VARIABLES | {"MSWEA_GLOBAL_CONFIG_DIR": str(environment.directory / "mini")}
    result = subprocess.run(
        [python, "-P", AGENT_SCRIPT, output_path, *arguments], env=env, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-2000:]
    calls = json.loads(output_path.read_text())[1 : turn_count + 2]  # The first turn is a warm-up.
    assert len(calls) == turn_count + 1
    start_times, durations = zip(*calls, strict=True)
    assert min(durations) > 0
    turn_seconds = (start_times[-1] - start_times[0]) / turn_count
    return {"outside_ms": 1000 * (turn_seconds - mean(durations[:-1])), "whole_ms": 1000 * turn_seconds}


def measure_shipfold(environment, turn_count):
    replies = [call_tool("run", command=build_shell_command(turn)) for turn in range(turn_count + 1)]
    replies += [build_write_calls("one"), build_finish_call()]
    run_arguments = environment.prepare_run_arguments(ScriptedModel("one", overrides={"build/*": replies}))
    arguments = ["shipfold", "run", *run_arguments, "--model", MODEL, "--set", "turns=999"]
    return run_instrumented_agent(environment, sys.executable, turn_count, *arguments)


def measure_mini_swe_agent(environment, turn_count, *, python, save_trajectory):
    commands = [*map(build_shell_command, range(turn_count + 1)), "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"]
    environment.model.script = lambda request: call_tool("bash", command=commands[request.turn - 1])
    work_directory = shutil.copytree(environment.repo, environment.directory / "copy")
    trajectory_path = environment.directory / "trajectory.json" if save_trajectory else ""
    arguments = ["mini", MODEL, f"{environment.model.url}/whole", work_directory, trajectory_path]
    return run_instrumented_agent(environment, python, turn_count, *arguments)


def run_measurement(measure_agent, turn_count):
    """Return the result of `measure_agent` in a new environment that contains the sample project."""
    with open_temporary_environment() as environment:
        environment.model.RequestHandlerClass = NonStreamingHandler
        environment.commit_files(build_project_files())
        return measure_agent(environment, turn_count)


def run_benchmark():
    parser = create_parser(__doc__)
    parser.add_argument("--repeats", type=int, default=3, help="number of repetitions; the median is reported")
    options = parser.parse_args()
    python = ensure_virtualenv(PEER_REQUIREMENT, f"litellm=={version('litellm')}")
    agents = {
        "shipfold": measure_shipfold,
        "mini_swe_agent": partial(measure_mini_swe_agent, python=python, save_trajectory=True),
        "mini_swe_agent_saving_nothing": partial(measure_mini_swe_agent, python=python, save_trajectory=False),
    }
    samples_by_name = {}
    for _ in range(options.repeats):
        for turn_count in (SHORT_TURN_COUNT, LONG_TURN_COUNT):
            for agent_name, measure_agent in agents.items():
                samples = samples_by_name.setdefault(f"{agent_name}_{turn_count}", [])
                samples.append(run_measurement(measure_agent, turn_count))
    metrics = {}
    for name, samples in samples_by_name.items():
        metrics[name] = {key: round(median(sample[key] for sample in samples), 2) for key in samples[0]}
    long_run_ms = metrics[f"shipfold_{LONG_TURN_COUNT}"]["outside_ms"]
    ratio = long_run_ms / metrics[f"mini_swe_agent_{LONG_TURN_COUNT}"]["outside_ms"]
    growth = long_run_ms / metrics[f"shipfold_{SHORT_TURN_COUNT}"]["outside_ms"]
    metrics |= {"ratio": round(ratio, 3), "growth": round(growth, 3), "peer": PEER_REQUIREMENT}
    targets = {
        f"half of mini-swe-agent's time outside litellm, over {LONG_TURN_COUNT} turns": ratio <= 0.5,
        f"flat from {SHORT_TURN_COUNT} turns to {LONG_TURN_COUNT}, within a quarter": growth <= 1.25,
    }
    report_and_exit(metrics, targets, options.json)


if __name__ == "__main__":
    run_benchmark()
