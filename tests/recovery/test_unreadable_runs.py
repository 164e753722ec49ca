"""A run whose history cannot be read affects no other run, and `gc` deletes nothing that it may need."""

import html

import httpx
import pytest
from msgspec.structs import replace

from shipfold.actors.runtime.run_cache import open_run_log
from shipfold.events import codec, subjects
from shipfold.events.results import BuildResult
from shipfold.events.run import RunCancelled, RunResumed, TaskFinished
from shipfold.events.value_objects import Spend
from shipfold.ops import bootstrap
from shipfold.ops.dashboard.routes import Dashboard
from shipfold.ops.queries import run_list, run_lookup
from shipfold.ops.queries.stage_statistics import collect_stage_statistics
from shipfold.ops.runs import garbage_collection
from shipfold.projections.scheduler.decide import build_stop_event
from tests.support.decider import DeciderHarness
from tests.support.environment import PLAIN_WORKFLOW
from tests.support.scripted_model import ScriptedModel

CORRUPT_EVENTS = {
    "gap": (
        RunResumed("default", id="a", position=5, format_version=codec.FORMAT_VERSION),
        "unreadable",
        "events 2 to 4 of shipfold.run.bad.> are missing",
    ),
    "newer format": (
        RunResumed("default", id="a", position=2, format_version=codec.FORMAT_VERSION + 1),
        "unreadable",
        "upgrade shipfold",
    ),
    "contradiction": (
        TaskFinished("absent#1", BuildResult(), Spend(), id="a", position=2),
        "halted",
        "contradicts",
    ),
}


async def start_run(bus, run_id):
    history = open_run_log(bus.log, run_id)
    await history.append_event(replace(DeciderHarness(PLAIN_WORKFLOW.read_text()).events[0], run_id=run_id))
    return history


async def create_corrupt_run(bus, event):
    """Start the run "bad" and store `event` in it unchanged, bypassing the numbering of History."""
    history = await start_run(bus, "bad")
    address = subjects.get_run_address("bad")
    await bus.log.append_message(
        address.get_subject(event), codec.encode_event(event), address.subject_filter, history.version
    )


@pytest.mark.parametrize("corruption", CORRUPT_EVENTS)
async def test_list_dashboard_report_and_gc_tolerate_unreadable_run(corruption):
    event, expected_state, expected_reason = CORRUPT_EVENTS[corruption]
    async with bootstrap.open_bus() as bus:
        healthy_run = await start_run(bus, "good")
        await healthy_run.append_event(build_stop_event(healthy_run.state, RunCancelled))
        await create_corrupt_run(bus, event)
        blob_name = await bus.blobs.store_blob(b"referenced only by an unreadable event")

        entries = {entry.run_id: entry for entry in await run_list.list_runs(bus)}
        assert (entries["good"].state, entries["bad"].state) == ("cancelled", expected_state)
        assert expected_reason in entries["bad"].reason
        statistics, _ = await collect_stage_statistics(bus, None)
        assert statistics == []
        transport = httpx.ASGITransport(Dashboard(bus, "/ui").create_app())
        async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as client:
            assert html.escape(expected_reason, quote=False) in (await client.get("/ui/")).text
            assert (await client.get("/ui/runs/good")).status_code == 200
            assert expected_reason in (await client.get("/ui/runs/bad")).text

        gc_result = await garbage_collection.collect_garbage(bus, (), min_age_seconds=-60, dry_run=False)
        assert list(gc_result.read_errors) == ["bad"]
        assert await bus.blobs.has_blob(blob_name)
        await garbage_collection.collect_garbage(
            bus, [await run_lookup.resolve_run_id(bus, "bad")], min_age_seconds=-60, dry_run=False
        )
        assert not await bus.blobs.has_blob(blob_name)


async def test_unreadable_run_does_not_block_other_runs(environment):
    async with bootstrap.open_bus() as bus:
        await create_corrupt_run(bus, CORRUPT_EVENTS["gap"][0])
    assert (await environment.execute_run(ScriptedModel("a"))).state == "delivered"
    assert [entry["state"] for entry in environment.run_cli_json("list")] == ["delivered", "unreadable"]
