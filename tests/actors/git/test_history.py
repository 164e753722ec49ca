"""Workspaces have the ancestors and tags of the base commit, and no other object of the user's repository."""

import pytest
from msgspec.structs import replace

from shipfold.actors.git import history, repository
from shipfold.actors.git.commit_store import CommitStore
from shipfold.actors.workspace.git_history import upload_history
from shipfold.actors.workspace.workspace import open_workspace
from shipfold.events.errors import InvalidInputError
from shipfold.ops import bootstrap
from tests.support.environment import run_git
from tests.support.task_fixture import get_command_output, open_task_context


@pytest.fixture
def repo(environment):
    """A repository with three commits, of which the first has the tag v1.0."""
    environment.commit_files({"a.txt": "one\n"})
    run_git(environment.repo, "tag", "-a", "v1.0", "-m", "Release")
    environment.commit_files({"a.txt": "one\ntwo\n"})
    environment.commit_files({"directory/b.txt": "three\n"})
    return environment.repo


async def run_in_base_workspace(context, command):
    async with open_workspace(context, context.run.start_event.base) as workspace:
        return await get_command_output(workspace, command)


async def test_workspace_has_history_without_unmerged_work(environment, repo):
    run_git(repo, "switch", "-qc", "private")
    environment.commit_files({"a.txt": "unmerged\n"})
    run_git(repo, "tag", "-a", "v2.0", "-m", "unmerged")
    run_git(repo, "switch", "-q", "main")
    (repo / "a.txt").write_text("unmerged stash\n")
    run_git(repo, "stash", "-q")
    run_git(repo, "gc", "-q")
    async with open_task_context(environment, "--base", "private") as context:
        assert await run_in_base_workspace(context, "git describe") == "v2.0"
    async with open_task_context(environment) as context:
        assert context.run.start_event.history_blob == ""
        for command in ("describe", "log --format=%H main", "blame a.txt", "rev-parse --is-shallow-repository"):
            assert await run_in_base_workspace(context, f"git {command}") == run_git(repo, *command.split())
        dump = await run_in_base_workspace(context, "git for-each-ref; git cat-file --batch-all-objects --batch")
        assert "Release" in dump
        assert "unmerged" not in dump and "private" not in dump


@pytest.mark.parametrize(
    ("option", "commit_count"), [("--depth=2", 2), ("--filter=blob:none", 3), ("--filter=tree:0", 3)]
)
async def test_incomplete_clone_has_its_commits(environment, repo, tmp_path, option, commit_count):
    origin = repo.rename(tmp_path / "origin")
    run_git(origin, "config", "uploadpack.allowFilter", "true")
    run_git(tmp_path, "clone", "-q", "--sparse", option, f"file://{origin}", "repo")
    async with open_task_context(environment) as context:
        origin.rename(tmp_path / "unreachable")
        output = await run_in_base_workspace(context, "git rev-list --count HEAD; cat directory/b.txt")
        assert output.split() == [str(commit_count), "three"]


async def test_later_run_copies_only_new_objects(environment, repo, tmp_path):
    pack_inodes = []
    async with bootstrap.open_bus() as bus:
        for name in ("first", "second"):
            environment.commit_files({name: name})
            store = CommitStore(tmp_path / name, bus.blobs)
            await history.import_history(store, repo, run_git(repo, "rev-parse", "HEAD"), tmp_path / "cache")
            packs = store.git_directory.glob("objects/pack/*.pack")
            pack_inodes.append({pack.stat().st_ino for pack in packs if pack.stat().st_nlink > 1})
        assert pack_inodes[0] < pack_inodes[1]
        object_count = len(run_git(repo, "rev-list", "--objects", "--all").splitlines())
        assert f"in-pack: {object_count}\n".encode() in await store.run_git("count-objects", "-v")


async def test_host_without_the_repository_has_commits_and_tags(environment, repo, tmp_path):
    expected = run_git(repo, "describe")
    async with open_task_context(environment) as context:
        start_event = context.run.start_event
        await run_in_base_workspace(context, "true")
        blob_name = await upload_history(context.bus.blobs, context.store, start_event.base)
        context.run.start_event = replace(start_event, host="other", history_blob=blob_name)
        context.store = CommitStore(tmp_path / "other-host", context.bus.blobs)
        assert await run_in_base_workspace(context, "git describe --dirty") == expected


async def test_repository_url_is_fetched_with_history(environment, repo):
    async with open_task_context(environment, "--repo", f"file://{repo}") as context:
        assert context.run.start_event.history_blob
        for command in ("describe", "blame a.txt"):
            assert await run_in_base_workspace(context, f"git {command}") == run_git(repo, *command.split())
    with pytest.raises(InvalidInputError, match="cannot read absent"):
        async with repository.open_remote_clone(f"file://{repo}", "absent", environment.directory / "clone"):
            pass
