"""Partitions a large diff so that each reviewer can read a whole partition, and renders a diff for a prompt."""

import re
from collections.abc import Iterable
from difflib import unified_diff
from pathlib import PurePosixPath

from shipfold.actors.git.commit_store import CommitStore
from shipfold.actors.git.diff import Diff
from shipfold.actors.sandbox.command import truncate_middle
from shipfold.events.limits import MAX_DIFF_CHARACTERS
from shipfold.events.results import FULL_DIFF_PARTITION
from shipfold.events.value_objects import Item, Spec

TARGET_PARTITION_CHARACTERS = MAX_DIFF_CHARACTERS // 2
MAX_PARTITION_COUNT = 12
MAX_OMITTED_PATHS = 200
_PARTITION_TAG = "cohort"
_GENERATED_PATH = re.compile(r"(\.lock|-lock\.(json|yaml)|(^|/)go\.sum|\.min\.(js|css))$")
_LAYOUT_DIRECTORIES = ("src", "lib", "test", "tests", "__tests__")


def partition_diff(diff: Diff) -> tuple[Item, ...]:
    """Return an item per partition of `diff`, whose `goal` lists its paths. A file stays with its tests."""
    sizes = {path: _estimate_diff_size(diff, path) for path in sorted(diff.entries, key=_get_module_key)}
    size_limit = max(TARGET_PARTITION_CHARACTERS, 2 * sum(sizes.values()) // MAX_PARTITION_COUNT)
    partitions: list[list[str]] = [[]]
    current_size = 0
    for path, size in sizes.items():
        starts_module = partitions[-1] and _get_module_key(path) != _get_module_key(partitions[-1][-1])
        if starts_module and current_size + size > size_limit:
            partitions.append([])
            current_size = 0
        partitions[-1].append(path)
        current_size += size
    if len(partitions) == 1:
        return (FULL_DIFF_PARTITION,)
    items = []
    for number, paths in enumerate(partitions, 1):
        title = f"Part {number} of {len(partitions)} of the change"
        items.append(Item(f"part-{number}", title, "\n".join(paths), tags=(_PARTITION_TAG,)))
    return tuple(items)


def find_partition(items: Iterable[Item]) -> Item | None:
    """Return the first of a task's `items` that is a diff partition, or None."""
    return next((item for item in items if _PARTITION_TAG in item.tags), None)


async def render_diff(store: CommitStore, spec: Spec, items: Iterable[Item], diff: Diff) -> str:
    """Return `diff` as a unified diff, restricted to the partition in `items` if there is one.

    Generated files and copies of the attachments of `spec` are listed by path only.
    """
    attachment_texts = {attachment.text.strip() for attachment in spec.attachments} - {""}
    omitted_paths = [
        path
        for path in diff.entries
        if _GENERATED_PATH.search(path) or diff.new_texts.get(path, "").strip() in attachment_texts
    ][:MAX_OMITTED_PATHS]
    partition = find_partition(items)
    pathspecs = [f":(literal){path}" for path in partition.goal.splitlines()] if partition else []
    pathspecs += [f":(exclude,literal){path}" for path in omitted_paths]
    output = await store.run_git("diff", "--no-ext-diff", diff.base, diff.commit, "--", *pathspecs)
    text = truncate_middle(output.decode(errors="replace"), MAX_DIFF_CHARACTERS)
    if omitted_paths:
        text += f"\nAlso changed, and generated or copied from the spec: {', '.join(omitted_paths)}"
    return text


def _get_module_key(path: str) -> tuple[str, ...]:
    """Return a sort key that is equal for a source file and its test file."""
    *directories, file_name = PurePosixPath(path).parts
    stem = re.sub(r"^test_|_test$", "", file_name.partition(".")[0])
    return (*(directory for directory in directories if directory not in _LAYOUT_DIRECTORIES), stem)


def _estimate_diff_size(diff: Diff, path: str) -> int:
    """Return the approximate number of characters that `path` contributes to the rendered diff."""
    old_text = diff.old_texts.get(path, "")
    new_text = diff.new_texts.get(path, "")
    if _GENERATED_PATH.search(path) or "\0" in old_text + new_text:
        return len(path)
    if not (old_text and new_text):
        return len(path) + len(old_text) + len(new_text)
    if len(old_text) + len(new_text) > 4 * MAX_DIFF_CHARACTERS:  # difflib is too slow at this size.
        return len(path) + sum(map(len, set(old_text.splitlines()) ^ set(new_text.splitlines())))
    return sum(map(len, unified_diff(old_text.splitlines(), new_text.splitlines())))
