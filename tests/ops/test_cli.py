"""The commands, run as subprocesses."""

import json
import signal
import subprocess
import sys
import threading

import anyio
import nats
import psutil
import pytest

from tests.support.environment import MODEL, run_git
from tests.support.scripted_model import GATE, ScriptedModel, build_spec
from tests.support.workflow_model import WorkflowModel


def list_event_types(environment, *arguments):
    return [json.loads(line)["type"] for line in environment.run_cli("events", *arguments).stdout.splitlines()]


def create_model_that_hangs_once(task_id, turn):
    """Return a model that does not reply to its first request for `turn`, and an event set on that request."""
    request_received = threading.Event()

    def hang_once(request):
        if request.turn == turn and not request_received.is_set():
            request_received.set()
            threading.Event().wait(200)

    return ScriptedModel("one", overrides={task_id: hang_once}), request_received


def test_help_does_not_import_command_implementations():
    command = [sys.executable, "-X", "importtime", "-m", "shipfold", "--help"]
    import_log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    module_names = {line.rpartition("|")[2].strip() for line in import_log.splitlines()}
    assert "shipfold.ops.command_options" in module_names
    assert module_names.isdisjoint(
        {"anyio", "jinja2", "msgspec", "nats", "rich", "shipfold.actors", "shipfold.projections"}
    )


def test_demo_delivers_after_failed_gate_and_finding(environment):
    result = environment.run_cli("demo", "--dir", "repo", "--json")
    status = json.loads(result.stdout)
    assert (result.returncode, status["state"]) == (0, "delivered")
    assert environment.list_branches() == [status["branch"]]
    assert set(status["rounds"]) == {"gate/shares", "review/command"}
    assert "recorded" in result.stderr
    assert "written by a model" in result.stderr
    run_git(environment.repo, "switch", "-q", status["branch"])
    program_output = subprocess.check_output(
        [sys.executable, "-m", "billsplit", "1", "x", "y", "x"], cwd=environment.repo, text=True
    )
    assert program_output == "x 0.34\ny 0.33\nx 0.33\n"

    assert environment.run_cli_json("status", status["run"][:3]) == status
    (entry,) = environment.run_cli_json("list")
    assert (entry["run"], entry["state"]) == (status["run"], "delivered")
    event_types = list_event_types(environment)
    assert (event_types[0], event_types[-1]) == ("run.started", "run.delivered")
    assert "+def split(total, people):" in environment.run_cli("diff").stdout


@pytest.mark.parametrize(
    ("arguments", "files", "expected_message"),
    [
        (["missing.md"], {}, "missing.md"),
        (["-m", "x"], {"repo/file.txt": ""}, "not a git repository"),
        (["-m", "x"], {"user.toml": "budgte = 3"}, "budgte is not a setting; did you mean budget?"),
        (["-m", "x"], {}, "no model is usable"),
        (["-m", "x", "--budget", "-1"], {}, "budget"),
        (["-m", "x", "--workflow", "nope"], {}, "unknown workflow nope"),
    ],
)
def test_invalid_input_prints_single_line_and_exits_with_status_2(environment, arguments, files, expected_message):
    for path, text in files.items():
        (environment.directory / path).parent.mkdir(exist_ok=True)
        (environment.directory / path).write_text(text)
    result = environment.run_cli("run", *arguments, "--repo", "repo")
    assert (result.returncode, len(result.stderr.splitlines())) == (2, 1)
    assert expected_message in result.stderr


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_interrupted_run_resumes_from_last_turn(environment, signal_number):
    model, request_received = create_model_that_hangs_once("build/one#1", 2)
    with environment.start_cli("run", *environment.prepare_run_arguments(model)) as process:
        assert request_received.wait(120)
        process.send_signal(signal_number)
        _, stderr = process.communicate()
    if signal_number == signal.SIGINT:
        assert process.returncode == 130
        assert "shipfold resume" in stderr
    assert len(environment.run_cli_json("status")["unserved"]) == 5
    assert environment.run_cli_json("resume")["state"] == "delivered"
    assert [request.turn for request in environment.model.get_task_requests("build/one#1")] == [1, 2, 2]


def test_cancel_stops_run_in_another_process(environment):
    model, request_received = create_model_that_hangs_once("plan#1", 1)
    with environment.start_cli("run", *environment.prepare_run_arguments(model), "--json") as process:
        assert request_received.wait(120)
        run_id = environment.run_cli_json("status")["run"]
        assert environment.run_cli_json("cancel", run_id)["state"] == "cancelled"
        stdout, _ = process.communicate()
    assert (process.returncode, json.loads(stdout)["state"]) == (3, "cancelled")
    # Only the task's journal records the interrupted call.
    assert environment.run_cli_json("list")[0]["spend"]["calls"] == 1


async def test_up_restarts_killed_actor_and_serves_any_nats_client(environment):
    submission = environment.run_cli_json("submit", *environment.prepare_run_arguments(WorkflowModel("one")))
    assert len(submission["unserved"]) == 5
    supervisor = environment.run_cli_json("up", "--api-base", environment.model.url)
    try:
        actors = psutil.Process(supervisor["pid"]).children()
        assert len(actors) == 5
        conflict = environment.run_cli_json("up", "--pool", "other", expected_status=2)
        assert "`shipfold down` first" in conflict["error"]
        next(actor for actor in actors if "reviewer" in actor.cmdline()).kill()

        client = await nats.connect(supervisor["url"])
        rejections = await client.subscribe("project.rejected")
        request = {
            "id": "external",
            "repo": str(environment.directory / "other"),
            "spec": build_spec("one"),
            "gates": [GATE],
            "model": MODEL,
        }
        for body in (request, request, request | {"id": "invalid", "api_base": "http://127.0.0.1:1"}):
            await client.request("project.requested", json.dumps(body).encode(), timeout=10)
        assert "api_base" in json.loads((await rejections.next_msg(30)).data)["reason"]
        await client.close()

        with anyio.fail_after(60):
            while len(environment.run_cli_json("list")) < 2:
                await anyio.lowlevel.checkpoint()
        for run_id in (submission["run"], "external"):
            assert list_event_types(environment, run_id, "--follow")[-1] == "run.delivered"
        assert len(environment.run_cli_json("list")) == 2
        actors = psutil.Process(supervisor["pid"]).children()
    finally:
        assert environment.run_cli_json("down") == {"stopped": True}
    _, surviving_actors = psutil.wait_procs(actors, 10)
    assert not surviving_actors
