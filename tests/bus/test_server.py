"""The lifecycle of the embedded server."""

import os
import signal

import anyio
import psutil

from shipfold.events.run import RunSteered
from shipfold.ops import bootstrap
from tests.support.histories import open_history, read_texts


async def test_shared_server_stops_with_last_client_and_reuses_its_url(embedded_server):
    async with bootstrap.open_bus() as first_bus:
        process = psutil.Process(embedded_server.find_pid())
        async with bootstrap.open_bus() as second_bus:
            assert second_bus.url == first_bus.url
        assert process.is_running()
    process.wait(10)
    async with bootstrap.open_bus() as restarted_bus:
        assert restarted_bus.url == first_bus.url


async def test_killed_server_restarts_without_data_loss(embedded_server):
    async with bootstrap.open_bus() as bus:
        history = open_history(bus)
        await history.append_event(RunSteered("before"))
        os.kill(embedded_server.find_pid(), signal.SIGKILL)
        await history.append_event(RunSteered("after"))
        assert await read_texts(bus) == ["before", "after"]


async def test_in_flight_request_is_retried_on_reconnect(embedded_server, monkeypatch):
    monkeypatch.setattr("shipfold.bus.jetstream.REQUEST_TIMEOUT_SECONDS", 3600)
    async with bootstrap.open_bus() as bus:
        server_pid = embedded_server.find_pid()
        os.kill(server_pid, signal.SIGSTOP)
        with anyio.fail_after(60):
            async with anyio.create_task_group() as task_group:
                task_group.start_soon(open_history(bus).append_event, RunSteered("once"))
                await anyio.wait_all_tasks_blocked()
                os.kill(server_pid, signal.SIGKILL)
        assert await read_texts(bus) == ["once"]


def test_server_stops_when_last_client_is_killed(environment, embedded_server):
    with environment.start_cli("actor", "reviewer") as actor:
        actor.stderr.readline()
        process = psutil.Process(embedded_server.find_pid())
        actor.kill()
    process.wait(10)
    assert not process.is_running()
