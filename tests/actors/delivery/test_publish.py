"""Merges, pushes, pull requests and issues, with the real `git` and `gh` commands."""

import json
import os
import shutil
import signal

import pytest

from shipfold.events.errors import InvalidInputError
from shipfold.events.project import ProjectRequested
from shipfold.ops import bootstrap
from shipfold.ops.processes import foreground
from shipfold.ops.processes.publish import publish_run
from shipfold.ops.workflows import loader
from tests.support.environment import run_git
from tests.support.mock_forge import PROJECT_URL, serve_mock_forge, write_short_workflow
from tests.support.prerequisites import require_program
from tests.support.scripted_model import (
    ScriptedModel,
    build_finding,
    build_finish_call,
    build_module_source,
    build_spec,
)

DECISION = {"choice": "Plain text", "why": "w", "rejected": "r", "cost_to_change": "c", "cost_to_users": "u"}


@pytest.fixture
def forge():
    with serve_mock_forge() as server:
        yield server


@pytest.fixture(autouse=True)
def initial_commit(environment):
    environment.commit_files({"notes.txt": "mine\n"})


def list_main_subjects(environment):
    return run_git(environment.repo, "log", "--format=%s", "main").splitlines()


async def test_merge_requires_request_and_preserves_uncommitted_changes(environment, capsys):
    run = await environment.execute_run(ScriptedModel("a"), *write_short_workflow())
    assert (run.state, list_main_subjects(environment)) == ("delivered", ["Before"])

    (environment.repo / "a.py").write_text("unsaved")
    (environment.repo / "notes.txt").write_text("edited")
    for ignore_pattern in ("", "a.py"):
        (environment.repo / ".git/info/exclude").write_text(ignore_pattern)
        assert await publish_run(run.id, False, ways=["merge"]) == 3
        assert "a.py" in capsys.readouterr().err
        assert ((environment.repo / "a.py").read_text(), list_main_subjects(environment)) == (
            "unsaved",
            ["Before"],
        )

    (environment.repo / "a.py").unlink()
    assert (
        environment.run_cli_json("merge", run.id)["merged"]
        == run.trunk_head
        == run_git(environment.repo, "rev-parse", "main")
    )
    assert [(environment.repo / name).read_text() for name in ("a.py", "notes.txt")] == [
        build_module_source("a"),
        "edited",
    ]
    assert await publish_run(run.id, False, ways=["squash"]) == 0
    assert run_git(environment.repo, "rev-parse", "main") == run.trunk_head


async def test_merge_reruns_gates_if_base_branch_moved(environment, capsys):
    run = await environment.execute_run(ScriptedModel("a", "b"))
    failing_test_source = (
        "import os, unittest\nclass T(unittest.TestCase):\n    def test(self): assert not os.path.exists('a.py')\n"
    )
    for user_files, expected_error in (
        ({"test_theirs.py": failing_test_source}, "fails on top"),
        ({"a.py": "theirs\n"}, "conflicts"),
    ):
        environment.commit_files(user_files)
        assert await publish_run(run.id, False, ways=["merge"]) == 3
        assert expected_error in capsys.readouterr().err
        assert list_main_subjects(environment) == ["Before"] * 2
        run_git(environment.repo, "reset", "-q", "--hard", "HEAD~")

    environment.commit_files({"theirs.txt": "new\n"})
    run_git(environment.repo, "branch", "release")
    for _ in range(2):
        assert await publish_run(run.id, False, ways=["merge"]) == 0
        assert sorted(list_main_subjects(environment)) == ["Add a", "Add b", "Before", "Before"]
    assert await publish_run(run.id, False, ways=["squash"], into="release") == 0
    assert run_git(environment.repo, "log", "--format=%s", "release").splitlines() == [
        "Name things",
        "Before",
        "Before",
    ]
    assert (
        run_git(environment.repo, "diff", "main", "release")
        == run_git(environment.repo, "status", "--porcelain")
        == ""
    )


