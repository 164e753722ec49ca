"""Runs the user's clean and smudge filters, in a temporary work tree that contains only trusted files."""

import os
import tempfile
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, nullcontext
from pathlib import Path, PurePosixPath

from shipfold.actors import safe_files
from shipfold.actors.git.cli import GitCommandError, decode_output, run_git
from shipfold.actors.git.commit_store import CommitStore
from shipfold.actors.git.objects import DIRECTORY_MODE, GitObject, TreeEntry
from shipfold.events.errors import HaltError

LFS_DRIVER = "lfs"


def is_attributes_file(path: str) -> bool:
    return PurePosixPath(path).name.lower() == ".gitattributes"


async def list_entries(store: CommitStore, commit: str) -> dict[str, TreeEntry]:
    """Return every entry of `commit` that is not a directory, by path."""
    return {path: entry for path, entry in (await store.list_tree(commit)).items() if entry[0] != DIRECTORY_MODE}


class FilterRunner:
    """The filter drivers in the config of one repository, with the attributes of one commit."""

    def __init__(self, store: CommitStore, base: str, work_tree: Path, commands: dict[str, str]) -> None:
        self.commands = commands  # By config key, such as filter.lfs.clean.
        self._store = store
        self._base = base
        self._work_tree = work_tree
        self._has_base_files = False

    async def get_drivers(self, paths: Iterable[str]) -> dict[str, str]:
        """Return the name of the filter driver for each of `paths` that has one."""
        output = await self._run_git("check-attr", "-z", "--stdin", "filter", input=_encode_paths(paths))
        fields = os.fsdecode(output).split("\0")[:-1]
        values = dict(zip(fields[::3], fields[2::3], strict=True))
        return {path: value for path, value in values.items() if value not in ("unspecified", "unset", "set", "")}

    async def clean_content(self, path: str, driver: str, content: bytes) -> GitObject:
        """Return the blob that `git add` would store. Raise HaltError if `driver` is not configured or fails."""
        if not any(self._has_command(driver, direction) for direction in ("clean", "smudge")):
            raise HaltError(
                f"{path} has the attribute filter={driver}, but the repository's git config does not define "
                "that filter. Install or unlock it (`git lfs install`, `git-crypt unlock`), or run "
                f"`git config filter.{driver}.clean cat` to commit such files unfiltered"
            )
        arguments = ("hash-object", "-w", "--stdin", f"--path={path}")
        blob_id = decode_output(await self._run_filter(path, driver, "clean", arguments, content))
        cleaned_content = await self._run_git("cat-file", "blob", blob_id)
        if content and not cleaned_content:
            raise HaltError(
                f"the clean filter {driver} returned no output for {path}, so its content would be lost"
            )
        return GitObject("blob", cleaned_content)

    async def compute_blob_id(self, path: str, driver: str, content: bytes) -> str:
        """Return the id of the blob that `clean_content` would return, without writing it to the repository."""
        arguments = ("hash-object", "--stdin", f"--path={path}")
        return decode_output(await self._run_filter(path, driver, "clean", arguments, content))

    async def smudge_blob(self, path: str, driver: str, blob_id: str) -> GitObject:
        """Return the content that a checkout of `blob_id` would have. Raise HaltError if `driver` fails."""
        arguments = ("cat-file", "--filters", f"--path={path}", blob_id)
        return GitObject("blob", await self._run_filter(path, driver, "smudge", arguments, b""))

    def _has_command(self, driver: str, direction: str) -> bool:
        return any(self.commands.get(f"filter.{driver}.{key}") for key in (direction, "process"))

    async def _run_filter(
        self, path: str, driver: str, direction: str, arguments: tuple[str, ...], content: bytes
    ) -> bytes:
        """Run git with `arguments`, which apply `driver` to `path`. Raise HaltError if the filter fails."""
        if not self._has_base_files:  # A filter's command may be a script in the project.
            paths = [name for name in await list_entries(self._store, self._base) if not is_attributes_file(name)]
            await _check_out_files(self._store, self._base, paths, self._work_tree)
            self._has_base_files = True
        # Unless a filter is required, git ignores its failure and stores the unfiltered content.
        required_setting = f"filter.{driver}.required={self._has_command(driver, direction)}"
        options = ("-c", required_setting, "-c", "core.autocrlf=false", "-c", "core.safecrlf=false")
        # A command with %f, such as transcrypt's, may read the file as well as its standard input.
        command = self.commands.get(f"filter.{driver}.clean", "") if direction == "clean" else ""
        needs_file = "%f" in command and driver != LFS_DRIVER and not is_attributes_file(path)
        try:
            async with self._write_temporary_file(path, content) if needs_file else nullcontext():
                return await self._run_git(*options, *arguments, input=content)
        except GitCommandError as error:
            raise HaltError(f"the {direction} filter {driver} failed on {path}: {error.cause}") from error

    @asynccontextmanager
    async def _write_temporary_file(self, path: str, content: bytes) -> AsyncIterator[None]:
        """Write `content` to `path` in the work tree for the duration of the block."""
        with safe_files.open_parent_directory(self._work_tree, path, create_parents=True) as (parent, name):
            safe_files.remove_path(self._work_tree / path)
            safe_files.write_file(parent, name, content)
        try:
            yield
        finally:
            safe_files.remove_path(self._work_tree / path)
            if path in await list_entries(self._store, self._base):
                await _check_out_files(self._store, self._base, [path], self._work_tree)

    async def _run_git(self, *arguments: str, input: bytes = b"") -> bytes:
        environment = {
            "GIT_DIR": os.readlink(self._work_tree / ".git"),
            "GIT_WORK_TREE": str(self._work_tree),
            "GIT_INDEX_FILE": str(self._work_tree.with_name("index")),  # Git also reads attributes from the index.
        }
        return await run_git(self._work_tree, *arguments, input=input, env=environment)


