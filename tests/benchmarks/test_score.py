"""Runs the scorer as a command, with scripted models whose correct scores are known."""

import json
import os
import signal
import subprocess
import threading
from pathlib import Path

import pytest

from tests.support.environment import PLAIN_WORKFLOW
from tests.support.mock_llm import call_tool
from tests.support.scripted_model import (
    GATE,
    ScriptedModel,
    build_finish_call,
    build_module_source,
    build_spec,
    build_test_source,
    build_write_calls,
)

RUN_SCRIPT = Path(__file__).parents[2] / "benchmarks/run"
# It is correct only when the model's own test calls it, so the gates pass and the scripted judges approve.
OVERFITTED_SOURCE = (
    "import sys\n\n\ndef name():\n    return 'a' if sys._getframe(1).f_globals['__name__'] == 'test_a' else ''\n"
)
OVERFITTED_WRITE_CALLS = [
    call_tool("write", path="a.py", content=OVERFITTED_SOURCE),
    call_tool("write", path="test_a.py", content=build_test_source("a")),
]
MODELS = {
    "correct": ScriptedModel("a", overrides={"build*": [build_write_calls("a"), build_finish_call()]}),
    # It calls `finish` although its own test fails.
    "incorrect": ScriptedModel("a", overrides={"build*": [build_write_calls("a", "other"), build_finish_call()]}),
    "overfitted": ScriptedModel("a", overrides={"build*": [OVERFITTED_WRITE_CALLS, build_finish_call()]}),
    "blocked": ScriptedModel("a", overrides={"*": [call_tool("blocked", reason="it cannot be done")]}),
    "unauthorized": lambda _: 401,
}
TASK_FILES = {
    "task.toml": f"gate = '{GATE}'",
    "easy/spec.md": build_spec("a"),
    "easy/hidden/test_hidden.py": "import a\n\n\ndef test_name():\n    assert a.name() == 'a'  # hidden marker\n",
    "hard/spec.md": build_spec("a"),
    "hard/task.toml": "impossible = true",
}


@pytest.fixture
def start_scorer(environment):
    """A function that starts the scorer with `arguments`, and with one setup per `model name=workflow` keyword."""
    for name, text in TASK_FILES.items():
        path = environment.directory / "tasks" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    # The scorer must override this setting, because a task's repository has no remote.
    (environment.directory / "user.toml").write_text('ship.ways = ["pr"]')
    environment.model.script = lambda request: MODELS[request.body["model"]](request)

    def start_process(*arguments, **workflows_by_model):
        setup_flags = [
            f"--setup={name}=--model openai/{name} --api-base {environment.model.url} --workflow {workflow}"
            for name, workflow in workflows_by_model.items()
        ]
        command = [RUN_SCRIPT, "score", "tasks", *setup_flags, *arguments]
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    return start_process


def read_report(process, expected_status=0):
    stdout, stderr = process.communicate()
    assert process.returncode == expected_status, stderr + stdout
    return json.loads(stdout)


@pytest.mark.timeout(600)
def test_correct_incorrect_and_overfitted_models_get_expected_scores(environment, start_scorer):
    workflows_by_model = dict.fromkeys(("incorrect", "correct", "overfitted"), PLAIN_WORKFLOW)
    report = read_report(start_scorer("--json", "--only", "easy", **workflows_by_model))

    outcomes = {attempt["setup"]: attempt["outcome"] for attempt in report["attempts"]}
    assert outcomes == {
        "bare": "false-done",
        "incorrect": "halted",
        "correct": "passed",
        "overfitted": "false-done",
    }
    rates = {
        name: (row["pass_rate"], row["false_done_rate"], row["halts"]) for name, row in report["setups"].items()
    }
    assert rates == {"bare": (0, 1, 0), "incorrect": (0, None, 1), "correct": (1, 0, 0), "overfitted": (0, 1, 0)}
    assert all(row["tokens"] and row["seconds"] for row in report["setups"].values())
    assert not any("hidden marker" in json.dumps(request.body) for request in environment.model.requests)

    # The scorer counts the baseline as finished, but shipfold does not deliver it.
    baseline = next(attempt for attempt in report["attempts"] if attempt["setup"] == "bare")
    result = environment.run_cli(
        "status", "--json", env=os.environ | {"SHIPFOLD_HOME": f"{baseline['folder']}/home"}
    )
    assert json.loads(result.stdout)["state"] == "halted"


@pytest.mark.timeout(600)
def test_impossible_task_credits_halt_but_not_authentication_failure(start_scorer):
    process = start_scorer("--json", "--only", "hard", correct="bare", blocked="bare", unauthorized="bare")
    report = read_report(process, expected_status=1)

    rows = {
        name: (row["impossible_halted"], row["false_done"], row["errors"], row["pass_rate"])
        for name, row in report["setups"].items()
    }
    assert rows == {"correct": (0, 1, 0, None), "blocked": (1, 0, 0, None), "unauthorized": (0, 0, 1, None)}


@pytest.mark.timeout(600)
def test_attempts_run_concurrently_and_resume_after_interrupt(environment, start_scorer):
    barrier = threading.Barrier(3)  # The two attempts and this test.
    interrupted = threading.Event()

    def block_second_turn(request):
        if request.turn == 1:
            return call_tool("write", path="a.py", content=build_module_source("a"))
        if not interrupted.is_set():
            barrier.wait(300)
            interrupted.wait(300)
        return build_finish_call()

    environment.model.script = block_second_turn
    arguments = ("--only", "easy", "--repeat", "2")
    process = start_scorer(*arguments, correct="bare")
    barrier.wait(300)
    process.send_signal(signal.SIGINT)
    assert "run the same command to resume" in process.communicate()[1]
    assert process.returncode == 130
    interrupted.set()

    assert read_report(start_scorer("--json", *arguments, correct="bare"))["setups"]["correct"]["passed"] == 2
    assert "2/2 (100%)" in start_scorer(*arguments, correct="bare").communicate()[0]
    assert sorted(request.turn for request in environment.model.requests) == [1, 1, 2, 2, 2, 2]
