"""Reuse of a pooled workspace saves time, and has no other observable effect."""

from contextlib import AsyncExitStack

import anyio
import pytest

from shipfold.actors.workspace import pool
from shipfold.actors.workspace.workspace import open_workspace
from tests.support.prerequisites import require_program
from tests.support.task_fixture import (
    get_command_output,
    open_ready_workspace,
    open_task_context,
    snapshot_after_command,
)

INSTALL_SCRIPT = "mkdir deps; cat deps.cfg > deps/lib; echo $RANDOM$RANDOM$RANDOM > deps/stamp; echo tool > ~/tool"
PROJECT_FILES = {"deps.cfg": "one", "src/code.txt": "code"}


def open_context_with_setup(environment, command=INSTALL_SCRIPT):
    environment.commit_files(PROJECT_FILES | {"install.sh": command})
    return open_task_context(environment, "--set", "gates.setup=bash install.sh")


async def read_setup_outputs(context, commit=""):
    async with open_ready_workspace(context, commit, "gate") as workspace:
        assert await workspace.create_snapshot() == ""  # Snapshots exclude setup outputs.
        return await get_command_output(workspace, "cat deps/stamp deps/lib ~/tool")


async def test_custom_setup_is_reused_only_for_identical_tree(environment):
    async with open_context_with_setup(environment) as context:
        initial_outputs = await read_setup_outputs(context)
        assert await read_setup_outputs(context) == initial_outputs
        source_commit = await snapshot_after_command(context, "echo more >> src/code.txt")
        assert await read_setup_outputs(context, source_commit) != initial_outputs
        config_commit = await snapshot_after_command(context, "printf two > deps.cfg")
        assert "two" in await read_setup_outputs(context, config_commit)


async def test_npm_setup_is_reused_until_manifest_changes_or_hook_is_added(environment):
    require_program("npm")
    environment.commit_files(PROJECT_FILES | {"package.json": "{}"})
    flags = ("--set", "gates.setup=npm install --no-audit --no-fund", "--set", "sandbox.network=false")
    commit = ""

    async def get_lock_file_ctime(command):
        nonlocal commit
        commit = await snapshot_after_command(context, command, commit)
        async with open_ready_workspace(context, commit, "gate") as workspace:
            return (workspace.root / "package-lock.json").stat().st_ctime_ns

    async with open_task_context(environment, *flags) as context:
        initial_ctime = await get_lock_file_ctime("echo 1 > src/code.txt")
        assert await get_lock_file_ctime("echo 2 | tee src/code.txt src/new.txt") == initial_ctime
        hook_manifest = '{"scripts": {"postinstall": "cp src/code.txt copy.txt"}}'
        assert await get_lock_file_ctime(f"echo '{hook_manifest}' > package.json") != initial_ctime
        commit = await snapshot_after_command(context, "echo 3 > src/code.txt", commit)
        async with open_ready_workspace(context, commit, "gate") as workspace:
            assert workspace.read_file("copy.txt") == b"3\n"


async def test_setup_that_copies_source_reruns_after_source_change(environment):
    async with open_context_with_setup(environment, "cp -r src installed") as context:
        for command in ("", "echo changed > src/code.txt", "echo changed > src/code.txt; echo new > src/new.txt"):
            async with open_ready_workspace(
                context, command and await snapshot_after_command(context, command), "gate"
            ) as workspace:
                await get_command_output(workspace, "diff -r src installed")


@pytest.mark.parametrize(
    "tampering_command",
    [
        "cp -p deps/lib $TMPDIR; printf bad > deps/lib; touch -r $TMPDIR/lib deps/lib",
        "cp -p src/code.txt $TMPDIR; printf CODE > src/code.txt; touch -r $TMPDIR/code.txt src/code.txt",
        "echo x | tee deps/extra.pth conftest.py ~/.profile $TMPDIR/x $XDG_CACHE_HOME/x .git/config",
        "rm deps/lib; mv src moved; ln -s moved src; mkdir -p locked/in; chmod 0 locked deps",
    ],
)
async def test_gate_modifications_do_not_reach_next_gate(environment, tampering_command):
    listing_command = (
        "grep -r --exclude=stamp --exclude=index '' . ~ $TMPDIR $XDG_CACHE_HOME | sort; find . -type l"
    )
    async with open_context_with_setup(environment) as context:
        commit = await snapshot_after_command(context, "echo > test.txt")
        async with open_ready_workspace(context, commit, "gate") as first_workspace:
            clean_listing = await get_command_output(first_workspace, listing_command)
            await get_command_output(first_workspace, tampering_command)
        async with open_ready_workspace(context, commit, "gate") as second_workspace:
            assert (second_workspace.root, await get_command_output(second_workspace, listing_command)) == (
                first_workspace.root,
                clean_listing,
            )


async def test_only_base_commit_populates_gate_cache(environment):
    async with open_context_with_setup(environment, 'cat deps.cfg >> "$XDG_CACHE_HOME/log"') as context:
        logs = []
        for content, purpose in (("", "gate"), ("agent", "agent"), ("two", "gate"), ("three", "gate")):
            async with open_ready_workspace(
                context, content and await snapshot_after_command(context, f"printf {content} > deps.cfg"), purpose
            ) as workspace:
                logs.append(await get_command_output(workspace, "cat $XDG_CACHE_HOME/log"))
        assert logs == ["one", "agent", "onetwo", "onethree"]


async def test_concurrent_workers_get_distinct_directories(environment):
    environment.commit_files(PROJECT_FILES)
    roots = set()
    commits = {}

    async def create_numbered_snapshot(number, stack):
        workspace = await stack.enter_async_context(open_workspace(context, context.run.start_event.base))
        workspace.write_file(f"{number}.txt", b"work")
        roots.add(workspace.root)
        commits[number] = await workspace.create_snapshot()

    async with open_task_context(environment) as context, AsyncExitStack() as stack:
        async with anyio.create_task_group() as task_group:
            for number in range(32):
                task_group.start_soon(create_numbered_snapshot, number, stack)
        for number, commit in commits.items():
            assert await context.store.list_changed_paths(context.run.start_event.base, commit) == [
                f"{number}.txt"
            ]
    assert len(roots) == 32


def test_stale_entries_are_removed_unless_locked_or_recent(tmp_path):
    pool_directory = tmp_path / "work/repo"
    with pool.acquire_pool_entry(pool_directory, "gate") as locked_entry:
        with (
            pool.acquire_pool_entry(pool_directory, "gate") as crashed_entry,
            pool.acquire_pool_entry(pool_directory, "gate") as finished_entry,
        ):
            (crashed_entry.directory / "tree/deep").mkdir(parents=True)
            finished_entry.save_state()
        pool.remove_stale_entries(tmp_path)
        assert set(pool_directory.iterdir()) == {locked_entry.directory, finished_entry.directory}
        pool.remove_stale_entries(tmp_path, max_idle_days=0)
        assert set(pool_directory.iterdir()) == {locked_entry.directory}
