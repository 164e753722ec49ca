"""Writes and reads a run's history as plain text, for tests of the bus."""

from shipfold.bus.history import create_list_history
from shipfold.events import subjects
from shipfold.events.run import RunSteered

RUN_ADDRESS = subjects.get_run_address("r")


def open_history(bus, address=RUN_ADDRESS):
    return create_list_history(bus.log, address)


async def append_text(bus, text, address=RUN_ADDRESS):
    """Store `text` in the first event of the history at `address`, and return that event."""
    return await open_history(bus, address).append_event(RunSteered(text))


async def read_texts(bus):
    """Return the text of every event at RUN_ADDRESS."""
    return [event.text for event in await open_history(bus).apply_new_events()]
