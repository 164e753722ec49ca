"""Runs the setup commands, unless the workspace has unmodified outputs of a setup with the same inputs."""

from collections.abc import Awaitable, Callable

import anyio
from anyio.to_thread import run_sync

from shipfold.actors.sandbox.command import truncate_middle
from shipfold.actors.workspace import download_cache
from shipfold.actors.workspace.pool import Fingerprints
from shipfold.actors.workspace.setup_cache.inputs import find_setup_inputs
from shipfold.actors.workspace.snapshot import TIMESTAMP_RESOLUTION_NS
from shipfold.actors.workspace.workspace import Workspace
from shipfold.projections.state.run import RunState

_MAX_ERROR_OUTPUT_CHARACTERS = 3000


async def run_setup[Failure](
    run: RunState, workspace: Workspace, run_command: Callable[[str], Awaitable[Failure | None]]
) -> Failure | None:
    """Call `run_command` with each setup command of `run`, and return the first failure that it returns.

    Return None on success. Setup is cached only in a workspace that has not been used yet.
    """
    is_unused = not workspace.is_used
    if is_unused and workspace.pool_entry.setup_key:
        return None
    if is_unused and workspace.purpose == "gate":
        cache_directory = workspace.paths.cache_directory
        await run_sync(download_cache.seed_gate_cache, workspace.shared_cache_directory, cache_directory)
        workspace.create_symlinks()
    for command in run.gates.setup:
        if (failure := await run_command(command)) is not None:
            return failure
    if is_unused:
        await _cache_setup(workspace, run.gates.setup)
        is_base_gate = workspace.purpose == "gate" and workspace.commit == run.start_event.base
        if is_base_gate and workspace.pool_entry.setup_key:
            workspace.exit_stack.push_async_callback(run_sync, _publish_download_cache, workspace)
    return None


async def run_agent_setup(run: RunState, workspace: Workspace) -> str:
    """Run setup, and return the output of the failed command, or "" on success.

    A failure does not raise, because the agent's task may be to repair setup.
    """

    async def run_command(command: str) -> str | None:
        result = await workspace.run_command(command, run.settings.gate_seconds)
        if result.exit_status == 0:
            return None
        output = truncate_middle(result.output, _MAX_ERROR_OUTPUT_CHARACTERS)
        return f"$ {command}\n{output}\n[{result.exit_description}]"

    return await run_setup(run, workspace, run_command) or ""


async def _cache_setup(workspace: Workspace, commands: tuple[str, ...]) -> None:
    """Record the inputs and outputs of `commands`. Later tasks reuse the outputs until either changes."""
    initial_tree_id = workspace.scanner.tree_id
    outputs = await run_sync(_list_setup_outputs, workspace)
    workspace.exclude_from_snapshots(outputs)
    if workspace.is_used:
        await anyio.sleep(TIMESTAMP_RESOLUTION_NS / 1e9)
        if await workspace.write_tree() != initial_tree_id:
            return  # Setup modified tracked files, and the next checkout would revert them.
    output_paths = [path.removeprefix("tree/") for path in outputs if path.startswith("tree/")]
    inputs = await run_sync(find_setup_inputs, commands, workspace.root, workspace.listing, output_paths)
    setup_key = await run_sync(workspace.compute_setup_key, inputs)
    workspace.pool_entry.setup_outputs = outputs
    workspace.pool_entry.setup_inputs = inputs
    workspace.pool_entry.setup_key = setup_key


def _list_setup_outputs(workspace: Workspace) -> Fingerprints:
    """Return the untracked files in the work tree, and all files in the home and cache directories."""
    outputs: Fingerprints = {}
    for subdirectory in ("tree", "home", "cache"):
        outputs.update(workspace.pool_entry.list_fingerprints(subdirectory))
    for path in workspace.listing:
        outputs.pop(f"tree/{path}", None)
    return outputs


def _publish_download_cache(workspace: Workspace) -> None:
    """Share the cache of a gate on the base commit. That commit is the user's code, so the cache is trusted."""
    if workspace.is_edited:
        return
    pool_entry = workspace.pool_entry
    outputs = {
        path: fingerprint
        for path, fingerprint in pool_entry.setup_outputs.items()
        if not path.startswith("cache/")
    }
    pool_entry.setup_outputs = outputs | dict(pool_entry.list_fingerprints("cache"))
    download_cache.publish_gate_cache(workspace.paths.cache_directory, workspace.shared_cache_directory)
