"""Searches the files of a commit for fixed strings."""

from collections.abc import Iterable

from shipfold.actors.git.cli import decode_paths
from shipfold.actors.git.commit_store import CommitStore


async def find_matching_files(store: CommitStore, commit: str, strings: Iterable[str], *options: str) -> list[str]:
    """Return the paths in `commit` that contain any of `strings`. `options` are passed to `git grep`."""
    patterns = [argument for string in strings for argument in ("-e", string)]
    output = await store.run_git("grep", "-lzF", *options, *patterns, commit, allowed_statuses=(0, 1))
    return [match.partition(":")[2] for match in decode_paths(output)]
