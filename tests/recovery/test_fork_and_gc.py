"""Forking runs, and garbage collection of the data that runs and their forks share."""

import json
import tempfile
from pathlib import Path

import pytest

from shipfold.actors.git.commit_store import CommitStore
from shipfold.events import subjects
from shipfold.events.errors import InvalidInputError, StoreCorruptedError
from shipfold.ops import bootstrap
from shipfold.ops.paths import get_home_directory
from shipfold.ops.queries import run_list, run_lookup
from shipfold.ops.runs import garbage_collection
from shipfold.ops.runs.fork import fork_run
from tests.support.crash_injection.audit import BUILD_TASK_ID, AppendingModel
from tests.support.crash_injection.processes import ForkedCommand
from tests.support.environment import run_git
from tests.support.mock_llm import call_tool
from tests.support.scripted_model import ScriptedModel, build_finding, build_finish_call


def run_json_command(environment, *arguments, expected_status=0):
    process = ForkedCommand(environment.directory, *arguments, "--json")
    assert process.wait_for_exit() == expected_status, process.output
    return json.loads(process.output.splitlines()[-1])


async def collect_garbage(*run_ids):
    async with bootstrap.open_bus() as bus:
        return await garbage_collection.collect_garbage(bus, run_ids, min_age_seconds=0, dry_run=False)


async def can_restore_commit(environment, commit):
    """Return whether `commit` can be fetched from the blob store into an empty commit store."""
    store_directory = Path(tempfile.mkdtemp(dir=environment.directory)) / "store"
    async with bootstrap.open_bus() as bus:
        try:
            await CommitStore(store_directory, bus.blobs).fetch_commits(commit)
        except StoreCorruptedError:
            return False
    return True


async def test_fork_reruns_only_later_tasks_and_leaves_source_unchanged(environment):
    script = AppendingModel("one")
    source = await environment.execute_run(script)
    source_events = await environment.read_events(source.id)
    script.requests.clear()
    review_request = next(event for event in source_events if getattr(event, "task_id", "") == "review/one#1")
    script.overrides["review/one#1"] = [build_finish_call(findings=[build_finding("one.py")])]
    fork = run_json_command(environment, "fork", source.id, "--at", review_request.id, "--model", "openai/other")
    assert fork["state"] == "delivered"
    assert fork["run"] != source.id
    assert {request.model_name for request in script.requests} == {"other"}
    assert script.requests[0].task_id == "review/one#1"
    assert "build/one#2" in environment.model.list_task_ids()
    assert environment.list_branches() == [source.delivery.branch, fork["branch"]]
    assert run_git(environment.repo, "rev-parse", source.delivery.branch) == source.delivery.commit
    assert await environment.read_events(source.id) == source_events
    source_journal = await environment.read_events(source.id, BUILD_TASK_ID)
    assert await environment.read_events(fork["run"], BUILD_TASK_ID) == source_journal
    assert (
        "matches none"
        in run_json_command(environment, "fork", source.id, "--at", "9999", expected_status=2)["error"]
    )

    # A fork of that fork, killed before it copies the last event, must not be listed as a run.
    async with bootstrap.open_bus() as bus:
        event_count = (await run_lookup.load_run(bus, fork["run"])).event_count
        append_count = event_count + len(await bus.log.read_messages(subjects.get_journal_filter(fork["run"])))
        process = ForkedCommand(environment.directory, "fork", fork["run"], kill_after_appends=append_count - 1)
        assert process.wait_for_exit() < 0
        assert len(await run_lookup.list_candidate_run_ids(bus)) == 3
        assert await run_lookup.resolve_run_id(bus, None) == fork["run"]
        assert len(await run_list.list_runs(bus)) == 2


async def test_every_event_is_valid_fork_point(environment):
    script = AppendingModel("one", command_count=1)
    source = await environment.execute_run(script)
    events = await environment.read_events(source.id)
    expected_tree_id = run_git(environment.repo, "rev-parse", f"{source.delivery.commit}^{{tree}}")
    async with bootstrap.open_bus() as bus:
        for event in events:
            assert (await fork_run(bus, source.id, str(event.position))).event_count == event.position + 1
        for event, expected_request_count in ((events[0], 6), (events[-3], 0), (events[-1], 0)):
            await fork_run(bus, source.id, str(event.position))
            script.requests.clear()
            fork = await environment.resume_run()
            assert fork.state == "delivered"
            assert run_git(environment.repo, "rev-parse", f"{fork.delivery.branch}^{{tree}}") == expected_tree_id
            assert len(script.requests) == expected_request_count


