"""A private checkout of one commit for one task. Only its snapshots persist after it is closed."""

import os
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, contextmanager, suppress
from dataclasses import replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Literal

import anyio
import msgspec
from anyio import from_thread
from anyio.abc import SocketStream
from anyio.to_thread import run_sync

from shipfold.actors import safe_files
from shipfold.actors.git.history import GitHistory
from shipfold.actors.git.objects import SUBMODULE_MODE, TreeEntry
from shipfold.actors.network_addresses import Address
from shipfold.actors.runtime.task_context import TaskContext
from shipfold.actors.sandbox import backends
from shipfold.actors.sandbox.command import CommandResult, RunningCommand
from shipfold.actors.sandbox.policy import Policy
from shipfold.actors.sandbox.shell import Shell
from shipfold.actors.secrets.gate_commands import unmask_command
from shipfold.actors.secrets.output import RedactedCommand
from shipfold.actors.workspace import environment, pool, work_tree
from shipfold.actors.workspace.git_history import load_history
from shipfold.actors.workspace.services import ServiceGroup, ServiceStartError
from shipfold.actors.workspace.setup_cache.key import SetupInputs, compute_setup_key
from shipfold.actors.workspace.snapshot import TreeScanner
from shipfold.actors.workspace.submodule_edits import find_submodule_edits
from shipfold.events.errors import InvalidInputError
from shipfold.events.value_objects import compute_digest

type WorkspacePurpose = Literal["agent", "gate"]