@asynccontextmanager
async def open_filter_runner(
    repo: Path, store: CommitStore, base: str, attributes_commit: str = ""
) -> AsyncIterator[FilterRunner]:
    """Yield a runner whose filters run among the files of `base`, the default for `attributes_commit`."""
    git_directory = decode_output(await run_git(repo, "rev-parse", "--absolute-git-dir"))
    config = await run_git(
        repo, "config", "-z", "--get-regexp", r"^filter\..*\.(clean|smudge|process)$", allowed_statuses=(0, 1)
    )
    entries = (entry.partition("\n") for entry in os.fsdecode(config).split("\0")[:-1])
    commands = {key: command for key, _, command in entries}
    attributes_commit = attributes_commit or base
    with tempfile.TemporaryDirectory(dir=store.git_directory.parent) as directory:
        work_tree = Path(directory, "tree").absolute()
        work_tree.mkdir()
        (work_tree / ".git").symlink_to(git_directory)
        attributes_files = list(filter(is_attributes_file, await list_entries(store, attributes_commit)))
        await _check_out_files(store, attributes_commit, attributes_files, work_tree)
        yield FilterRunner(store, base, work_tree, commands)


def _encode_paths(paths: Iterable[str]) -> bytes:
    return b"".join(os.fsencode(path) + b"\0" for path in paths)


async def _check_out_files(store: CommitStore, commit: str, paths: list[str], work_tree: Path) -> None:
    """Write `paths` of `commit` into `work_tree`, without filters."""
    if not paths:
        return
    environment = {"GIT_WORK_TREE": str(work_tree), "GIT_INDEX_FILE": str(work_tree.with_name("store-index"))}
    await store.run_git("read-tree", commit, env=environment, cwd=work_tree)
    await store.run_git(
        "checkout-index", "--force", "-z", "--stdin", input=_encode_paths(paths), env=environment, cwd=work_tree
    )
