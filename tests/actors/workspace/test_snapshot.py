"""The content of snapshots, with git as the test oracle."""

import os
import random
import shutil

import pytest

from shipfold.actors.git.commit_store import CommitStore
from shipfold.actors.git.gitignore import DEFAULT_IGNORE_PATTERNS
from shipfold.actors.workspace import snapshot
from shipfold.actors.workspace.workspace import open_workspace
from shipfold.events.errors import InvalidInputError
from tests.support.environment import run_git
from tests.support.task_fixture import get_command_output, open_task_context, snapshot_after_command

FILE_NAMES = ("a", "b", "a.log", "b.txt", "a b", "é", "a-", "#a", "!b", "[a]", ".a")
GLOBS = (
    *FILE_NAMES,
    "*",
    "**",
    "*.log",
    "?",
    "[ab]",
    "[!a]*",
    "[^b]",
    "a*",
    r"\#a",
    r"\!b",
    r"\[a\]",
    "[[:alpha:]]",
)


def apply_random_change(root, rng):
    """Create, replace or delete one file under `root`, or write a random .gitignore."""
    path = root.joinpath(*rng.choices(FILE_NAMES[:4], k=rng.randint(0, 2)), rng.choice(FILE_NAMES))
    for ancestor in reversed(path.relative_to(root).parents):
        if (root / ancestor).is_symlink() or (root / ancestor).is_file():
            (root / ancestor).unlink()
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
    match rng.choice(["file", "file", "executable", "symlink", "deleted", "gitignore"]):
        case "file" | "executable" as kind:
            path.write_bytes(rng.randbytes(rng.choice([0, 3, 300])))
            path.chmod(0o755 if kind == "executable" else 0o644)
        case "symlink":
            path.symlink_to(f"to {rng.choice(FILE_NAMES)}")
        case "gitignore":
            lines = [
                rng.choice(["", "", "!", "/", "!/"])
                + "/".join(rng.choices(GLOBS, k=rng.choice([1, 1, 2, 3])))
                + rng.choice(["", "", "/", " "])
                for _ in range(4)
            ]
            (path.parent / ".gitignore").write_text(rng.choice(["\n", "\r\n"]).join(lines))


@pytest.mark.parametrize("seed", range(12))
def test_scanned_tree_equals_tree_of_git_add(tmp_path, seed):
    rng = random.Random(seed)
    root = tmp_path / "tree"
    run_git(tmp_path, "init", "-q", "tree")
    (root / ".git/info/exclude").write_text("\n".join(DEFAULT_IGNORE_PATTERNS))
    scanner = snapshot.TreeScanner(root, committed_tree_id := run_git(root, "write-tree"), {}, {}, file_mb=10)
    for step in range(8):
        for _ in range(12):
            apply_random_change(root, rng)
        run_git(root, "read-tree", committed_tree_id)
        run_git(root, "add", "-A")
        assert scanner.scan_tree() == run_git(root, "write-tree")
        if step == 3:
            rows = run_git(root, "ls-tree", "-rtz", committed_tree_id := scanner.tree_id).split("\0")[:-1]
            scanner.committed_entries = {row.partition("\t")[2]: (row[:6].lstrip("0"), "") for row in rows}


async def test_build_output_ignored_after_snapshot_is_dropped(environment):
    environment.commit_files({"a": ""})
    async with (
        open_task_context(environment) as context,
        open_workspace(context, context.run.start_event.base) as workspace,
    ):
        await get_command_output(workspace, "mkdir dist env; touch dist/out env/lib kept")
        await workspace.create_snapshot()
        await get_command_output(workspace, "echo dist > .gitignore; touch env/pyvenv.cfg")
        assert await context.store.list_files(await workspace.create_snapshot()) == [".gitignore", "a", "kept"]


async def test_another_host_restores_snapshot_byte_for_byte(environment, tmp_path):
    environment.commit_files(
        {"old.txt": "old", "dir/kept.txt": "kept", ".gitattributes": "* text=auto eol=lf filter=x\n"}
    )
    async with open_task_context(environment) as context:
        async with open_workspace(context, context.run.start_event.base) as workspace:
            await get_command_output(
                workspace, r"printf 'a\r\n\0\377' > 'sp ace é.bin'; printf x > $'\377\n'; rm old.txt"
            )
            await workspace.create_snapshot()
            workspace.write_file("dir/new/deep.sh", b"#!/bin/sh\n")
            await workspace.create_snapshot()
            await get_command_output(
                workspace, "chmod +x dir/new/deep.sh; ln -s dir/kept.txt link; printf KEPT > dir/kept.txt"
            )
            last_commit = await workspace.create_snapshot()
            await get_command_output(workspace, "touch dir/kept.txt; mkfifo pipe; mkdir empty")
            assert await workspace.create_snapshot() == ""
        context.store = CommitStore(tmp_path / "other-host", context.bus.blobs)
        async with open_workspace(context, last_commit) as workspace:
            assert workspace.read_file("sp ace é.bin") == b"a\r\n\0\xff"
            assert workspace.read_file("link") == b"KEPT"
            assert workspace.read_file(os.fsdecode(b"\xff\n")) == b"x"
            assert not (workspace.root / "old.txt").exists()
            assert await get_command_output(workspace, "dir/new/deep.sh && git status --short") == ""
        await context.store.run_git("fsck", "--strict", last_commit)


async def test_nested_repository_is_stored_as_files_without_running_its_config(environment, tmp_path):
    environment.commit_files({"a": ""})
    config_command = (
        f"git config core.fsmonitor 'touch {tmp_path}/ran'; git config filter.x.clean 'touch {tmp_path}/ran'"
    )
    async with open_task_context(environment) as context:
        commit = await snapshot_after_command(
            context,
            f"{config_command}; git init -q app; cd app; {config_command}; echo '* filter=x' > .gitattributes",
        )
        assert await context.store.list_files(commit) == ["a", "app/.gitattributes"]
    assert not (tmp_path / "ran").exists()


async def test_symlink_cannot_redirect_file_access_or_snapshot_outside_workspace(environment, tmp_path):
    environment.commit_files({"dir/file": "inside"})
    (tmp_path / "private").mkdir()
    (tmp_path / "private/file").write_text("secret")
    async with (
        open_task_context(environment) as context,
        open_workspace(context, context.run.start_event.base) as workspace,
    ):
        await get_command_output(
            workspace, f"rm -r dir; ln -s {tmp_path}/private dir; cp -P dir $TMPDIR; mkfifo pipe"
        )
        for is_race in (False, True):
            if is_race:  # The symlink is created just after the path check.
                workspace.resolve_relative_path = lambda path: path
            paths = ["dir/file", f"{workspace.temp_directory}/dir/file", "pipe"]
            if not is_race:
                paths += ["../state", ".git/config", str(tmp_path / "private/file")]
            for path in paths:
                with pytest.raises(InvalidInputError):
                    workspace.read_file(path)
                with pytest.raises(InvalidInputError):
                    workspace.write_file(path, b"changed")
        assert await context.store.list_files(await workspace.create_snapshot()) == ["dir"]
    assert (tmp_path / "private/file").read_text() == "secret"
