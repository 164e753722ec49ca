"""Collects the template variables that only the implementer's prompt uses."""

from typing import Any

from shipfold.actors.analysis.text_file import TextFile
from shipfold.actors.gates.diff_partitions import render_diff
from shipfold.actors.git.commit_store import CommitStore
from shipfold.actors.git.diff import read_diff
from shipfold.actors.runtime.task_context import TaskContext
from shipfold.actors.workspace.git_history import load_history

MAX_REPAIR_DIFF_CHARACTERS = 24_000  # A longer diff is omitted, because most of it needs no repair.
MAX_PRELOADED_FILES = 10
MAX_PRELOADED_BYTES = 16_000


async def collect_implementer_variables(context: TaskContext) -> dict[str, Any]:
    """Return recent commit subjects, and the diff so far for a repair or the item's files for a first attempt."""
    request = context.request
    variables = {"recent_subjects": (await load_history(context, request.head)).recent_subjects}
    if request.feedback:
        return variables | {"diff": await _render_repair_diff(context), "own_files": {}}
    item_paths = context.item.paths if context.item else ()
    return variables | {"diff": "", "own_files": await _read_item_files(context.store, request.head, item_paths)}


async def _render_repair_diff(context: TaskContext) -> str:
    request = context.request
    if request.head == request.base:
        return ""
    diff = await read_diff(context.store, request.base, request.head)
    diff_text = await render_diff(context.store, context.run.start_event.spec, context.task.items, diff)
    return diff_text if len(diff_text) <= MAX_REPAIR_DIFF_CHARACTERS else ""


async def _read_item_files(store: CommitStore, commit: str, item_paths: tuple[str, ...]) -> dict[str, str]:
    """Return the text of as many of `item_paths` as fit the limits. This saves most builds their first turn."""
    tracked_paths = set(await store.list_files(commit))
    existing_paths = [path for path in item_paths if path in tracked_paths]
    texts_by_path = {}
    remaining_bytes = MAX_PRELOADED_BYTES
    for path in existing_paths[:MAX_PRELOADED_FILES]:
        data = await store.read_file(commit, path)
        if not data or len(data) > remaining_bytes:
            continue
        text_file = TextFile.decode(path, data)
        if text_file.is_binary or text_file.has_unknown_encoding:
            continue  # The `read` tool explains how to edit such a file.
        texts_by_path[path] = text_file.normalized_text
        remaining_bytes -= len(data)
    return texts_by_path
