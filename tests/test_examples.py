"""Runs the unmodified examples against long-lived actors."""

import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import yaml

from shipfold.bus.server import EmbeddedServer
from shipfold.events.errors import InvalidInputError
from shipfold.events.project import ProjectRequested
from shipfold.events.value_objects import ROLES
from shipfold.ops import bootstrap
from shipfold.ops.paths import get_home_directory
from shipfold.ops.runs.create import build_start_event
from tests.support.environment import MODEL, PLAIN_WORKFLOW, run_git
from tests.support.prerequisites import require_program, skip_if_unavailable
from tests.support.scripted_model import GATE, ScriptedModel, build_spec

EXAMPLES_DIRECTORY = Path(__file__).parents[1] / "examples"
DELIVERED_RESULT = (0, "run.delivered feat/name-things")


@pytest.fixture
def run_client(environment):
    """Start the actors, and yield a function that runs a client command and returns its exit status and stdout."""
    # The examples specify no model, gate or workflow, so the host's settings apply.
    settings = {"model": MODEL, "api_base": environment.model.url, "gates": GATE, "workflow": str(PLAIN_WORKFLOW)}
    (environment.directory / "user.toml").write_text(
        "".join(f"{key} = '{value}'\n" for key, value in settings.items())
    )
    environment.model.script = ScriptedModel("a")
    client_source = (EXAMPLES_DIRECTORY / "request.py").read_text()
    environment.commit_files({"spec.md": build_spec("a"), ".github/request.py": client_source})
    server = EmbeddedServer(get_home_directory() / "nats")

    def run_command(*command, **variables):
        env = os.environ | {"NATS_URL": server.ensure_running()} | variables
        result = subprocess.run(
            command, cwd=environment.repo, env=env, capture_output=True, text=True, timeout=200
        )
        assert not result.stderr
        return result.returncode, result.stdout.strip()

    with environment.start_cli("actor", *ROLES) as worker:
        try:
            assert any("serving" in line for line in worker.stderr)
            yield run_command
        finally:
            worker.terminate()
            worker.communicate()


@pytest.fixture(params=["python", "javascript"])
def client_command(request):
    if request.param == "python":
        return sys.executable, EXAMPLES_DIRECTORY / "request.py"
    require_program("node")
    if not (EXAMPLES_DIRECTORY / "javascript/node_modules").exists():
        skip_if_unavailable("run `npm install` in examples/javascript")
    return "node", EXAMPLES_DIRECTORY / "javascript/request.js"


def test_client_reports_rejection_and_repeated_request_is_idempotent(environment, run_client, client_command):
    exit_status, output = run_client(*client_command, "one", "relative/path", "spec.md")
    assert exit_status == 1
    assert output.startswith("project.rejected")
    assert "absolute path" in output

    assert run_client(*client_command, "one", environment.repo, "spec.md") == DELIVERED_RESULT
    assert "feat/name-things" in environment.list_branches()
    request_count = len(environment.model.requests)
    assert run_client(*client_command, "one", environment.repo, "spec.md") == DELIVERED_RESULT
    assert len(environment.model.requests) == request_count

    events = environment.run_cli("events", "one").stdout
    output = subprocess.check_output(
        [sys.executable, EXAMPLES_DIRECTORY / "calls_by_stage.py"], input=events, text=True
    )
    assert json.loads(output) == Counter(request.stage for request in environment.model.requests)


def test_github_actions_step_builds_on_triggering_commit(environment, run_client):
    step = yaml.safe_load((EXAMPLES_DIRECTORY / "github-actions.yml").read_text())["jobs"]["request"]["steps"][-1]
    commit = run_git(environment.repo, "rev-parse", "HEAD")
    environment.commit_files({"later.txt": ""})
    variables = {
        "SPEC": "spec.md",
        "GITHUB_RUN_ID": "7",
        "GITHUB_SERVER_URL": environment.directory.as_uri(),
        "GITHUB_REPOSITORY": "repo",
        "GITHUB_SHA": commit,
    }

    assert run_client("bash", "-ec", step["run"], **variables) == DELIVERED_RESULT
    assert environment.run_cli_json("status", "ci-7")["base"] == commit


@pytest.mark.parametrize(
    "fields", [{"workflow": str(PLAIN_WORKFLOW)}, {"settings": {"workflow": str(PLAIN_WORKFLOW)}}]
)
async def test_request_cannot_use_host_file_as_workflow(environment, fields):
    request = ProjectRequested(str(environment.repo), build_spec("a"), model=MODEL, **fields)
    async with bootstrap.open_bus() as bus:
        with pytest.raises(InvalidInputError, match="unknown workflow"):
            await build_start_event(bus, bootstrap.create_host(), "one", request, "")
