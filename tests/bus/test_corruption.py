"""Detection of corrupted and truncated stream files."""

import pytest

from shipfold.events import subjects
from shipfold.events.errors import StoreCorruptedError
from shipfold.events.run import RunSteered
from shipfold.ops import bootstrap
from shipfold.ops.paths import get_home_directory
from tests.support.histories import append_text, open_history

CORRUPTIONS = {
    "first corrupt": lambda data: data.replace(b"text0", b"wrong"),
    "middle corrupt": lambda data: data.replace(b"text2", b"wrong"),
    "last corrupt": lambda data: data.replace(b"text4", b"wrong"),
    "truncated": lambda data: data[: data.index(b"text4")],
    "emptied": lambda data: b"",
}


def rewrite_block_file(stream_name, transform):
    """Replace the bytes of the first block file of `stream_name` with `transform(bytes)`."""
    store_directory = get_home_directory() / "nats/store"
    block_path = next(store_directory.glob(f"jetstream/*/streams/{stream_name}/msgs/1.blk"))
    block_path.write_bytes(transform(block_path.read_bytes()))


@pytest.mark.parametrize("corruption", CORRUPTIONS)
async def test_corrupted_log_raises_instead_of_returning_fewer_events(corruption):
    async with bootstrap.open_bus() as bus:
        history = open_history(bus)
        for index in range(5):
            await history.append_event(RunSteered(f"text{index}"))
        await append_text(bus, "last in the file", subjects.get_run_address("other"))
    rewrite_block_file("SHIPFOLD", CORRUPTIONS[corruption])
    with pytest.raises(StoreCorruptedError, match="backup"):
        async with bootstrap.open_bus() as bus:
            await open_history(bus).apply_new_events()


async def test_corrupted_blob_of_last_event_raises():
    async with bootstrap.open_bus() as bus:
        await append_text(bus, "large " * 200_000)
    rewrite_block_file("OBJ_shipfold", lambda data: data.replace(b"large", b"wrong", 1))
    with pytest.raises(StoreCorruptedError):
        async with bootstrap.open_bus() as bus:
            await open_history(bus).apply_new_events()