async def test_fork_of_halted_run_continues_mid_task_and_retains_partial_branch(environment):
    script = AppendingModel("one", "two", command_count=1, needs={"two": ["one"]})
    failing_turn = ("build/two#1", 2)

    def fail_second_slice(request):
        return 401 if (request.task_id, request.turn) == failing_turn else script(request)

    fail_second_slice.names = script.names
    source = await environment.execute_run(fail_second_slice)
    assert (source.state, environment.list_branches()) == ("halted", ["partial/name-things"])
    environment.model.script = script
    script.requests.clear()
    assert run_json_command(environment, "fork", source.id)["state"] == "delivered"
    assert (script.requests[0].task_id, script.requests[0].turn) == failing_turn
    assert environment.list_branches() == ["feat/name-things", "partial/name-things"]


async def test_gc_retains_recent_shared_cited_and_unmerged_blobs(environment):
    environment.commit_files({"existing.txt": ""})
    run = await environment.execute_run(AppendingModel("one"))
    journal = await environment.read_events(run.id, BUILD_TASK_ID)
    snapshot = next(event.snapshot for event in journal if getattr(event, "snapshot", ""))
    assert run_json_command(environment, "gc", "--dry-run", "--min-age", "0")["blobs"] > 0
    summary = run_json_command(environment, "gc")
    assert (summary["blobs"], summary["folders"], summary["unmerged"]) == (0, 1, [run.id])
    assert not list(get_home_directory().glob("work/*/*"))
    assert not list(get_home_directory().glob("runs/*/store-*"))

    async with bootstrap.open_bus() as bus:
        fork_id = (await fork_run(bus, run.id, None)).state.id
    await collect_garbage(run.id)
    assert await can_restore_commit(environment, snapshot)
    with pytest.raises(InvalidInputError, match="cancel"):
        await collect_garbage(fork_id)
    assert (await environment.resume_run()).state == "delivered"

    assert (await collect_garbage()).blob_count > 0
    assert not await can_restore_commit(environment, snapshot)
    assert await can_restore_commit(environment, run.delivery.commit)
    run_git(environment.repo, "merge", "-q", run.delivery.branch)
    assert (await collect_garbage()).unmerged_run_ids == []
    assert not await can_restore_commit(environment, run.delivery.commit)
    async with bootstrap.open_bus() as bus:
        assert b"OK" in await bus.blobs.read_blob(run.delivery.gates[-1].output_blob)
    assert "gc` has deleted" in run_json_command(environment, "fork", run.id, expected_status=2)["error"]
    assert run_json_command(environment, "status", run.id)["state"] == "delivered"


async def test_gc_retains_snapshots_and_submodules_of_halted_run_unless_named(environment):
    submodule_directory = environment.directory / "library"
    run_git(environment.directory, "init", "-q", "library")
    (submodule_directory / "shared.txt").write_text("shared\n")
    run_git(submodule_directory, "add", "-A")
    run_git(submodule_directory, "commit", "-qm", "Start")
    environment.commit_files({"existing.txt": ""})
    run_git(environment.repo, "-c", "protocol.file.allow=always", "submodule", "-q", "add", "../library")
    environment.commit_files({})
    replies = [call_tool("write", path="one.py", content="# half done\n" * 25_000), 401]
    run = await environment.execute_run(ScriptedModel("one", overrides={"build/*": replies}))
    journal = await environment.read_events(run.id, BUILD_TASK_ID)
    (snapshot,) = [event.snapshot for event in journal if hasattr(event, "snapshot")]
    assert run.state == "halted"
    assert (await collect_garbage()).unmerged_run_ids == [run.id]
    assert await can_restore_commit(environment, snapshot)
    assert await can_restore_commit(environment, run_git(submodule_directory, "rev-parse", "HEAD"))
    await collect_garbage(run.id)
    assert not await can_restore_commit(environment, snapshot)
    async with bootstrap.open_bus() as bus:
        await run_lookup.load_live_run(bus, run.id)  # Raises if gc deleted the blob of the large event.
