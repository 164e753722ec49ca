"""Provides the git history of a workspace, from the user's repository or else from the log."""

import logging
from pathlib import Path

from shipfold.actors.git import history, repository
from shipfold.actors.git.cli import GitCommandError
from shipfold.actors.git.commit_store import CommitStore
from shipfold.actors.git.history import GitHistory
from shipfold.actors.host_config import Host
from shipfold.actors.runtime.task_context import TaskContext
from shipfold.bus.blobs import BlobStore
from shipfold.events.limits import MIB
from shipfold.events.value_objects import compute_digest

logger = logging.getLogger(__name__)

_MAX_HISTORY_BLOB_BYTES = 64 * MIB


def get_history_cache_directory(host: Host, repo: str) -> Path:
    """Return the directory for the history packs of `repo`. No sandbox can read it."""
    return host.home.resolve() / "caches" / compute_digest(repo) / "history"


async def load_history(context: TaskContext, commit: str) -> GitHistory:
    """Add the history of the root commit of `commit` to the store, and return it.

    If this host has no source for that history, it ends at the root commit.
    """
    store = context.store
    start_event = context.run.start_event
    root_commit = await store.find_root_commit(commit)
    if existing_history := history.read_history(store, root_commit):
        return existing_history
    repo = Path(start_event.repo)
    if start_event.host == context.host.id and repo.is_dir():
        cache_directory = get_history_cache_directory(context.host, start_event.repo)
        try:
            if await repository.resolve_commit(repo, root_commit):
                return await history.import_history(store, repo, root_commit, cache_directory)
        except GitCommandError as error:  # The run has its own copy of the base, so it can proceed.
            logger.warning("cannot read the history of %s: %s", repo, error)
    blobs = context.bus.blobs
    blob_name = start_event.history_blob
    if root_commit == start_event.base and blob_name and await blobs.has_blob(blob_name):
        return await history.restore_history(store, root_commit, await blobs.read_blob(blob_name))
    return GitHistory(shallow_commits=(root_commit,))


async def upload_history(blobs: BlobStore, store: CommitStore, commit: str) -> str:
    """Store the commits and tags of the history of `commit`, and return the blob's name.

    Return "" if `store` lacks that history, or if it exceeds the size limit.
    """
    git_history = history.read_history(store, commit)
    if not git_history:
        return ""
    data = await history.serialize_history(store, commit, git_history)
    return await blobs.store_blob(data) if len(data) <= _MAX_HISTORY_BLOB_BYTES else ""
