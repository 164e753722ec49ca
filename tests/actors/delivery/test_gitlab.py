"""Merge requests and issues on GitLab, through a mock of `glab`."""

import json
import os
import sys

import pytest

from shipfold.ops.processes.publish import publish_run
from shipfold.ops.specs.trackers import load_spec_with_issues
from tests.support import mock_glab
from tests.support.environment import run_git
from tests.support.mock_forge import write_short_workflow
from tests.support.scripted_model import ScriptedModel, build_finding

PROJECT_URL = "https://gitlab.localhost/shop/hats/felt"


@pytest.fixture
def state_file(environment, monkeypatch):
    """Install the mock `glab`, and return the file in which it stores the project."""
    environment.commit_files({"notes.txt": "mine\n"})
    run_git(environment.directory, "clone", "-q", "--bare", "repo", "remote.git")
    run_git(environment.repo, "remote", "add", "origin", "git@gitlab.localhost:shop/hats/felt.git")
    run_git(environment.repo, "config", "remote.origin.pushurl", str(environment.directory / "remote.git"))
    program = environment.directory / "bin/glab"
    path = environment.directory / "gitlab.json"
    program.parent.mkdir()
    program.write_text(f'#!/bin/sh\nexec {sys.executable} -I {mock_glab.__file__} "$@"\n')
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{program.parent}:{os.environ['PATH']}")
    monkeypatch.setenv("MOCK_GLAB_STATE_FILE", str(path))
    return path


async def test_merge_request_and_issues_are_created_once(environment, state_file):
    fork_request = {
        "source_branch": "feat/name-things",
        "state": "opened",
        "source_project_id": 2,
        "target_project_id": 1,
    }
    state_file.write_text(json.dumps({"mr": [fork_request | {"web_url": "theirs"}], "issue": []}))
    model = ScriptedModel("a")
    finding = build_finding("a.py", "Odd", "minor") | {"detail": "/close"}
    model.overrides["deliver*"] = lambda request: model.build_verdict(request, findings=[finding])
    run = await environment.execute_run(model, *write_short_workflow(), "--ship", "pr")
    assert (run.state, run.publications[-1].pull_request) == ("delivered", f"{PROJECT_URL}/-/merge_requests/2")
    for _ in range(2):
        assert await publish_run(run.id, False, ways=["pr", "issues"]) == 0
    (_, request), (issue,) = json.loads(state_file.read_text()).values()
    assert (request["target_branch"], request["title"], request["draft"]) == ("main", "Name things", False)
    assert "a.name() returns a" in request["description"]
    assert issue["title"] == "Odd"
    assert issue["description"].startswith("- /close")


@pytest.mark.parametrize("source", [f"{PROJECT_URL}/-/issues/1", "#1"])
async def test_gitlab_issue_is_loaded_as_spec(environment, state_file, source):
    issue = {"title": "Sell hats", "description": "## Acceptance criteria\n- A hat has a price"}
    state_file.write_text(json.dumps({"issue": [issue]}))
    spec = await load_spec_with_issues([source], [], str(environment.repo))
    assert (spec.title, [criterion.text for criterion in spec.criteria]) == ("Sell hats", ["A hat has a price"])
