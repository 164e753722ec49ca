"""Allocation of named resources, with a real NATS server and real processes."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager

import anyio

from shipfold.actors.runtime import resource_allocator
from shipfold.actors.runtime.resource_allocator import ResourceAllocator, read_host_resources
from shipfold.bus.server import EmbeddedServer
from shipfold.events import subjects
from shipfold.ops import bootstrap
from shipfold.ops.paths import get_home_directory

HOST_ID = "h"
HOLDER_SCRIPT = f"""
import anyio
from shipfold.actors.runtime.resource_allocator import ResourceAllocator
from shipfold.ops import bootstrap

async def main():
    async with bootstrap.open_bus() as bus:
        async with ResourceAllocator(bus.log, "{HOST_ID}").acquire_resources("holder", "t#1", ("db",), None):
            print("acquired", flush=True)
            await anyio.sleep_forever()

anyio.run(main)
"""


@contextmanager
def start_holder_process():
    """Yield a process that holds the resource `db` until it is killed."""
    with subprocess.Popen([sys.executable, "-c", HOLDER_SCRIPT], stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "acquired\n"
            yield process
        finally:
            process.kill()


def acquire_resources(bus, run_id, resource_names, before_waiting):
    return ResourceAllocator(bus.log, HOST_ID).acquire_resources(run_id, "t#1", resource_names, before_waiting)


async def test_claims_are_granted_atomically_in_request_order():
    granted_run_ids = []
    waiter_count = anyio.Semaphore(0)

    async def signal_waiting():
        waiter_count.release()

    async with bootstrap.open_bus() as bus:

        async def acquire_and_release(run_id, *resource_names):
            async with acquire_resources(bus, run_id, resource_names, signal_waiting):
                granted_run_ids.append(run_id)

        async with anyio.create_task_group() as task_group, acquire_resources(bus, "first", ("db",), None):
            for arguments in (("both", "db", "browser"), ("late", "browser")):
                task_group.start_soon(acquire_and_release, *arguments)
                await waiter_count.acquire()
            await acquire_and_release("unrelated", "gpu")
        assert granted_run_ids == ["unrelated", "both", "late"]
        assert (await read_host_resources(bus.log, HOST_ID)).active_claims == {}


async def test_waiter_acquires_resource_when_holder_process_dies():
    with start_holder_process() as holder:

        async def kill_holder():
            holder.kill()

        async with bootstrap.open_bus() as bus, acquire_resources(bus, "waiter", ("db",), kill_holder):
            assert holder.wait(30) == -signal.SIGKILL


async def test_query_omits_dead_claimants_and_appends_no_event():
    subject_filter = subjects.get_host_address(HOST_ID).subject_filter
    async with bootstrap.open_bus() as bus:
        with start_holder_process():
            claims = (await read_host_resources(bus.log, HOST_ID)).active_claims
            assert [claim.run_id for claim in claims.values()] == ["holder"]
        assert (await read_host_resources(bus.log, HOST_ID)).active_claims == {}
        assert len(await bus.log.read_messages(subject_filter)) == 1


async def test_release_is_retried_after_a_bus_outage(monkeypatch):
    monkeypatch.setattr(resource_allocator, "RELEASE_TIMEOUT_SECONDS", 0.05)
    async with bootstrap.open_bus() as bus, anyio.create_task_group() as task_group:
        allocator = ResourceAllocator(bus.log, HOST_ID)
        server_pid = EmbeddedServer(get_home_directory() / "nats").find_pid()
        task_group.start_soon(allocator.retry_pending_releases)
        async with allocator.acquire_resources("one", "t#1", ("db",), None):
            os.kill(server_pid, signal.SIGSTOP)
        os.kill(server_pid, signal.SIGKILL)  # The server dies before it reads the release.
        with anyio.fail_after(20):
            async with allocator.acquire_resources("two", "t#1", ("db",), anyio.lowlevel.checkpoint):
                task_group.cancel_scope.cancel()
