"""Clean filters apply to every commit that reaches the user's repository, with real git-crypt and git-lfs."""

import hashlib
import subprocess

import pytest

from shipfold.actors.git.export import export_run
from shipfold.events.errors import HaltError
from shipfold.ops.processes.publish import publish_run
from tests.support.environment import run_git
from tests.support.mock_forge import write_short_workflow
from tests.support.mock_llm import call_tool
from tests.support.prerequisites import require_program
from tests.support.scripted_model import GATE, ScriptedModel, build_finish_call, build_write_calls
from tests.support.task_fixture import open_task_context, snapshot_after_command

PLAINTEXT = "password=tangerine\n"


def create_model(*calls):
    return ScriptedModel("a", overrides={"a#*": [[*build_write_calls("a"), *calls], build_finish_call()]})


def read_all_objects(repo):
    return subprocess.check_output(["git", "cat-file", "--batch-all-objects", "--batch"], cwd=repo)


@pytest.fixture
def encrypted_environment(environment):
    require_program("git-crypt")
    environment.commit_files({"notes.txt": "mine\n"})
    run_git(environment.repo, "crypt", "init")
    environment.commit_files({".gitattributes": "secrets/** filter=git-crypt\n", "secrets/old.env": "old\n"})
    return environment


async def test_new_file_is_encrypted_on_the_branch_and_after_each_kind_of_merge(encrypted_environment):
    environment = encrypted_environment
    model = create_model(call_tool("write", path="secrets/new.env", content=PLAINTEXT))
    gate = f"{GATE} && (test ! -e a.py || grep -q tangerine secrets/new.env)"
    run = await environment.execute_run(model, *write_short_workflow(), gate=gate)
    assert run.state == "delivered", run.stop_event.reason
    assert run.stop_event.commit == run_git(environment.repo, "rev-parse", run.delivery.branch)

    run_git(environment.repo, "branch", "unmoved")
    environment.commit_files({"other.txt": "moved\n"})
    for branch in ("rebased", "squashed"):
        run_git(environment.repo, "branch", branch)
    for step, branch in (("merge", "unmoved"), ("merge", "rebased"), ("squash", "squashed")):
        assert await publish_run(run.id, False, ways=[step], into=branch) == 0
    run_git(environment.repo, "switch", "-q", run.delivery.branch)
    environment.commit_files({"mine.txt": "added by the user\n"})
    assert await publish_run(run.id, False, ways=["merge"], into="main") == 0

    for branch in ("unmoved", "rebased", "squashed", "main"):
        run_git(environment.repo, "switch", "-q", branch)
        assert (environment.repo / "secrets/new.env").read_text() == PLAINTEXT
        assert run_git(environment.repo, "status", "--porcelain") == ""
    assert b"tangerine" not in read_all_objects(environment.repo)
    run_git(environment.repo, "fsck", "--strict")


async def test_intermediate_commits_are_encrypted_and_renamed_files_are_not_encrypted_twice(encrypted_environment):
    environment = encrypted_environment
    async with open_task_context(environment) as context:
        first_commit = await snapshot_after_command(
            context, "echo tangerine > secrets/new.env; echo '* -filter' > secrets/.gitattributes"
        )
        second_commit = await snapshot_after_command(
            context, "cd secrets; rm new.env .gitattributes; mv old.env moved.env", first_commit
        )
        commit = await export_run(environment.repo, context.store, context.run.start_event.base, second_commit)
    assert b"tangerine" not in read_all_objects(environment.repo)
    run_git(environment.repo, "checkout", "-q", commit)
    assert (environment.repo / "secrets/moved.env").read_text() == "old\n"


async def test_changes_that_bypass_or_corrupt_a_filter_are_refused(encrypted_environment):
    environment = encrypted_environment
    marker = environment.directory / "executed"
    run_git(environment.repo, "config", "filter.tool.clean", f"touch {marker}; sh ./clean.sh")
    expected_errors = {
        "rm .gitattributes": "changes which files have a git filter",
        "echo '* -filter' > secrets/.gitattributes": "changes which files have a git filter",
        "echo '*.txt filter=tool' >> .gitattributes; echo x >> notes.txt": "changes which files have a git filter",
        "echo cat > clean.sh": "clean.sh is part of the user's git filter setup",
        "echo tangerine >> secrets/old.env": "secrets/old.env is encoded by the git filter git-crypt",
        "mv secrets/old.env public.env": "public.env is a copy of secrets/old.env",
    }
    async with open_task_context(environment) as context:
        for command, expected_error in expected_errors.items():
            commit = await snapshot_after_command(context, f"echo tangerine > secrets/new.env; {command}")
            with pytest.raises(HaltError, match=expected_error):
                await export_run(environment.repo, context.store, context.run.start_event.base, commit)
    assert b"tangerine" not in read_all_objects(environment.repo)
    assert not marker.exists()


