"""Recovery when real processes are killed, suspended or replaced."""

import os
import signal
import time
from contextlib import ExitStack
from pathlib import Path

import anyio
import pytest

from shipfold.actors.git import commit_store
from shipfold.actors.runtime.run_cache import open_run_log
from shipfold.actors.workspace import pool
from shipfold.bus.server import EmbeddedServer
from shipfold.events import limits
from shipfold.ops import bootstrap
from shipfold.ops.paths import get_home_directory
from shipfold.ops.processes import foreground
from shipfold.ops.queries import run_lookup
from shipfold.ops.views import watch
from tests.support.crash_injection.audit import (
    BUILD_TASK_ID,
    DEFAULT_MODEL_NAME,
    AppendingModel,
    AuditResult,
    RecordedRequest,
    assert_clean_delivery,
    create_blocking_model,
    prepare_hanging_run,
)
from tests.support.crash_injection.processes import ForkedCommand, find_orphaned_processes, wait_until
from tests.support.crash_injection.sweep import run_with_crashes


def start_run(environment, script, *flags):
    return ForkedCommand(environment.directory, "run", *environment.prepare_run_arguments(script), *flags)


def start_actor(environment, *roles):
    return ForkedCommand(environment.directory, "actor", *roles, "--api-base", environment.model.url)


def are_all_workspaces_released():
    """Delete every workspace that no process holds, and return whether none remains."""
    pool.remove_stale_entries(get_home_directory(), max_idle_days=0)
    return not list(get_home_directory().glob("work/*/*"))


@pytest.mark.parametrize("append_counts", [(1, 1, 2), (17, 9, 5, 6, 4), (33, 8, 8)])
async def test_crashes_after_appends_repeat_no_work(environment, append_counts):
    kill_count, outcome = await run_with_crashes(environment, *append_counts)
    assert kill_count >= 3
    assert outcome == {
        "audit": AuditResult("delivered", outcome["audit"].tree_id),
        "requests": 7,  # One plan, four build turns and two verdicts.
        "commands": 2,
        "orphans": [],
    }


async def test_kill_during_model_call_repeats_only_that_call_and_bills_both(environment):
    script = create_blocking_model(8, command_count=6)  # An uninterrupted run makes 11 requests.
    with start_run(environment, script):
        assert script.blocked.wait(120)
        assert len(script.requests) == 9
    run = await environment.resume_run()
    assert (len(script.requests), run.spend.call_count) == (12, 12)
    await assert_clean_delivery(script)

    # The audit must detect a request whose reply was already recorded.
    script.requests.append(RecordedRequest(DEFAULT_MODEL_NAME, BUILD_TASK_ID, 1, time.time()))
    with pytest.raises(AssertionError):
        await assert_clean_delivery(script)


async def test_power_failure_that_truncates_unsynced_files_loses_no_work(environment, monkeypatch):
    script = create_blocking_model(3, command_count=3)
    with start_run(environment, script):
        assert script.blocked.wait(120)
    assert find_orphaned_processes(environment.directory) == []
    home_directory = get_home_directory()
    unsynced_paths = [*home_directory.glob("runs/*/store-*/objects/**/*"), *home_directory.glob("work/**/index")]
    for path in filter(Path.is_file, unsynced_paths):
        path.unlink()
        path.touch()
    for module in (commit_store, pool):
        monkeypatch.setattr(module, "get_boot_id", lambda: "next-boot")
    with anyio.fail_after(60):
        await environment.resume_run()
    await assert_clean_delivery(script)


async def test_watching_resume_takes_over_when_owner_is_killed(environment, monkeypatch):
    script = create_blocking_model(1, command_count=1)
    original_watch_run = watch.watch_run
    with start_run(environment, script) as owner:

        async def kill_owner_and_watch(*arguments):
            owner.send_signal(signal.SIGKILL)
            await original_watch_run(*arguments)

        monkeypatch.setattr(watch, "watch_run", kill_owner_and_watch)
        monkeypatch.setattr(foreground, "ACK_TIMEOUT_SECONDS", 0.1)
        monkeypatch.setattr(foreground, "HEARTBEAT_INTERVAL_SECONDS", 0.1)
        assert script.blocked.wait(120)
        with anyio.fail_after(120):
            await environment.resume_run()
    await assert_clean_delivery(script)


