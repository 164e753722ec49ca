"""Stores the commits of a run in a private git repository on each host, which is a cache of the blob store.

A commit is uploaded before any event refers to it, so every host can restore it. A *root commit*, such as the
base of the run, is stored with its whole tree and without history. Each blob is the id of the parent commit (empty
for a root commit), a newline and a pack.
"""

import os
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path

from anyio.to_thread import run_sync
from cachetools import LRUCache

from shipfold.actors.git.boot_id import get_boot_id
from shipfold.actors.git.cli import ISOLATED_CONFIG_VARIABLES, decode_output, decode_paths, run_git
from shipfold.actors.git.gitignore import DEFAULT_IGNORE_PATTERNS
from shipfold.actors.git.objects import (
    DIRECTORY_MODE,
    SUBMODULE_MODE,
    GitObject,
    TreeEntry,
    build_commit,
    build_pack,
)
from shipfold.bus.blobs import BlobStore
from shipfold.events.limits import MIB
from shipfold.projections.markup import neutralize_commit_message

_OUTPUT_CACHE_BYTES = 16 * MIB
_MIN_CACHE_ENTRY_BYTES = _OUTPUT_CACHE_BYTES // 500  # Limits the number of entries too.

# Keyed by git directory, arguments and standard input.
_output_cache: LRUCache[tuple[Path, tuple[str, ...], bytes], bytes] = LRUCache(
    _OUTPUT_CACHE_BYTES, getsizeof=lambda output: max(len(output), _MIN_CACHE_ENTRY_BYTES)
)


def init_git_directory(git_directory: Path, head: str) -> None:
    """Create an empty git directory whose HEAD file contains `head`, without starting a process."""
    for subdirectory in ("objects/info", "objects/pack", "refs", "info"):
        (git_directory / subdirectory).mkdir(parents=True)
    (git_directory / "HEAD").write_text(f"{head}\n")
    (git_directory / "info/exclude").write_text("\n".join(DEFAULT_IGNORE_PATTERNS) + "\n")
    # Of the project's attributes, only those for line endings apply. Filters run when a commit is exported.
    (git_directory / "info/attributes").write_text("* -filter -ident -working-tree-encoding\n")


