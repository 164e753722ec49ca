"""A run during which the disk of SHIPFOLD_HOME fills up. test_store_failures.py runs it in a mount namespace."""

import os
from contextlib import suppress
from pathlib import Path

import anyio

from shipfold.ops import bootstrap
from shipfold.ops.paths import get_home_directory
from tests.support.crash_injection.audit import assert_clean_delivery, create_blocking_model
from tests.support.crash_injection.processes import ForkedCommand
from tests.support.environment import Environment
from tests.support.mock_llm import MockLlmServer, serve_in_thread


def fill_disk(path):
    """Write to `path` until the disk is full."""
    with suppress(OSError), path.open("wb", buffering=0) as file:
        while True:
            file.write(os.urandom(4096))


async def check_recovery_from_full_disk(environment):
    """Assert that a run fails with a clear error on a full disk, and resumes once space is free."""
    script = create_blocking_model(2)
    arguments = environment.prepare_run_arguments(script)
    filler_path = get_home_directory() / "filler"
    # As under `shipfold up`, the server outlives the command that fails on the full disk.
    async with bootstrap.open_bus():
        with ForkedCommand(
            environment.directory, "run", *arguments, env={"SHIPFOLD_OUTAGE_SECONDS": "2"}
        ) as process:
            assert script.blocked.wait(120), process.output
            fill_disk(filler_path)
            script.released.set()
            exit_status = await anyio.to_thread.run_sync(process.wait_for_exit)
        assert exit_status == 1, process.output
        assert "is full" in process.output and "Traceback" not in process.output, process.output
        filler_path.unlink()
        with ForkedCommand(environment.directory, "resume") as process:
            assert await anyio.to_thread.run_sync(process.wait_for_exit) == 0, process.output
    await assert_clean_delivery(script)


def run_scenario():
    with serve_in_thread(MockLlmServer(None)) as model:
        anyio.run(check_recovery_from_full_disk, Environment(Path.cwd(), model))