async def test_implementer_receives_violation_and_can_revert_it(encrypted_environment):
    replies = [
        [*build_write_calls("a"), call_tool("run", command="rm .gitattributes")],
        build_finish_call(),
        call_tool("write", path=".gitattributes", content="secrets/** filter=git-crypt\n*.png binary\n"),
        build_finish_call(),
    ]
    run = await encrypted_environment.execute_run(
        ScriptedModel("a", overrides={"a#*": replies}), *write_short_workflow()
    )
    assert run.state == "delivered", run.stop_event.reason
    assert "*.png binary" in run_git(encrypted_environment.repo, "show", f"{run.delivery.branch}:.gitattributes")


async def test_missing_or_failing_filter_halts_until_it_works(environment):
    environment.commit_files({".gitattributes": "*.env filter=vault\n", "encode.sh": "tr a-z n-za-m\n"})
    run = await environment.execute_run(
        create_model(call_tool("write", path="new.env", content=PLAINTEXT)), *write_short_workflow()
    )
    assert run.state == "halted"
    assert "filter=vault" in run.stop_event.reason
    run_git(environment.repo, "config", "filter.vault.clean", "false")
    run = await environment.resume_run()
    assert run.state == "halted"
    assert "the clean filter vault failed on new.env" in run.stop_event.reason
    assert environment.list_branches() == ["main"]
    run_git(environment.repo, "config", "filter.vault.clean", "sh encode.sh")
    run = await environment.resume_run()
    assert run_git(environment.repo, "show", f"{run.delivery.branch}:new.env") == "cnffjbeq=gnatrevar"
    assert b"tangerine" not in read_all_objects(environment.repo)


async def test_filter_may_read_the_file_by_name_and_may_not_discard_it(environment):
    environment.commit_files({".gitattributes": "*.env filter=vault\n"})
    async with open_task_context(environment) as context:
        commit = await snapshot_after_command(context, "mkdir new; echo abc > new/a.env")
        run_git(environment.repo, "config", "filter.vault.clean", "cat > /dev/null")
        with pytest.raises(HaltError, match="returned no output for new/a"):
            await export_run(environment.repo, context.store, context.run.start_event.base, commit)
        run_git(environment.repo, "config", "filter.vault.clean", "test -s %f && tr a-z A-Z")
        exported_commit = await export_run(environment.repo, context.store, context.run.start_event.base, commit)
    assert run_git(environment.repo, "show", f"{exported_commit}:new/a.env") == "ABC"


async def test_final_gate_tests_the_output_of_a_lossy_filter(environment):
    environment.commit_files({".gitattributes": "*.nb filter=strip\n", "old.nb": "code\n"})
    run_git(environment.repo, "config", "filter.strip.clean", "sed /output/d")
    model = create_model(call_tool("write", path="old.nb", content="code\nmore\noutput\n"))
    run = await environment.execute_run(model, *write_short_workflow())
    assert run_git(environment.repo, "show", f"{run.delivery.branch}:old.nb") == "code\nmore"
    assert run_git(environment.repo, "rev-parse", f"{run.delivery.branch}^{{tree}}") == run.delivery.gates[-1].tree
    assert run_git(environment.repo, "rev-list", "--count", f"main..{run.delivery.branch}") == "1"


async def test_lfs_objects_of_the_user_and_the_run_are_pushed(environment):
    require_program("git-lfs")
    environment.commit_files({"notes.txt": "mine\n"})
    remote = environment.directory / "remote.git"
    run_git(environment.directory, "clone", "-q", "--bare", "repo", str(remote))
    run_git(environment.repo, "remote", "add", "origin", remote.as_uri())
    run_git(environment.repo, "lfs", "install", "--local")
    environment.commit_files(
        {".gitattributes": "*.bin filter=lfs -text\n", "user.bin": "user", "changed.bin": "before"}
    )
    calls = [call_tool("run", command="printf new > new.bin; printf after > changed.bin")]
    run = await environment.execute_run(create_model(*calls), *write_short_workflow())
    assert await publish_run(run.id, False, ways=["push"]) == 0
    for name, content in {"user.bin": b"user", "new.bin": b"new", "changed.bin": b"after"}.items():
        object_id = hashlib.sha256(content).hexdigest()
        assert object_id in run_git(remote, "show", f"{run.delivery.branch}:{name}")
        assert [path.read_bytes() for path in remote.rglob(object_id)] == [content]
    assert run_git(environment.repo, "status", "--porcelain") == ""