async def test_interrupted_command_is_killed_and_rerun_from_last_snapshot(environment):
    script, arguments, marker_path = prepare_hanging_run(environment)
    with ForkedCommand(environment.directory, *arguments):
        await wait_until(marker_path.exists)
        await wait_until(lambda: find_orphaned_processes(environment.directory, 0).count("sleep 600") == 2)
    assert find_orphaned_processes(environment.directory) == []
    await environment.resume_run()
    await assert_clean_delivery(script)
    assert [request.turn for request in environment.model.get_task_requests(BUILD_TASK_ID)] == [1, 2, 3, 4]


async def test_cancel_kills_running_command(environment):
    _, arguments, marker_path = prepare_hanging_run(environment)
    with ForkedCommand(environment.directory, *arguments) as process:
        await wait_until(marker_path.exists)
        async with bootstrap.open_bus() as bus:
            run_id = await run_lookup.resolve_run_id(bus, None)
            assert ForkedCommand(environment.directory, "cancel", run_id).wait_for_exit() == 0
        assert process.wait_for_exit(60) == 3
        assert find_orphaned_processes(environment.directory) == []


@pytest.mark.parametrize(
    ("signal_number", "max_takeover_seconds"),
    [(signal.SIGTERM, limits.ACK_TIMEOUT_SECONDS - 2), (signal.SIGSTOP, 15)],
)
async def test_second_worker_takes_over_and_replaced_worker_has_no_effect(
    environment, signal_number, max_takeover_seconds
):
    script = create_blocking_model(2)
    with ExitStack() as stack:
        first_worker = stack.enter_context(start_actor(environment, "implementer"))
        stack.enter_context(start_actor(environment, "planner", "verifier", "reviewer"))
        arguments = environment.prepare_run_arguments(script)
        assert ForkedCommand(environment.directory, "submit", *arguments).wait_for_exit() == 0
        assert script.blocked.wait(120)
        second_worker = stack.enter_context(start_actor(environment, "implementer"))
        await wait_until(lambda: "serving" in second_worker.output)
        first_worker.send_signal(signal_number)
        signal_time = time.time()
        async with bootstrap.open_bus() as bus:
            run_log = open_run_log(bus.log, await run_lookup.resolve_run_id(bus, None))
            async for _ in run_log.follow_events():
                if run_log.state.state != "running":
                    break
            journal = await environment.read_events(run_log.state.id, BUILD_TASK_ID)
            claims = [event for event in journal if event.type == "task.claimed"]
            claim_pids = [int(claim.worker.rpartition(":")[2]) for claim in claims]
            assert claim_pids == [first_worker.pid, second_worker.pid]
            assert claims[1].time - signal_time < max_takeover_seconds

            if signal_number == signal.SIGSTOP:  # On SIGCONT it receives a model reply with a command to run.
                last_entry = await bus.log.find_last_message(run_log.subject_filter)
                script.released.set()
                first_worker.send_signal(signal.SIGCONT)
                await wait_until(are_all_workspaces_released)
                assert await bus.log.find_last_message(run_log.subject_filter) == last_entry
                assert await environment.read_events(run_log.state.id, BUILD_TASK_ID) == journal
    await assert_clean_delivery(script)


async def test_run_survives_server_kill_at_every_build_request(environment):
    server = EmbeddedServer(get_home_directory() / "nats")
    script = AppendingModel("one", overrides={BUILD_TASK_ID: lambda _: os.kill(server.find_pid(), signal.SIGKILL)})
    assert (await environment.execute_run(script)).state == "delivered"
    assert len(script.requests) == 7
    await assert_clean_delivery(script)


async def test_detached_run_survives_terminal_hangup(environment):
    script = create_blocking_model(1)
    with start_run(environment, script, "--detach") as launcher:
        assert launcher.wait_for_exit() == 0
        assert script.blocked.wait(120)
        with pytest.raises(ProcessLookupError):  # The terminal's process group is empty.
            os.killpg(launcher.pid, signal.SIGHUP)
    script.released.set()
    run_id = launcher.output.split()[-1]
    assert ForkedCommand(environment.directory, "events", run_id, "--follow").wait_for_exit() == 0
    await assert_clean_delivery(script)
    assert find_orphaned_processes(environment.directory, 30) == []
