"""Run requests before their runs start, and invalid messages on request and run subjects."""

import json

import anyio
import pytest

from shipfold.actors import planner
from shipfold.actors.git.cli import GitCommandError
from shipfold.actors.runtime.rejections import find_rejection
from shipfold.bus.queues import QueueMessage
from shipfold.events import limits, subjects
from shipfold.events.errors import InvalidInputError
from shipfold.ops import bootstrap
from shipfold.ops.queries import run_list, run_lookup
from shipfold.ops.queries.pending_requests import RequestPendingError
from shipfold.ops.runs.garbage_collection import CollectionResult, collect_garbage
from tests.support.crash_injection.processes import ForkedCommand
from tests.support.environment import run_git
from tests.support.scripted_model import ScriptedModel


def run_json_command(environment, *arguments, expected_status=0):
    process = ForkedCommand(environment.directory, *arguments, "--json")
    assert process.wait_for_exit() == expected_status, process.output
    return json.loads(process.output.splitlines()[-1])


async def drain_request_queue(bus, run_factory):
    """Process each queued request as a planner does, with `run_factory` building the start event."""
    async with bus.queues.open_queue(subjects.REQUEST_QUEUE_NAME, subjects.PROJECT_REQUESTED_SUBJECT) as queue:
        with anyio.fail_after(30):
            while await queue.count_unacknowledged_messages():
                with anyio.move_on_after(0.2) as receive_scope:
                    message = await queue.receive_message()
                if not receive_scope.cancelled_caught:
                    await planner.handle_run_request(bus, run_factory, message)


async def test_pending_request_has_status_and_can_be_cancelled(environment):
    processed_run_ids = []

    async def record_and_reject(run_id, *_):
        processed_run_ids.append(run_id)
        raise InvalidInputError("rejected by the test")

    async with bootstrap.open_bus() as bus:
        arguments = environment.prepare_run_arguments(ScriptedModel("one"))
        run_id = run_json_command(environment, "submit", *arguments)["run"]
        status = run_json_command(environment, "status")
        assert (status["run"], len(status["unserved"]), status["next"]) == (run_id, 5, "shipfold up")
        assert run_json_command(environment, "cancel", run_id[:6])["state"] == "cancelled"
        await drain_request_queue(bus, record_and_reject)
        assert processed_run_ids == []
        with pytest.raises(InvalidInputError, match="cancelled by the user"):
            await run_lookup.resolve_run_id(bus, run_id)

        # This request is stored as a blob, so its id is found only if the blob reference is resolved.
        large_request = {"id": run_id, "repo": "/again", "spec": "x" * limits.MAX_INLINE_EVENT_BYTES}
        await bus.log.publish_message(subjects.PROJECT_REQUESTED_SUBJECT, json.dumps(large_request).encode(), {})
        with pytest.raises(RequestPendingError):
            await run_lookup.resolve_run_id(bus, run_id)
        await drain_request_queue(bus, record_and_reject)
        assert processed_run_ids == [run_id]


async def test_undecodable_or_repeatedly_failing_request_is_rejected(monkeypatch):
    async def raise_git_error(*_):
        raise GitCommandError("rev-list", 128, "bad object")

    original_nak = QueueMessage.nak
    monkeypatch.setattr(QueueMessage, "nak", lambda message, _delay: original_nak(message))
    async with bootstrap.open_bus() as bus:
        for data in (b'{"x":' + b"[" * 100_000, b'{"id": "corrupt", "repo": "/r", "spec": "s"}'):
            await bus.log.publish_message(subjects.PROJECT_REQUESTED_SUBJECT, data, {})
        await drain_request_queue(bus, raise_git_error)
        assert len(await bus.log.list_subjects("shipfold.rejected.*")) == 2
        assert "bad object" in (await find_rejection(bus.log, "corrupt")).reason


async def test_invalid_start_message_does_not_create_run():
    async with bootstrap.open_bus() as bus:
        for run_id in ("invalid", "not$an$id"):
            await bus.log.publish_message(f"shipfold.run.{run_id}.run.started", b"{}", {})
        for id_prefix in (None, "invalid"):
            with pytest.raises(InvalidInputError, match="there is no run"):
                await run_lookup.load_run(bus, id_prefix)
        assert await run_list.list_runs(bus) == []
        assert await collect_garbage(bus, (), 0, False) == CollectionResult()


@pytest.mark.parametrize("credentials", ["me:a-password", "a-token"])
async def test_url_credentials_are_rejected_before_request_is_stored(environment, credentials):
    arguments = environment.prepare_run_arguments(ScriptedModel("one"))
    url = f"https://{credentials}@127.0.0.1/x.git"
    async with bootstrap.open_bus() as bus:
        result = run_json_command(environment, "submit", *arguments, "--repo", url, expected_status=2)
        assert "contains credentials" in result["error"]
        assert await bus.log.read_messages(subjects.PROJECT_REQUESTED_SUBJECT) == []


async def test_empty_remote_repository_starts_new_project(environment):
    run_git(environment.directory, "init", "-q", "--bare", "new.git")
    run_git(environment.directory, "clone", "-q", "new.git", "repo")
    run = await environment.execute_run(ScriptedModel("one"), "--repo", f"file://{environment.directory}/new.git")
    assert run_json_command(environment, "fetch", run.id, "--repo", "repo")["state"] == "delivered"
    assert run_git(environment.repo, "log", "--format=%s", run.delivery.branch) == "Add one\nStart the project"