async def test_follow_up_run_verifies_inherited_criteria_and_merges_both_runs(environment):
    first_run = await environment.execute_run(ScriptedModel("a"), *write_short_workflow())
    model = ScriptedModel("b")
    second_run = await environment.execute_run(
        model, *write_short_workflow(name="b"), "--from", first_run.id[:4], gate=None
    )
    assert (second_run.state, second_run.start_event.base, second_run.gates) == (
        "delivered",
        first_run.trunk_head,
        first_run.gates,
    )
    evidence_files = {name: verdict.evidence.files for name, verdict in second_run.review.verdicts.items()}
    assert evidence_files == {"C1": ("b.py",), f"{first_run.id}-C1": ("a.py",)}
    environment.commit_files({"theirs.txt": "new\n"})
    assert await publish_run(second_run.id, False, ways=["merge"]) == 0
    assert all((environment.repo / name).exists() for name in ("a.py", "b.py", "theirs.txt"))


async def test_pull_request_and_issues_are_created_once_after_crash(environment, forge, monkeypatch):
    require_program("gh")
    remote = forge.add_remote(environment, monkeypatch)
    run_git(remote, "branch", "feat/name-things", "main")
    model = ScriptedModel("a")
    model.overrides["deliver*"] = lambda request: model.build_verdict(
        request, findings=[build_finding("a.py", "Odd", "minor")]
    )
    run = await environment.execute_run(model, *write_short_workflow())
    assert (forge.pull_requests, len(run_git(remote, "branch").splitlines())) == ([], 2)

    for command in ("pr", "issues"):
        with environment.start_cli(command, run.id) as process:
            forge.after_write = lambda: os.kill(process.pid, signal.SIGKILL)
            assert process.wait(120) == -signal.SIGKILL, process.stderr.read()
        forge.after_write = lambda: None
        assert await publish_run(run.id, False, ways=[command]) == 0
    assert await publish_run(run.id, False, ways=["pr", "issues"]) == 0

    (pull_request,) = forge.pull_requests
    (issue,) = forge.issues
    assert (pull_request["headRefName"], pull_request["baseRefName"], pull_request["title"]) == (
        "feat/name-things-2",
        "main",
        "Name things",
    )
    assert "a.name() returns a" in pull_request["body"]
    assert "test_name" in pull_request["body"].replace("\\", "")
    assert issue["title"] == "Odd"
    assert "a.py" in issue["body"]
    assert run_git(remote, "rev-parse", "feat/name-things", "feat/name-things-2").split() == [
        run.start_event.base,
        run.trunk_head,
    ]


async def test_merge_and_push_happen_once_after_crash(environment, forge, monkeypatch):
    remote = forge.add_remote(environment, monkeypatch)
    run = await environment.execute_run(ScriptedModel("a"), *write_short_workflow())
    environment.commit_files({"theirs.txt": "new\n"})
    git_wrapper = environment.directory / "bin/git"
    git_wrapper.parent.mkdir()
    lines = [f'{shutil.which("git")} "$@" || exit', 'case "$*" in *--ff-only*|*" push "*) kill -9 $PPID;; esac']
    git_wrapper.write_text("\n".join(["#!/bin/sh", *lines]))
    git_wrapper.chmod(0o755)
    for step, arguments in (("squash", ["merge", "--squash"]), ("push", ["push"])):
        process = environment.run_cli(
            *arguments, run.id, env=os.environ | {"PATH": f"{git_wrapper.parent}:{os.environ['PATH']}"}
        )
        assert process.returncode == -signal.SIGKILL, process.stderr
        environment.commit_files({"a.py": f"changed since the {step}\n"})
        assert await publish_run(run.id, False, ways=[step]) == 0
    assert list_main_subjects(environment) == ["Before", "Before", "Name things", "Before", "Before"]
    assert run_git(remote, "for-each-ref", "--format=%(refname:short)").split() == ["feat/name-things", "main"]


async def test_publish_failure_halts_run_and_resume_completes_it(environment, forge, monkeypatch):
    require_program("gh")
    with pytest.raises(InvalidInputError, match="no remote named origin"):
        await environment.execute_run(ScriptedModel("a"), *write_short_workflow(), "--ship", "pr")
    assert not environment.model.requests
    remote = forge.add_remote(environment, monkeypatch)
    remote.rename(environment.directory / "away")
    run = await environment.execute_run(ScriptedModel("a"), *write_short_workflow(), "--ship", "pr")
    assert run.state == "halted"
    assert "feat/name-things is delivered, but" in run.stop_event.reason
    (environment.directory / "away").rename(remote)
    run = await environment.resume_run()
    assert (run.state, run.publications[-1].pull_request) == ("delivered", f"{PROJECT_URL}/pull/1")


