"""Runs that encounter invalid messages, a server outage or a full disk."""

import json
import os
import subprocess
import sys
from pathlib import Path

from shipfold.events import subjects
from shipfold.ops import bootstrap
from shipfold.ops.queries import run_lookup
from tests.support.crash_injection.audit import AppendingModel, assert_clean_delivery, create_blocking_model
from tests.support.crash_injection.processes import ForkedCommand, wait_until
from tests.support.nats_servers import run_external_server
from tests.support.prerequisites import require_program, skip_if_unavailable


def build_invalid_payloads():
    """Return malformed payloads, followed by valid events that will be published without a version check."""
    request = {"type": "task.requested", "task": "no#1", "role": "verifier", "pool": "default", "lane": "x"}
    finished = {"type": "task.finished", "task": "no#1", "result": {"kind": "blocked"}, "spend": {}}
    events = (request | {"base": "", "head": "", "n": 2}, finished | {"n": 2}, finished | {"n": 99})
    return [b"\xff", b"", b'{"x":' + b"[" * 100_000, *(json.dumps(event).encode() for event in events)]


async def test_actor_skips_invalid_messages_and_exits_on_newer_format(environment):
    arguments = environment.prepare_run_arguments(AppendingModel("one", command_count=1))
    roles = ("planner", "implementer", "verifier", "reviewer")
    invalid_payloads = build_invalid_payloads()
    async with bootstrap.open_bus() as bus:
        assert ForkedCommand(environment.directory, "run", *arguments, kill_after_appends=1).wait_for_exit() < 0
        run_id = await run_lookup.resolve_run_id(bus, None)
        subject = f"shipfold.run.{run_id}.task.requested.default.verifier"
        for payload in invalid_payloads:
            await bus.log.publish_message(subject, payload, {})
        with ForkedCommand(environment.directory, "actor", *roles, "--api-base", environment.model.url) as actor:
            await wait_until(lambda: "serving" in actor.output)
            assert (await environment.resume_run()).state == "delivered"
            event_types = [event.type for event in await environment.read_events(run_id)]
            assert event_types.count("message.set_aside") == len(invalid_payloads)
            assert actor.wait_for_exit(0) is None

            await bus.log.publish_message(subject, b'{"type": "task.requested", "v": 99}', {})
            assert actor.wait_for_exit() == 1
            assert "upgrade shipfold" in actor.output
            assert "Traceback" not in actor.output
        queue_name = subjects.get_queue_name("default", "verifier")
        async with bus.queues.open_queue(
            queue_name, subjects.get_task_request_filter("default", "verifier")
        ) as queue:
            assert await queue.count_unacknowledged_messages() >= 1  # It stays queued for an upgraded actor.


async def test_outage_timeout_fails_command_and_run_resumes(environment, monkeypatch):
    script = create_blocking_model(2)
    arguments = environment.prepare_run_arguments(script)
    server_config = {"jetstream": {"store_dir": "store", "sync_interval": "always"}}
    with run_external_server(environment.directory, server_config) as url:
        monkeypatch.setenv("NATS_URL", url)
        process = ForkedCommand(environment.directory, "run", *arguments, env={"SHIPFOLD_OUTAGE_SECONDS": "1"})
        assert script.blocked.wait(120)
    with process:
        assert process.wait_for_exit() == 1
    assert "is not responding" in process.output
    assert "shipfold resume" in process.output
    assert "Traceback" not in process.output
    with run_external_server(environment.directory, server_config) as url:
        monkeypatch.setenv("NATS_URL", url)
        await environment.resume_run()
        await assert_clean_delivery(script)


def test_full_disk_is_reported_and_run_resumes_after_space_is_freed(environment):
    """SHIPFOLD_HOME is a small tmpfs that is mounted in a private mount namespace."""
    mount_point = environment.directory / "home"
    mount_point.mkdir()
    unshare_command = ["unshare", "--mount"]
    if os.geteuid() != 0:
        unshare_command.append("--map-root-user")
    mount_command = ["mount", "-t", "tmpfs", "-o", "size=24m", "small", str(mount_point)]
    require_program("unshare")
    if subprocess.run([*unshare_command, *mount_command], capture_output=True).returncode:
        skip_if_unavailable("cannot mount a tmpfs in a mount namespace")
    program = (
        f"import subprocess; subprocess.check_call({mount_command}); "
        "from tests.recovery import full_disk; full_disk.run_scenario()"
    )
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    assert subprocess.run([*unshare_command, sys.executable, "-c", program], env=env).returncode == 0
