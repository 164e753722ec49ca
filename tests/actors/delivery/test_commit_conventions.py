"""Delivered commits have the user's signature, branch name and message convention."""

import subprocess

import pytest

from shipfold.actors.delivery.commit_messages import find_message_editor
from shipfold.actors.git.export import export_run
from shipfold.actors.git.repository import find_free_branch_name
from shipfold.events.errors import HaltError, InvalidInputError
from shipfold.ops.processes.publish import publish_run
from tests.support.environment import run_git
from tests.support.mock_forge import write_short_workflow
from tests.support.prerequisites import require_program
from tests.support.scripted_model import ScriptedModel, build_finish_call, build_write_calls
from tests.support.task_fixture import open_task_context, snapshot_after_command

CONVENTIONAL_HOOK = """#!/bin/sh
touch {marker} 2> /dev/null
head -1 "$1" | grep -Eq '^(feat|chore): ' || {{ echo "expected a type prefix"; exit 1; }}
printf '\\nBranch: %s\\n' "$(git branch --show-current)" >> "$1"
"""


def install_hook(environment, content):
    hook = environment.repo / ".git/hooks/commit-msg"
    hook.parent.mkdir(exist_ok=True)
    hook.write_text(content)
    hook.chmod(0o755)


def enable_ssh_signing(environment):
    require_program("ssh-keygen")
    key = environment.directory / "key"
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
    key.with_name("signers").write_text(f"test@example.com {key.with_suffix('.pub').read_text()}")
    config = {
        "user.name": "Test",
        "user.email": "test@example.com",
        "user.signingKey": key,
        "commit.gpgSign": "true",
        "gpg.format": "ssh",
        "gpg.ssh.allowedSignersFile": key.with_name("signers"),
    }
    for name, value in config.items():
        run_git(environment.repo, "config", name, str(value))


async def test_branch_and_merge_are_signed_and_accepted_by_the_hook(environment):
    environment.commit_files({"notes.txt": ""})
    enable_ssh_signing(environment)
    run_git(environment.repo, "commit", "-q", "--allow-empty", "-m", "chore: set the convention")
    marker = environment.repo / "escaped"
    install_hook(environment, CONVENTIONAL_HOOK.format(marker=marker))
    turns = [build_write_calls("a"), build_finish_call(), build_finish_call(subject="feat: add\n a")]
    run = await environment.execute_run(
        ScriptedModel("a", overrides={"a#*": turns}), *write_short_workflow(), "--set", "branch=team/{slug}"
    )
    last_request = environment.model.get_task_requests("a#1")[-1]
    assert "- chore: set the convention" in str(last_request.body)
    assert "expected a type prefix" in last_request.last_message
    assert not marker.exists()
    log_format = "--format=%G? %s %(trailers:key=Branch,separator=)"
    expected = "G feat: add a Branch: team/name-things"
    assert run_git(environment.repo, "log", log_format, "main..team/name-things") == expected

    run_git(environment.repo, "commit", "-q", "--allow-empty", "--no-verify", "-m", "Move the base branch")
    assert await publish_run(run.id, False, ways=["squash"]) == 0
    assert run_git(environment.repo, "log", "-1", log_format, "main") == expected


async def test_generated_message_is_reworded_for_the_hook(environment):
    environment.commit_files({"notes.txt": ""})
    install_hook(environment, CONVENTIONAL_HOOK.format(marker="unused"))
    async with open_task_context(environment) as context:
        edit_messages = await find_message_editor(context)
        assert await edit_messages(["Format\n"]) == ["chore: format\n\nBranch: feat/name-things\n"]
        install_hook(environment, "#!/bin/sh\necho never; exit 1\n")
        with pytest.raises(HaltError, match=r"(?s)commit_hook=false.*never"):
            await edit_messages(["Format\n"])
    async with open_task_context(environment, "--set", "commit_hook=false") as context:
        assert await find_message_editor(context) is None


async def test_first_commit_of_a_repository_is_signed_and_export_is_idempotent(environment):
    run_git(environment.directory, "init", "-q", "-b", "main", "repo")
    enable_ssh_signing(environment)
    async with open_task_context(environment) as context:
        arguments = (environment.repo, context.store, context.run.start_event.base)
        commit = await snapshot_after_command(context, "touch a")
        signed_commit = await export_run(*arguments, commit)
        assert run_git(environment.repo, "log", "--format=%G?", signed_commit).split() == ["G", "G"]
        (environment.directory / "key").unlink()
        assert await export_run(*arguments, commit) == signed_commit
    with pytest.raises(InvalidInputError, match="git cannot sign"):
        await environment.execute_run(ScriptedModel("a"))
    assert not environment.model.requests


async def test_invalid_branch_name_is_refused_before_any_model_call(environment):
    environment.commit_files({"notes.txt": ""})
    for template in ("a..b", "a//b", "x/{title}", "-x", "main"):
        with pytest.raises(InvalidInputError, match="branch="):
            await environment.execute_run(ScriptedModel("a"), "--set", f"branch={template}")
    assert not environment.model.requests


def test_branch_name_avoids_a_conflicting_prefix():
    assert find_free_branch_name("team/feat/a", "1", {"team/feat": "2"}) == "team-feat-a"