async def test_run_shipped_from_halt_is_unverified_with_draft_pull_request(environment, forge, monkeypatch):
    require_program("gh")
    forge.add_remote(environment, monkeypatch)
    model = ScriptedModel("a")
    model.overrides["deliver*"] = lambda request: model.build_verdict(
        request, findings=[build_finding("a.py", "Loses hats")]
    )
    run = await environment.execute_run(
        model, *write_short_workflow('on_fail = "a"\nrounds = 1\n'), "--ship", "pr"
    )
    assert (run.state, forge.pull_requests) == ("halted", [])
    assert (
        "one of more, ship" in environment.run_cli_json("answer", run.id, "whatever", expected_status=2)["error"]
    )
    assert environment.run_cli_json("answer", run.id, "ship", expected_status=5)["state"] == "unverified"
    assert forge.pull_requests[0]["draft"]
    assert "Loses hats" in forge.pull_requests[0]["body"]


async def test_new_project_merges_into_unborn_branch(environment):
    run = await environment.execute_run(
        ScriptedModel("a"), *write_short_workflow(), "--repo", "new", "--ship", "squash"
    )
    assert (run.state, (environment.directory / "new/a.py").read_text()) == ("delivered", build_module_source("a"))


def test_github_issue_is_loaded_as_spec(environment, forge, monkeypatch):
    require_program("gh")
    forge.add_remote(environment, monkeypatch)
    forge.issues.append({"title": "Sell hats", "body": "### Acceptance criteria\r\n- [x] A hat has a price\r\n"})
    spec = environment.run_cli_json("spec", f"{PROJECT_URL}/issues/1")
    assert (spec["title"], [criterion["text"] for criterion in spec["criteria"]]) == (
        "Sell hats",
        ["A hat has a price"],
    )


async def test_autonomous_run_logs_decisions_and_merges(environment):
    model = ScriptedModel("a")
    model.overrides["plan*"] = [build_finish_call(items=model.build_plan_items(), decisions=[DECISION])]
    run = await environment.execute_run(model, "--autonomous")
    assert (run.state, run_git(environment.repo, "rev-parse", "main")) == ("delivered", run.delivery.commit)
    assert run.delivery.gates[-1].commit == run.delivery.commit
    assert "## Plain text\n\n- Why: w\n- Rejected: r\n" in (environment.repo / "decisions.md").read_text()


async def test_autonomous_run_does_not_merge_into_moved_branch(environment):
    model = ScriptedModel("a", overrides={"deliver*": lambda _: environment.commit_files({"theirs.txt": "new\n"})})
    run = await environment.execute_run(model, *write_short_workflow(), "--autonomous")
    assert (run.state, list_main_subjects(environment)) == ("delivered", ["Before"] * 2)
    assert "not merged" in run.stop_event.reason
    assert f"shipfold merge {run.id}" in run.stop_event.reason


async def test_network_request_cannot_trigger_publishing(environment):
    async def start_requested_run(name, **fields):
        environment.prepare_run_arguments(ScriptedModel("a"))
        default_fields = {
            "gates": "python -m unittest",
            "model": "openai/stand-in",
            "pool": bootstrap.generate_private_pool_name(),
        }
        request = ProjectRequested(
            str(environment.repo), build_spec("a"), workflow=workflow, **default_fields | fields
        )
        async with bootstrap.open_bus() as bus:
            return await foreground.start_in_foreground(bus, name, request, False)

    workflow = loader.load_workflow(write_short_workflow()[1], environment.directory)
    (environment.directory / "user.toml").write_text(
        f'api_base = {json.dumps(environment.model.url)}\nship.ways = ["merge"]\n'
    )
    for key in ("ship", "deploy", "notify"):
        with pytest.raises(InvalidInputError, match=f"cannot set {key}"):
            await start_requested_run("refused", settings={key: {}})
    assert await start_requested_run("external", settings={"autonomous": True}) == 0
    assert list_main_subjects(environment) == ["Before"]
    assert (await environment.execute_run(ScriptedModel("a"), *write_short_workflow())).trunk_head == run_git(
        environment.repo, "rev-parse", "main"
    )
