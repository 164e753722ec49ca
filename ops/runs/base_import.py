"""Imports the base commit of a new run, and its history for the hosts that cannot read the repository."""

from contextlib import AsyncExitStack
from pathlib import Path

from shipfold.actors.git import history, repository, signing
from shipfold.actors.git.commit_store import CommitStore
from shipfold.actors.git.repository import BaseCommit
from shipfold.actors.host_config import Host
from shipfold.actors.workspace import git_history
from shipfold.bus.blobs import BlobStore
from shipfold.events.errors import HaltError, InvalidInputError
from shipfold.events.project import ProjectRequested
from shipfold.ops import bootstrap


async def import_run_base(
    blobs: BlobStore, host: Host, store: CommitStore, request: ProjectRequested, local_root: Path | None
) -> tuple[BaseCommit, str]:
    """Return the base of `request` and the name of its history blob, which is empty if the log needs none.

    `local_root` is None if `request.repo` is a URL. Raise InvalidInputError if the base cannot be read, or if the
    repository requires signatures that git cannot create.
    """
    if local_root:
        try:
            await signing.check_signing_key(local_root)
        except HaltError as error:
            raise InvalidInputError(str(error)) from error
    if local_root and bootstrap.is_private_pool(request.pool):
        return await repository.import_base(local_root, request.base, store), ""
    cache_directory = git_history.get_history_cache_directory(host, str(local_root or request.repo))
    async with AsyncExitStack() as stack:
        if local_root:
            repo = local_root
            base = await repository.import_base(repo, request.base, store)
        else:
            repo, ref = await stack.enter_async_context(
                repository.open_remote_clone(request.repo, request.base, cache_directory.with_name("clone"))
            )
            base = await repository.import_base(repo, ref, store, is_remote=True)
        if await repository.resolve_commit(repo, base.commit):
            await history.import_history(store, repo, base.commit, cache_directory)
    return base, await git_history.upload_history(blobs, store, base.commit)
