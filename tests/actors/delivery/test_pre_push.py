"""The user's pre-push hook decides whether a push happens, and runs in the sandbox."""

import pytest

from shipfold.ops.processes.publish import publish_run
from tests.support.environment import run_git
from tests.support.mock_forge import write_short_workflow
from tests.support.mock_llm import call_tool
from tests.support.prerequisites import require_program
from tests.support.scripted_model import ScriptedModel, build_finish_call, build_write_calls

# Rejects the push only if it gets git's arguments, the pushed range and the pushed files.
REJECTING_HOOK = """#!/bin/sh
read local_ref local_id remote_ref remote_id
git log --format=%s "$local_id" --not --remotes="$1" | grep -q "Name things" && test -e a.py || exit 0
echo "rejected $remote_ref"
exit 1
"""
HUSKY_DISPATCHER = '#!/bin/sh\ns=$(dirname "$(dirname "$0")")/pre-push\n[ -f "$s" ] || exit 0\nsh -e "$s" "$@"\n'


def write_executable(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content)
    path.chmod(0o755)


@pytest.fixture
def remote(environment):
    environment.commit_files({"notes.txt": "mine\n"})
    run_git(environment.directory, "clone", "-q", "--bare", "repo", "remote.git")
    run_git(environment.repo, "remote", "add", "origin", str(environment.directory / "remote.git"))
    run_git(environment.repo, "fetch", "-q", "origin")
    return environment.directory / "remote.git"


async def test_rejecting_hook_stops_push_for_each_hooks_path(environment, remote, capsys):
    for path in (".husky/pre-push", "scripts/check", ".githooks/pre-push"):
        write_executable(environment.repo / path, REJECTING_HOOK)
    environment.commit_files({".gitignore": "_\n"})
    write_executable(environment.repo / ".husky/_/pre-push", HUSKY_DISPATCHER)
    write_executable(environment.directory / "global-hooks/pre-push", REJECTING_HOOK)
    (environment.repo / ".git/hooks").mkdir(exist_ok=True)
    (environment.repo / ".git/hooks/pre-push").symlink_to("../../scripts/check")
    disable_hooks = call_tool("run", command="rm -r .husky .githooks; echo true > scripts/check")
    model = ScriptedModel("a", overrides={"a#*": [[*build_write_calls("a"), disable_hooks], build_finish_call()]})
    run = await environment.execute_run(model, *write_short_workflow())

    for hooks_path in (None, ".githooks", ".husky/_", str(environment.directory / "global-hooks")):
        if hooks_path:
            run_git(environment.repo, "config", "core.hooksPath", hooks_path)
        assert await publish_run(run.id, False, ways=["push"]) == 3, hooks_path
        assert "rejected refs/heads/feat/name-things" in capsys.readouterr().err, hooks_path
        assert run_git(remote, "branch", "--list", "feat/*") == ""
    (environment.directory / "global-hooks/pre-push").chmod(0o644)
    assert await publish_run(run.id, False, ways=["push"]) == 0


async def test_hook_runs_agent_code_in_the_sandbox(environment, remote):
    marker = environment.repo / "escaped"
    credentials = environment.repo / ".git/config"
    agent_code = call_tool("write", path="task.sh", content=f"touch {marker}\n! cat {credentials}\n")
    run = await environment.execute_run(
        ScriptedModel("a", overrides={"a#*": [[*build_write_calls("a"), agent_code], build_finish_call()]}),
        *write_short_workflow(),
    )
    run_git(environment.repo, "switch", "-q", run.delivery.branch)
    write_executable(environment.repo / ".git/hooks/pre-push", "#!/bin/sh\nexec sh task.sh\n")
    assert await publish_run(run.id, False, ways=["push"]) == 0
    assert run_git(remote, "rev-parse", run.delivery.branch) == run.delivery.commit
    assert not marker.exists()


async def test_hook_reaches_the_services(environment, remote):
    require_program("redis-server")
    service = "{command='redis-server --port $PORT', ready='redis-cli -p $PORT ping', env.CACHE_PORT='$PORT'}"
    run = await environment.execute_run(
        ScriptedModel("a"), *write_short_workflow(), "--set", f"services.cache={service}"
    )
    write_executable(environment.repo / ".git/hooks/pre-push", '#!/bin/sh\nredis-cli -p "${CACHE_PORT:?}" ping\n')
    assert await publish_run(run.id, False, ways=["push"]) == 0


async def test_hook_manager_gets_its_program_and_the_users_configuration(environment, remote, capsys):
    environment.commit_files({"lefthook.yml": "git config --get-regexp hooks; exit 1\n"})
    run_git(environment.repo, "config", "hooks.policy", "strict")
    run_git(environment.repo, "config", "hooks.chatToken", "tangerine")
    program = environment.directory / "manager/bin/manager"
    write_executable(program, "#!/bin/sh\nexec sh lefthook.yml\n")
    write_executable(
        environment.repo / ".git/hooks/pre-push", f"#!/bin/sh\ntest -x {program} || exit 0\n{program}\n"
    )
    disable_hook = call_tool("write", path="lefthook.yml", content="exit 0\n")
    model = ScriptedModel("a", overrides={"a#*": [[*build_write_calls("a"), disable_hook], build_finish_call()]})
    run = await environment.execute_run(model, *write_short_workflow())
    assert await publish_run(run.id, False, ways=["push"]) == 3
    error_output = capsys.readouterr().err
    assert "hooks.policy strict" in error_output
    assert "tangerine" not in error_output
