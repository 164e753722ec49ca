"""Concurrent writes and deletions in the blob store."""

import anyio

from shipfold.ops import bootstrap


async def test_concurrent_writes_to_same_name_store_single_object_store_entry():
    payloads = [bytes([index]) * 1_200_000 for index in range(4)]
    async with bootstrap.open_bus() as bus:
        async with anyio.create_task_group() as task_group:
            for payload in payloads:
                task_group.start_soon(bus.blobs.store_blob, payload, "name")
        object_store = await bus.log._jetstream.client.jetstream().object_store("shipfold")
        stored_payload = await bus.blobs.read_blob("name")
        assert stored_payload in payloads
        assert (await object_store.get("name")).data == stored_payload
        assert (await object_store.status()).size < 1_300_000


async def test_blob_renewed_after_listing_is_not_deleted(monkeypatch):
    monkeypatch.setattr("shipfold.bus.blobs.RENEWAL_INTERVAL_SECONDS", 0)
    async with bootstrap.open_bus() as bus:
        name = await bus.blobs.store_blob(b"payload")
        (listed_blob,) = await bus.blobs.list_blobs()
        await bus.blobs.store_blob(b"payload")
        assert not await bus.blobs.delete_blob(listed_blob)
        assert await bus.blobs.read_blob(name) == b"payload"