class CommitStore:
    """The commits of one run. Methods that take a commit id download that commit if necessary."""

    def __init__(self, run_directory: Path, blobs: BlobStore) -> None:
        self.git_directory = run_directory / f"store-{get_boot_id()}.git"
        self._blobs = blobs
        # Has a symlink for each commit whose objects are all present. The target of the symlink is the tree id.
        self._complete_commits_directory = self.git_directory / "whole"
        if not self.git_directory.exists():
            self._create_repository(run_directory)

    async def run_git(
        self,
        *arguments: str,
        input: bytes = b"",
        env: dict[str, str] | None = None,
        allowed_statuses: tuple[int, ...] = (0,),
        cwd: Path | None = None,
    ) -> bytes:
        """Run git on this repository, without the user's config, and return its standard output."""
        env = ISOLATED_CONFIG_VARIABLES | {"GIT_DIR": str(self.git_directory)} | (env or {})
        directory = cwd or self.git_directory
        return await run_git(directory, *arguments, input=input, env=env, allowed_statuses=allowed_statuses)

    async def run_cached_git(
        self, *arguments: str, input: bytes = b"", allowed_statuses: tuple[int, ...] = (0,)
    ) -> bytes:
        """Like `run_git`, with the output cached. The command may only read local objects, by object id."""
        key = (self.git_directory, arguments, input)
        output = _output_cache.get(key)
        if output is None:
            output = await self.run_git(*arguments, input=input, allowed_statuses=allowed_statuses)
            if len(output) <= _OUTPUT_CACHE_BYTES:
                _output_cache[key] = output
        return output

    @asynccontextmanager
    async def open_temporary_index(self) -> AsyncIterator[Callable[..., Awaitable[bytes]]]:
        """Yield a variant of `run_git` that uses a new, empty index file."""
        with tempfile.TemporaryDirectory(dir=self.git_directory.parent) as directory:
            yield partial(self.run_git, env={"GIT_INDEX_FILE": f"{directory}/index"})

    async def import_root_commit(self, repo: Path, commit: str) -> None:
        """Copy `commit` from `repo` with its tree and without its history, and upload it."""
        # In a partial clone, `pack-objects` downloads missing blobs in one request; `rev-list` needs one for each.
        object_ids = (await run_git(repo, "rev-parse", commit, f"{commit}^{{tree}}")).split()
        for row in (await run_git(repo, "ls-tree", "-r", "-t", "--full-tree", commit)).splitlines():
            _, object_type, object_id = row.partition(b"\t")[0].split()
            if object_type != b"commit":
                object_ids.append(object_id)
        object_list = b"\n".join(object_ids) + b"\n"
        pack = await run_git(repo, "pack-objects", "--stdout", "--quiet", "--window=0", input=object_list)
        await self._blobs.store_blob(b"\n" + pack, f"root-{commit}")
        await self._index_pack(commit, "", pack)

    async def import_commit(self, repo: Path, commit: str) -> None:
        """Make `commit` of `repo` available. A commit that this run created keeps its parent."""
        if await self._blobs.has_blob(f"commit-{commit}"):
            await self.fetch_commits(commit)
        else:
            await self.import_root_commit(repo, commit)

    def write_objects(self, objects: Iterable[GitObject]) -> None:
        """Write `objects` to the local repository, without uploading them."""
        for git_object in objects:
            git_object.write_loose(self.git_directory / "objects")

    async def create_commit(
        self, tree_id: str, parent: str, message: str, author: str, new_objects: list[GitObject] | None = None
    ) -> str:
        """Create and upload a commit, and return its id.

        `new_objects` is given for a snapshot, and includes every object of `tree_id` that `parent` lacks.
        """
        commit = build_commit(tree_id, parent, neutralize_commit_message(message), author)
        self.write_objects([commit])
        if new_objects is None:
            pack = await self.pack_commits(commit.object_id, parent)
        elif sum(len(git_object.content) for git_object in new_objects) < MIB:
            pack = build_pack([commit, *new_objects])
        else:
            pack = await run_sync(build_pack, [commit, *new_objects])
        upload_blob = self._blobs.store_blob if new_objects is None else self._blobs.store_snapshot
        await upload_blob(f"{parent}\n".encode() + pack, f"commit-{commit.object_id}")
        self._mark_complete(commit.object_id, tree_id)
        return commit.object_id

    async def pack_commits(self, commit: str, base: str) -> bytes:
        """Return a pack of `base..commit`, or of all ancestors of `commit` if `base` is empty."""
        revisions = f"{commit}\n^{base}\n" if base else f"{commit}\n"
        return await self.run_git("pack-objects", "--revs", "--stdout", "--quiet", input=revisions.encode())

    async def fetch_commits(self, *commits: str) -> None:
        """Download each of `commits`, and each of its ancestors, that the local repository lacks."""
        for commit in commits:
            downloads = []
            while commit and not self._is_complete(commit):
                is_root = await self._blobs.has_blob(f"root-{commit}")
                blob = await self._blobs.read_blob(f"root-{commit}" if is_root else f"commit-{commit}")
                parent, _, pack = blob.partition(b"\n")
                downloads.append((commit, parent.decode(), pack))
                commit = parent.decode()
            for download in reversed(downloads):
                await self._index_pack(*download)

    async def find_root_commit(self, commit: str) -> str:
        """Return the oldest ancestor of `commit` in this store."""
        await self.fetch_commits(commit)
        root_commits = set((self.git_directory / "shallow").read_text().split())
        if len(root_commits) == 1:
            return root_commits.pop()
        return decode_output(await self.run_cached_git("rev-list", "--max-parents=0", commit))

    async def get_tree_id(self, commit: str) -> str:
        await self.fetch_commits(commit)
        return os.readlink(self._complete_commits_directory / commit)

    async def list_files(self, commit: str) -> list[str]:
        """Return the path of each entry of `commit` that is not a directory."""
        rows = decode_paths(await self._run_ls_tree(commit))
        return [row.partition("\t")[2] for row in rows if not row.startswith(f"0{DIRECTORY_MODE}")]

    async def list_tree(self, commit: str, prefix: str = "") -> dict[str, TreeEntry]:
        """Return all entries of `commit`, keyed by `prefix` plus their path. A directory precedes its entries."""
        entries = {}
        for row in os.fsdecode(await self._run_ls_tree(commit)).split("\0")[:-1]:
            header, _, path = row.partition("\t")
            mode, _, object_id = header.split()
            entries[prefix + path] = (mode.lstrip("0"), object_id)
        return entries

    async def list_submodule_entries(self, listing: dict[str, TreeEntry]) -> dict[str, TreeEntry]:
        """Return the entries of each submodule in `listing` that was imported with the base, recursively."""
        entries: dict[str, TreeEntry] = {}
        for path, (mode, object_id) in listing.items():
            if mode != SUBMODULE_MODE:
                continue
            if self._is_complete(object_id) or await self._blobs.has_blob(f"root-{object_id}"):
                submodule_listing = await self.list_tree(object_id, f"{path}/")
                entries |= submodule_listing | await self.list_submodule_entries(submodule_listing)
        return entries

    async def read_file(self, commit: str, path: str) -> bytes | None:
        """Return the content of `path` in `commit`, or None if it is not a blob."""
        request = f"{await self.get_tree_id(commit)}:{path}\n".encode()
        response = await self.run_cached_git("cat-file", "--batch", input=request)
        header, _, content = response.partition(b"\n")
        return content[:-1] if header.split()[-2:-1] == [b"blob"] else None

    async def list_changed_paths(self, before: str, after: str) -> list[str]:
        return list(await self.diff_commits(before, after))

    async def diff_commits(self, before: str, after: str) -> dict[str, list[str]]:
        """Return the old mode, new mode, old object id and new object id of each changed path."""
        if before == after:
            return {}
        return await self.diff_trees(await self.get_tree_id(before), await self.get_tree_id(after))

    async def diff_trees(self, before: str, after: str) -> dict[str, list[str]]:
        """Like `diff_commits`, for two trees of the local repository."""
        fields = decode_paths(await self.run_cached_git("diff-tree", "-r", "-z", "--raw", before, after))
        return {path: header[1:].split()[:4] for header, path in zip(fields[::2], fields[1::2], strict=True)}

    async def format_diff(self, before: str, after: str, *options: str) -> str:
        """Return the output of `git diff` with `options` for the commits `before` and `after`."""
        tree_ids = [await self.get_tree_id(commit) for commit in (before, after)]
        output = await self.run_cached_git("diff", "--no-ext-diff", *options, *tree_ids)
        return output.decode(errors="replace")

    def _create_repository(self, run_directory: Path) -> None:
        """Create `git_directory` atomically."""
        run_directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=run_directory) as temp_directory:
            new_directory = Path(temp_directory, "git")
            init_git_directory(new_directory, "ref: refs/heads/unused")
            (new_directory / self._complete_commits_directory.name).mkdir()
            (new_directory / "shallow").touch()
            with suppress(OSError):  # Another worker has created it concurrently.
                new_directory.rename(self.git_directory)

    async def _run_ls_tree(self, commit: str) -> bytes:
        return await self.run_cached_git("ls-tree", "-r", "-t", "-z", await self.get_tree_id(commit))

    def _is_complete(self, commit: str) -> bool:
        return (self._complete_commits_directory / commit).is_symlink()

    def _mark_complete(self, commit: str, tree_id: str) -> None:
        with suppress(FileExistsError):
            (self._complete_commits_directory / commit).symlink_to(tree_id)

    async def _index_pack(self, commit: str, parent: str, pack: bytes) -> None:
        """Add `pack`, which has `commit`, to the local repository. `parent` is empty for a root commit."""
        await self.run_git("index-pack", "--stdin", input=pack)
        if not parent:
            with (self.git_directory / "shallow").open("a") as shallow_file:
                shallow_file.write(f"{commit}\n")
        self._mark_complete(commit, decode_output(await self.run_git("rev-parse", f"{commit}^{{tree}}")))
