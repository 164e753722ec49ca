"""Work queues."""

from shipfold.ops import bootstrap
from tests.support.histories import RUN_ADDRESS, append_text


async def test_private_queue_skips_messages_stored_before_connection():
    async with bootstrap.open_bus() as bus:
        await append_text(bus, "old")
    async with bootstrap.open_bus() as bus:
        await bus.log.publish_message("shipfold.run.r.new", b"new", {})
        async with bus.queues.open_queue("private", RUN_ADDRESS.subject_filter, is_private=True) as queue:
            assert (await queue.receive_message()).data == b"new"
