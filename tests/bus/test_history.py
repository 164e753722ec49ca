"""Appending to and reading a history."""

import anyio
import pytest

from shipfold.events.errors import AppendConflictError, UnsupportedFormatError
from shipfold.events.run import RunSteered
from shipfold.ops import bootstrap
from tests.support.histories import append_text, open_history, read_texts


async def test_append_at_stale_version_raises_conflict():
    async with bootstrap.open_bus() as bus:
        stale_history = open_history(bus)
        await append_text(bus, "first")
        with pytest.raises(AppendConflictError):
            await stale_history.append_event(RunSteered("stale"))
        await stale_history.append_event(RunSteered("second"))
        events = await open_history(bus).apply_new_events()
    assert [(event.position, event.text) for event in events] == [(1, "first"), (2, "second")]


async def test_concurrent_writers_decide_on_latest_state():
    async with bootstrap.open_bus() as bus:
        async with anyio.create_task_group() as task_group:
            for _ in range(12):
                task_group.start_soon(
                    open_history(bus).append_with_retry, lambda events: RunSteered(str(len(events)))
                )
        assert await read_texts(bus) == [str(index) for index in range(12)]


async def test_event_larger_than_max_payload_round_trips():
    async with bootstrap.open_bus() as bus:
        await append_text(bus, "x" * 3_000_000)
    async with bootstrap.open_bus() as bus:
        assert [len(text) for text in await read_texts(bus)] == [3_000_000]


async def test_malformed_message_is_skipped_but_newer_format_raises():
    async with bootstrap.open_bus() as bus:
        await bus.log.publish_message("shipfold.run.r.malformed", b"\xff not json", {})
        history = open_history(bus)
        await history.append_event(RunSteered("after"))
        assert [event.type for event in history.state] == ["message.set_aside", "run.steered"]
        await bus.log.publish_message("shipfold.run.r.new", b'{"type": "not.yet", "v": 99}', {})
        with pytest.raises(UnsupportedFormatError):
            await history.apply_new_events()
