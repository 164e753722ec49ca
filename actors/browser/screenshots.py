"""Determines which screenshots count as evidence, and which criteria require a screenshot."""

import struct
import zlib

from shipfold.bus.history import create_list_history
from shipfold.bus.log import EventLog
from shipfold.events import subjects
from shipfold.events.journal import ToolsReturned
from shipfold.events.results import PlanResult
from shipfold.projections.state.run import RunState

SCREENSHOT_TOOL_NAME = "browser_screenshot"
MIN_SCREENSHOT_BYTES = 5000
ID_LENGTH = 12  # A screenshot's id is this prefix of its blob name.

_PNG_SIGNATURE_BYTES = 8
_PNG_HEIGHT_OFFSET = 20
_CHUNK_HEADER = struct.Struct(">I4s")  # The length of the data, and the chunk type.
_CHUNK_CRC_BYTES = 4


def is_blank_screenshot(png: bytes) -> bool:
    """Return whether `png` is smaller than MIN_SCREENSHOT_BYTES or shows a single colour.

    In a single-colour PNG, all scanlines after the first have the same encoding.
    """
    if len(png) < MIN_SCREENSHOT_BYTES:
        return True
    (height,) = struct.unpack_from(">I", png, _PNG_HEIGHT_OFFSET)
    scanlines = _decompress_scanlines(png)
    stride = len(scanlines) // height
    distinct_scanlines = {scanlines[offset : offset + stride] for offset in range(stride, len(scanlines), stride)}
    return len(distinct_scanlines) <= 1


def _decompress_scanlines(png: bytes) -> bytes:
    """Return the decompressed data of the IDAT chunks in `png`."""
    image_chunks = []
    offset = _PNG_SIGNATURE_BYTES
    while offset < len(png):
        data_length, chunk_type = _CHUNK_HEADER.unpack_from(png, offset)
        offset += _CHUNK_HEADER.size
        if chunk_type == b"IDAT":
            image_chunks.append(png[offset : offset + data_length])
        offset += data_length + _CHUNK_CRC_BYTES
    return zlib.decompress(b"".join(image_chunks))


async def list_task_screenshots(event_log: EventLog, run_id: str, task_id: str) -> dict[str, str]:
    """Return the blob name of each screenshot in a task's journal, by the id that its agent received."""
    events = await create_list_history(event_log, subjects.get_journal_address(run_id, task_id)).apply_new_events()
    results = [result for event in events if isinstance(event, ToolsReturned) for result in event.results]
    blob_names = [name for result in results if result.name == SCREENSHOT_TOOL_NAME for name in result.images]
    return {blob_name[:ID_LENGTH]: blob_name for blob_name in blob_names}


def find_screen_criteria(run: RunState) -> set[str]:
    """Return the criterion ids of every planned or merged item that has the tag `screen`."""
    planned_items = [
        item for plan in run.documents.values() if isinstance(plan, PlanResult) for item in plan.items
    ]
    merged_items = [item for task in run.merge_tasks for item in task.items]
    screen_items = [item for item in (*planned_items, *merged_items) if "screen" in item.tags]
    return {criterion_id for item in screen_items for criterion_id in item.criteria}
