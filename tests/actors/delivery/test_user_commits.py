"""The user's changes to a delivered branch are gated and shipped."""

import pytest

from shipfold.ops import bootstrap
from shipfold.ops.processes.publish import publish_run
from shipfold.ops.queries import run_lookup
from shipfold.ops.runs import user_input
from tests.support.environment import run_git
from tests.support.mock_forge import serve_mock_forge, write_short_workflow
from tests.support.prerequisites import require_program
from tests.support.scripted_model import ScriptedModel, build_module_source

BRANCH = "feat/name-things"


@pytest.fixture
async def run(environment):
    environment.commit_files({"notes.txt": "mine\n"})
    run_git(environment.repo, "config", "user.name", "Test")
    run_git(environment.repo, "config", "user.email", "test@example.com")
    return await environment.execute_run(ScriptedModel("a"), *write_short_workflow())


def commit_on_branch(environment, files, branch=BRANCH):
    run_git(environment.repo, "switch", "-q", branch)
    environment.commit_files(files)
    run_git(environment.repo, "switch", "-q", "main")
    return run_git(environment.repo, "rev-parse", branch)


def list_files(repo, ref):
    return set(run_git(repo, "ls-tree", "--name-only", ref).split())


async def test_merge_gates_and_includes_user_commits(environment, run, capsys):
    commit_on_branch(environment, {"a.py": build_module_source("a", "wrong")})
    assert await publish_run(run.id, False, ways=["merge"]) == 3
    assert "a gate fails" in capsys.readouterr().err
    assert run_git(environment.repo, "rev-parse", "main") == run.start_event.base

    # The user may change tests without declaring it.
    test_source = (run_git(environment.repo, "show", f"{BRANCH}:test_a.py")).replace("'a'", "'wrong'")
    tip = commit_on_branch(environment, {"test_a.py": test_source})
    assert await publish_run(run.id, False, ways=["merge"]) == 0
    assert run_git(environment.repo, "rev-parse", "main") == tip

    environment.commit_files({"moved.txt": ""})
    tip = commit_on_branch(environment, {"later.txt": ""})
    assert await publish_run(run.id, False, ways=["merge"]) == 0
    assert run_git(environment.repo, "rev-parse", "main^2") == tip
    assert {"moved.txt", "later.txt"} <= list_files(environment.repo, "main")
    run_git(environment.repo, "fsck", "--strict")


async def test_second_squash_adds_only_the_later_commits(environment, run):
    assert await publish_run(run.id, False, ways=["squash"]) == 0
    commit_on_branch(environment, {"a.py": build_module_source("a") + "# Reviewed.\n"})
    for _ in range(2):
        assert await publish_run(run.id, False, ways=["squash"]) == 0
        assert run_git(environment.repo, "rev-list", "--count", "main") == "3"
    assert "Reviewed" in (environment.repo / "a.py").read_text()


async def test_amended_rebased_and_renamed_branch_is_merged(environment, run):
    environment.commit_files({"moved.txt": ""})
    run_git(environment.repo, "switch", "-q", BRANCH)
    (environment.repo / "a.py").write_text(build_module_source("a") + "# Amended.\n")
    run_git(environment.repo, "commit", "-qa", "--amend", "--no-edit")
    run_git(environment.repo, "rebase", "-q", "main")
    run_git(environment.repo, "branch", "-m", "renamed")
    assert await publish_run(run.id, False, ways=["merge"]) == 0
    assert run_git(environment.repo, "rev-parse", "main") == run_git(environment.repo, "rev-parse", "renamed")


async def test_unrelated_branch_is_refused_and_deleted_branch_is_restored(environment, run, capsys):
    run_git(environment.repo, "branch", "-D", BRANCH)
    run_git(environment.repo, "gc", "-q", "--prune=now")
    run_git(environment.repo, "branch", BRANCH)
    assert await publish_run(run.id, False, ways=["merge"]) == 3
    assert "does not derive from the delivered commit" in capsys.readouterr().err
    run_git(environment.repo, "branch", "-D", BRANCH)
    other_run = await environment.execute_run(ScriptedModel("b"), *write_short_workflow(name="b"))
    assert other_run.delivery.branch == BRANCH
    assert await publish_run(run.id, False, ways=["merge"]) == 0
    assert run_git(environment.repo, "rev-parse", "main") == run.delivery.commit


async def test_push_and_pull_request_gate_and_include_user_commits(environment, run, monkeypatch, capsys):
    require_program("gh")
    with serve_mock_forge() as forge:
        remote = forge.add_remote(environment, monkeypatch)
        run_git(remote, "branch", "-D", BRANCH)
        tip = commit_on_branch(environment, {"first.txt": ""})
        assert await publish_run(run.id, False, ways=["pr"]) == 0
        assert run_git(remote, "rev-parse", BRANCH) == tip
        assert tip[:10] in forge.pull_requests[0]["body"]

    commit_on_branch(environment, {"a.py": build_module_source("a", "wrong")})
    assert await publish_run(run.id, False, ways=["push"]) == 3
    assert run_git(remote, "rev-parse", BRANCH) == tip
    tip = commit_on_branch(environment, {"a.py": build_module_source("a")})
    assert await publish_run(run.id, False, ways=["push"]) == 0
    assert run_git(remote, "rev-parse", BRANCH) == tip

    run_git(environment.repo, "branch", "-f", BRANCH, run.delivery.commit)
    commit_on_branch(environment, {"rewritten.txt": ""})
    assert await publish_run(run.id, False, ways=["push"]) == 3
    assert "never forces a push" in capsys.readouterr().err
    assert run_git(remote, "rev-parse", BRANCH) == tip


async def test_deploy_halts_instead_of_omitting_user_commits(environment):
    environment.commit_files({"notes.txt": "mine\n"})
    with serve_mock_forge() as site:
        (environment.directory / "user.toml").write_text(f'deploy.production.command = "echo {site.url}"\n')
        workflow = write_short_workflow('[stage.production]\nkind = "deliver"\nto = "production"\n')
        await environment.execute_run(ScriptedModel("a"), *workflow)
        commit_on_branch(environment, {"mine.txt": ""})
        async with bootstrap.open_bus() as bus:
            await user_input.submit_approval(await run_lookup.load_run(bus, None))
        halted_run = await environment.resume_run()
    assert (halted_run.state, halted_run.deployment_url) == ("halted", "")
    assert "has changed since delivery" in halted_run.stop_event.reason


@pytest.mark.parametrize("is_merged_first", [False, True])
async def test_follow_up_run_starts_from_user_commits(environment, run, is_merged_first):
    if is_merged_first:
        assert await publish_run(run.id, False, ways=["merge"]) == 0
    tip = commit_on_branch(environment, {"mine.txt": ""})
    follow_up = await environment.execute_run(
        ScriptedModel("b"), *write_short_workflow(name="b"), "--from", run.id
    )
    assert (follow_up.state, follow_up.start_event.base) == ("delivered", tip)
    assert await publish_run(follow_up.id, False, ways=["merge"]) == 0
    assert {"a.py", "b.py", "mine.txt"} <= list_files(environment.repo, "main")