class Workspace:
    """The files and sandboxed commands of one checkout. Create it with `open_workspace`."""

    scanner: TreeScanner

    def __init__(self, context: TaskContext, pool_entry: pool.PoolEntry, purpose: WorkspacePurpose) -> None:
        self.pool_entry = pool_entry
        self.purpose = purpose
        self.exit_stack = AsyncExitStack()  # It is unwound when the workspace closes.
        self.shared_cache_directory = context.host.home.resolve() / "caches" / pool_entry.directory.parent.name
        self.paths = environment.build_workspace_paths(
            context.run.start_event.repo,
            pool_entry.directory,
            self.shared_cache_directory / "agent" if purpose == "agent" else None,
        )
        self.root = self.paths.work_tree
        self.temp_directory = self.paths.temp_directory
        self.env = context.port_variables  # Added to the environment of every command.
        self.commit = ""  # The initial commit or the latest snapshot.
        self.listing: dict[str, TreeEntry] = {}  # The entries of the initial commit and its submodules.
        self.is_used = False  # True after a command has run or a file was written.
        self.is_edited = False  # True after shipfold itself, not a command, has modified the work tree.

        self._context = context
        self._sandbox_settings = context.host_settings.sandbox
        self._base_variables = environment.build_variables(self._sandbox_settings, self.paths)
        self.services = ServiceGroup(
            context.run.settings.services,
            self.paths,
            self._base_variables,
            context.redactor,
            lambda: self._shell,
            lambda: self._policy,
        )
        self._history = GitHistory()
        self._tree_id = ""  # Of `commit`.
        self._submodule_entries: dict[str, TreeEntry] = {}
        self._initial_fingerprints: dict[str, safe_files.StatFingerprint] = {}
        self._changed_paths: set[str] | None = set()  # Since the last scan. None if any path may have changed.
        self._scan_lock = anyio.Lock(fast_acquire=True)
        self._running_command_count = 0
        self._extra_shells: list[Shell] = []  # Those of running commands that have additional grants.

    # Commands

    async def run_command(
        self, command: str, timeout_seconds: float, env: dict[str, str] | None = None
    ) -> CommandResult:
        """Run `command` in the sandbox, with `env` added to its environment. Its output is redacted."""
        try:
            notice = await self.services.restart_exited_services()
            variables = self.services.variables | (env or {})
            result = await self._run_redacted_command(self._shell, command, timeout_seconds, variables)
            return replace(result, output=notice + result.output)
        finally:
            self._mark_used()

    async def start_services(self) -> str:
        """Start the run's services, which last until `services.stop_services` or until the workspace closes.

        Return the error message if one does not start, or "". On the base commit no agent's change can have
        caused that, so raise ServiceStartError, which halts the run.
        """
        if not self.services.definitions:
            return ""
        self._mark_used()
        self.env["SHIPFOLD_SERVICES"] = str(self.services.variables_file)
        try:
            await self.services.start_services()
        except ServiceStartError as error:
            if self.commit == self._context.run.start_event.base:
                raise
            return str(error)
        finally:
            self.write_file(str(self.services.variables_file), self.services.format_exports().encode())
        return ""

    async def run_privileged_command(
        self,
        command: str,
        timeout_seconds: float,
        env: dict[str, str],
        read_paths: Sequence[Path],
        write_paths: Sequence[Path],
    ) -> CommandResult:
        """Run a command that has credentials in a separate sandbox, with the network and the additional paths."""
        self._mark_used()
        async with self._open_extra_shell(read_paths, write_paths, has_full_network=True) as shell:
            return await self._run_redacted_command(shell, command, timeout_seconds, env)

    @asynccontextmanager
    async def start_command(
        self,
        command: str,
        *,
        use_pipes: bool = False,
        env: dict[str, str] | None = None,
        read_paths: Sequence[Path] = (),
        write_paths: Sequence[Path] = (),
        allowed_addresses: Sequence[Address] = (),
    ) -> AsyncIterator[RunningCommand]:
        """Start `command`, and kill it when the block exits.

        `read_paths`, `write_paths` and `allowed_addresses` are granted to this command only. Such a command can
        connect to the services, but lacks their variables: a request sets those, and must not control it.
        """
        command = unmask_command(command, self._context.host_settings.command_secrets)
        async with AsyncExitStack() as stack:
            if read_paths or write_paths or allowed_addresses:
                addresses = [*allowed_addresses, *await self.services.list_host_addresses()]
                shell = await stack.enter_async_context(
                    self._open_extra_shell(read_paths, write_paths, allowed_addresses=addresses)
                )
                await stack.enter_async_context(self.services.forward_ports(shell))
            else:
                shell = self._shell
                env = self.services.variables | (env or {})
            variables = self._base_variables | self.env | (env or {})
            with self.track_command():
                async with shell.start_command(command, variables, use_pipes=use_pipes) as running_command:
                    yield RedactedCommand(
                        running_command.process, running_command.log_file, self._context.redactor
                    )

    @contextmanager
    def track_command(self) -> Iterator[None]:
        """Record that a process may change any file at any time until the block exits."""
        self.is_used = True
        self._running_command_count += 1
        try:
            yield
        finally:
            self._changed_paths = None
            self._running_command_count -= 1

    async def connect_port(self, port: int) -> SocketStream:
        """Connect to a server that one of this workspace's commands runs. Raise OSError if there is none."""
        for shell in (*self._extra_shells, self._shell):
            loopback = await shell.get_loopback()
            # On the host's loopback, other ports belong to the user.
            if loopback.is_private or port in self._context.ports:
                with suppress(OSError):
                    return await loopback.connect_port(port)
        raise ConnectionRefusedError(f"no command in the sandbox listens on port {port}")

    async def _run_redacted_command(
        self, shell: Shell, command: str, timeout_seconds: float, env: dict[str, str]
    ) -> CommandResult:
        """Run `command` with its passwords restored, and redact its output before anything truncates it."""
        command = unmask_command(command, self._context.host_settings.command_secrets)
        result = await shell.run_command(command, self._base_variables | self.env | env, timeout_seconds)
        output = self._context.redactor.redact_text(result.output, is_incomplete=result.exit_status is None)
        return replace(result, output=output)

    @asynccontextmanager
    async def _open_extra_shell(
        self,
        read_paths: Sequence[Path],
        write_paths: Sequence[Path],
        *,
        has_full_network: bool = False,
        allowed_addresses: Sequence[Address] = (),
    ) -> AsyncIterator[Shell]:
        """Yield a separate shell whose policy is the workspace's plus the given grants."""
        policy = replace(
            self._policy,
            read_paths=(*self._policy.read_paths, *read_paths),
            write_paths=(*self._policy.write_paths, *write_paths),
            network=has_full_network or self._policy.network,
            allowed_addresses=(*self._policy.allowed_addresses, *allowed_addresses),
        )
        async with aclosing(self._create_shell(policy)) as shell:
            self._extra_shells.append(shell)
            try:
                yield shell
            finally:
                self._extra_shells.remove(shell)

    @cached_property
    def _policy(self) -> Policy:
        objects_directory = self._context.store.git_directory / "objects"
        return environment.build_policy(
            self._sandbox_settings, self.paths, self._context.host.home, objects_directory
        )

    @cached_property
    def _shell(self) -> Shell:
        return self._create_shell(self._policy)

    def _create_shell(self, policy: Policy) -> Shell:
        return Shell(self._sandbox_settings, policy, self.root, self.pool_entry.lock_descriptor)

    def _mark_used(self) -> None:
        """Record that any file may have changed."""
        self.is_used = True
        self._changed_paths = None

    # Files

    def resolve_relative_path(self, path: str) -> str:
        """Return `path` relative to `root`, with symlinks resolved.

        Raise InvalidInputError if it is outside `root` or in a `.git` directory.
        """
        real_path = Path(os.path.realpath(self.root / path))
        if not real_path.is_relative_to(self.root) or ".git" in real_path.relative_to(self.root).parts:
            raise InvalidInputError(f"{path} is outside the project's files; use a path relative to its root")
        return str(real_path.relative_to(self.root))

    def read_file(self, path: str) -> bytes:
        """Return the content of `path`, which is in `root` or in `temp_directory`, or raise InvalidInputError."""
        try:
            with safe_files.open_parent_directory(*self._split_path(path)) as (parent, name):
                return safe_files.read_file(parent, name)
        except FileNotFoundError as error:
            raise InvalidInputError(f"{path} does not exist") from error
        except OSError as error:
            raise InvalidInputError(f"{path} cannot be read: {error.strerror}") from error

    def write_file(self, path: str, data: bytes) -> None:
        """Write `data` to `path`, which is in `root` or in `temp_directory`, and create its parent directories.

        Raise OSError on a disk failure, and InvalidInputError on any other failure.
        """
        base_directory, relative_path = self._split_path(path)
        if base_directory == self.root:
            for ancestor in Path(relative_path).parents:
                entry = self.listing.get(str(ancestor))
                if entry and entry[0] == SUBMODULE_MODE:
                    raise InvalidInputError(f"{path} is in the submodule {ancestor}, which this run cannot change")
            self.is_used = self.is_edited = True
            if self._changed_paths is None or relative_path.endswith((".gitignore", ".gitattributes")):
                self._changed_paths = None
            else:
                self._changed_paths.add(relative_path)
        try:
            with safe_files.open_parent_directory(base_directory, relative_path, create_parents=True) as location:
                safe_files.write_file(*location, data)
        except OSError as error:
            if error.errno in safe_files.DISK_ERRNOS:
                raise
            raise InvalidInputError(f"{path} cannot be written: {error.strerror}") from error

    def _split_path(self, path: str) -> tuple[Path, str]:
        """Return `temp_directory` or `root`, whichever contains `path`, and `path` relative to it."""
        if Path(os.path.normpath(path)).is_relative_to(self.temp_directory):
            return self.temp_directory, os.path.relpath(path, self.temp_directory)
        return self.root, self.resolve_relative_path(path)

    # Commits

    async def run_git(
        self, *arguments: str, input: bytes = b"", allowed_statuses: tuple[int, ...] = (0,)
    ) -> bytes:
        """Run git on the work tree, outside the sandbox. No command may be running in this workspace."""
        self._mark_used()
        self.is_edited = True
        return await work_tree.run_git_in_work_tree(
            self.pool_entry, self._context.store, *arguments, input=input, allowed_statuses=allowed_statuses
        )

    async def write_tree(self) -> str:
        """Write the current files to the local commit store, and return their tree id."""
        async with self._scan_lock:
            changed_paths = None if self._running_command_count else self._changed_paths
            self._changed_paths = set()
            if changed_paths == set():
                return self.scanner.tree_id
            return await run_sync(self._scan_files, changed_paths)

    async def create_snapshot(self) -> str:
        """Commit and upload the current files, and return the commit id. Return "" if no file has changed."""
        tree_id = await self.write_tree()
        new_objects = list(self.scanner.pending_objects.values())
        self.scanner.pending_objects = {}
        if tree_id == self._tree_id:
            return ""
        message = f"Snapshot {self._context.task.id}"
        author = self._context.run.start_event.author
        self.commit = await self._context.store.create_commit(tree_id, self.commit, message, author, new_objects)
        self._tree_id = tree_id
        return self.commit

    def exclude_from_snapshots(self, fingerprints: pool.Fingerprints) -> None:
        """Exclude the files in `fingerprints` from snapshots for as long as they are unmodified."""
        self.scanner.excluded_files |= {
            path.removeprefix("tree/"): fingerprint
            for path, fingerprint in fingerprints.items()
            if fingerprint and path.startswith("tree/")
        }

    def _scan_files(self, changed_paths: set[str] | None) -> str:
        tree_id = self.scanner.scan_tree(changed_paths)
        if changed_paths is None:
            self.scanner.omitted_files |= find_submodule_edits(
                self.root, self._submodule_entries, self._initial_fingerprints
            )
        self._context.store.write_objects(self.scanner.pending_objects.values())
        return tree_id

    # Lifecycle

    async def check_out_commit(self, commit: str, visible_head: str) -> None:
        """Check out `commit`, with HEAD at `visible_head`. Retain the outputs of a setup that is still valid."""
        store = self._context.store
        pool_entry = self.pool_entry
        self.commit = commit
        self._tree_id = await store.get_tree_id(commit)
        commit_entries = await store.list_tree(commit)
        self._submodule_entries = await store.list_submodule_entries(commit_entries)
        self.listing = commit_entries | self._submodule_entries
        self._history = await load_history(self._context, visible_head)

        await run_sync(pool_entry.load_state)
        if pool_entry.setup_key and pool_entry.setup_key != await run_sync(
            self.compute_setup_key, pool_entry.setup_inputs
        ):
            pool_entry.invalidate_setup()
        await work_tree.check_out_tree(pool_entry, store, commit, commit_entries, self._submodule_entries)
        work_tree.create_git_directory(pool_entry, store, visible_head, self._history)

        self._initial_fingerprints = {
            path: fingerprint for path, (_, fingerprint) in pool_entry.tracked_files.items()
        }
        file_mb = self._context.run.settings.file_mb
        self.scanner = TreeScanner(self.root, self._tree_id, commit_entries, self._initial_fingerprints, file_mb)
        self.scanner.find_secret_name = self._context.redactor.find_secret_name
        self.scanner.read_blob = lambda blob_id: from_thread.run(store.run_cached_git, "cat-file", "blob", blob_id)
        if visible_head != commit:
            self.scanner.committed_entries = await store.list_tree(visible_head)
        self.exclude_from_snapshots(pool_entry.setup_outputs)
        self.create_symlinks()
        if self.purpose == "agent":
            self._write_attachments()

    def create_symlinks(self) -> None:
        """Create the symlinks to granted files and caches, and exclude them from snapshots."""
        entry_directory = self.pool_entry.directory
        self.paths.cache_directory.mkdir(parents=True, exist_ok=True)
        for link, target in environment.list_symlinks(self._sandbox_settings, self.paths).items():
            path = str(link.relative_to(entry_directory))
            if target.parent == self.paths.cache_directory:
                with suppress(FileExistsError):
                    target.mkdir()
            with (
                suppress(OSError),
                safe_files.open_parent_directory(entry_directory, path, create_parents=True) as (parent, name),
            ):
                os.symlink(target, name, dir_fd=parent)
                self.exclude_from_snapshots({path: safe_files.get_fingerprint(os.lstat(link))})

    def compute_setup_key(self, inputs: SetupInputs) -> str:
        """Return the cache key of the run's setup for the initial commit on this host."""
        host_inputs = (
            msgspec.json.encode(self._sandbox_settings).decode(),
            *environment.list_host_inputs(self._sandbox_settings, self.paths),
            *self._history.list_tags(),  # An installer may derive the project's version from them.
        )
        return compute_setup_key(inputs, self.listing, self._context.run.gates.setup, host_inputs)

    async def close_shell(self) -> None:
        """Stop the services and the shell, if they have been started."""
        await self.services.stop_services()
        if "_shell" in vars(self):
            await self._shell.aclose()

    def _write_attachments(self) -> None:
        """Write the attachments of the spec to the directory that `$SHIPFOLD_SPEC` names."""
        spec_directory = self.temp_directory / "spec"
        self.env["SHIPFOLD_SPEC"] = str(spec_directory)
        for attachment in self._context.run.start_event.spec.attachments:
            segments = (segment for segment in attachment.name.split("/") if segment != "..")
            self.write_file(str(spec_directory.joinpath(*segments)), attachment.data or attachment.text.encode())


@lru_cache(maxsize=1)
def _remove_stale_entries_hourly(home: Path, _hour: float) -> None:
    pool.remove_stale_entries(home)


@asynccontextmanager
async def open_workspace(
    context: TaskContext, commit: str, purpose: WorkspacePurpose = "agent", visible_head: str = ""
) -> AsyncIterator[Workspace]:
    """Yield a workspace that has the files of `commit`. Raise HaltError if no sandbox backend is available.

    `visible_head` is the commit that HEAD refers to for commands. It defaults to `commit`.
    """
    backends.select_backend(context.host_settings.sandbox)  # Halt before the task spends any of its budget.
    await context.load_secrets()
    await run_sync(_remove_stale_entries_hourly, context.host.home, time.time() // 3600)
    pool_directory = context.host.home.resolve() / "work" / compute_digest(context.run.start_event.repo)
    with pool.acquire_pool_entry(pool_directory, purpose) as pool_entry:
        workspace = Workspace(context, pool_entry, purpose)
        await workspace.check_out_commit(commit, visible_head or commit)
        try:
            async with workspace.exit_stack:
                yield workspace
        finally:
            with anyio.CancelScope(shield=True):
                await workspace.close_shell()
                await run_sync(pool_entry.save_state)
