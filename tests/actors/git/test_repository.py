"""Repositories with shallow history, hooks, LFS files, submodules and unusual config."""

import subprocess

import pytest

from shipfold.actors.workspace.workspace import open_workspace
from shipfold.events.errors import InvalidInputError
from tests.support.environment import run_git
from tests.support.mock_llm import call_tool
from tests.support.prerequisites import require_program
from tests.support.scripted_model import ScriptedModel, build_finish_call, build_write_calls
from tests.support.task_fixture import get_command_output, open_task_context

LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'a' * 64}\nsize 12345\n"


def read_repository_files(directory):
    excluded_prefixes = (".git/objects/", ".git/refs/heads/feat/", ".git/logs/refs/heads/feat/")
    files = {str(file.relative_to(directory)): file for file in directory.rglob("*") if file.is_file()}
    return {name: file.read_bytes() for name, file in files.items() if not name.startswith(excluded_prefixes)}


async def test_run_adds_branch_and_leaves_complex_repository_unchanged(environment, tmp_path, monkeypatch):
    require_program("git-lfs")
    environment.commit_files({"first.txt": "history"})
    (environment.repo / "link").symlink_to("sp ace/né.txt")
    (environment.repo / "image.bin").write_bytes(bytes(range(256)))
    attributes = "*.psd filter=lfs diff=lfs merge=lfs -text\n"
    environment.commit_files({"sp ace/né.txt": "a\r\n", "art.psd": LFS_POINTER, "kept.log": "tracked"})
    environment.commit_files({".gitignore": "*.log\n"})
    (environment.repo / ".gitattributes").write_text(attributes)
    run_git(environment.repo, "add", ".gitattributes")
    run_git(environment.repo, "commit", "-qm", "Attributes")
    environment.repo.rename(tmp_path / "origin")
    monkeypatch.setenv("GIT_LFS_SKIP_SMUDGE", "1")
    run_git(tmp_path, "clone", "-q", "--depth=1", f"file://{tmp_path}/origin", "repo")
    run_git(environment.repo, "checkout", "-q", "--detach")
    (environment.repo / "first.txt").write_text("stashed")
    run_git(environment.repo, "stash", "-q")
    (environment.repo / "untracked.txt").write_text("not committed")
    for hook in ("reference-transaction", "post-checkout", "pre-commit", "post-index-change"):
        (environment.repo / ".git/hooks" / hook).write_text(f"#!/bin/sh\ntouch {tmp_path}/hooked; exit 1\n")
        (environment.repo / ".git/hooks" / hook).chmod(0o755)
    (tmp_path / "ignore").write_text("*.py\n")
    require_program("ssh-keygen")
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", tmp_path / "key"], check=True)
    (tmp_path / "gitconfig").write_text(
        f"[core]\nautocrlf=true\nexcludesFile={tmp_path}/ignore\n[commit]\ngpgSign=true\n[color]\nui=always\n"
        f"[gpg]\nformat=ssh\n[user]\nsigningKey={tmp_path}/key\n"
        '[filter "lfs"]\nprocess=git-lfs filter-process\n'
        "[status]\nshowUntrackedFiles=no\n[user]\nname=Zoë J. O'Neil, Jr\nemail=zoe@example.com\n"
    )
    (environment.repo / "art.psd").touch()  # The new mtime makes git filter the file again.
    initial_files = read_repository_files(environment.repo)
    with monkeypatch.context() as patch:
        patch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "gitconfig"))
        for name in ("GIT_DIR", "GIT_INDEX_FILE", "GIT_WORK_TREE", "GIT_OBJECT_DIRECTORY", "GIT_AUTHOR_NAME"):
            patch.setenv(name, str(tmp_path / "origin/.git"))
        edits = [
            call_tool("edit", path="link", old="a\n", new="b\nc\n"),
            call_tool("run", command="test ! -e untracked.txt && echo more >> kept.log"),
        ]
        run = await environment.execute_run(
            ScriptedModel("one", overrides={"build/*": [[*build_write_calls("one"), *edits], build_finish_call()]})
        )
    assert run.state == "delivered"
    assert read_repository_files(environment.repo) == initial_files
    assert not (tmp_path / "hooked").exists()
    assert "uncommitted changes" in run.start_event.notices[-1]
    assert "LFS" in run.start_event.notices[0]
    branch = run.delivery.branch
    changed_paths = run_git(environment.repo, "diff", "--name-only", "-z", "HEAD", branch).strip("\0").split("\0")
    assert changed_paths == ["kept.log", "one.py", "sp ace/né.txt", "test_one.py"]
    assert (
        subprocess.check_output(["git", "show", f"{branch}:sp ace/né.txt"], cwd=environment.repo) == b"b\r\nc\r\n"
    )
    assert run_git(environment.repo, "log", "-1", "--format=%an", branch) == "Zoë J. O'Neil, Jr"
    run_git(environment.repo, "fsck", "--strict")


async def test_submodules_are_readable_and_not_committed(environment, tmp_path):
    environment.commit_files({"lib/code.txt": "library"})
    environment.repo.rename(tmp_path / "library")
    environment.commit_files({"app.txt": ""})
    for path in ("deps/here", "deps/absent"):
        run_git(environment.repo, "-c", "protocol.file.allow=always", "submodule", "add", "-q", "../library", path)
    environment.commit_files({})
    run_git(environment.repo / "deps/absent", "commit", "-q", "--allow-empty", "-m", "Newer")
    environment.commit_files({})
    run_git(environment.repo, "submodule", "deinit", "-q", "-f", "deps/absent")
    async with open_task_context(environment) as context:
        assert [notice.split()[2] for notice in context.run.start_event.notices] == ["deps/absent"]
        for _ in ("fresh", "reused"):
            async with open_workspace(context, context.run.start_event.base) as workspace:
                assert (
                    await get_command_output(workspace, "cat deps/here/lib/code.txt; git status --short")
                    == "library"
                )
                with pytest.raises(InvalidInputError, match="in the submodule deps/here"):
                    workspace.write_file("deps/here/lib/code.txt", b"")
                await get_command_output(
                    workspace, "echo x | tee deps/here/lib/code.txt app.txt; rmdir deps/absent"
                )
                assert await context.store.list_changed_paths(
                    context.run.start_event.base, await workspace.create_snapshot()
                ) == ["app.txt"]
                assert workspace.scanner.omitted_files == {
                    "deps/here/lib/code.txt": "it is in a submodule, which this run cannot change"
                }


async def test_sha256_repository_is_refused(environment):
    run_git(environment.directory, "init", "-q", "--object-format=sha256", "repo")
    with pytest.raises(InvalidInputError, match="SHA-256"):
        await environment.execute_run(ScriptedModel("one"))
