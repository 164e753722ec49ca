"""Deletes the blobs, git stores and workspaces that no run needs. Events are never deleted."""

import tempfile
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

from anyio.to_thread import run_sync
from msgspec import Struct, field

from shipfold.actors import safe_files
from shipfold.actors.git.cli import GitCommandError, run_git
from shipfold.actors.git.commit_store import CommitStore
from shipfold.actors.git.objects import SUBMODULE_MODE
from shipfold.actors.workspace import pool
from shipfold.bus.blobs import BlobInfo, BlobStore
from shipfold.bus.connection import Bus
from shipfold.bus.log import EVENT_BLOB_PREFIX, EventLog
from shipfold.events import subjects
from shipfold.events.codec import encode_json
from shipfold.events.errors import InvalidInputError, StoreCorruptedError
from shipfold.events.results import DeliveryResult, JudgeResult
from shipfold.events.run import TRUNK, RunStarted
from shipfold.ops import bootstrap
from shipfold.ops.paths import get_home_directory
from shipfold.ops.queries import run_lookup
from shipfold.ops.queries.blob_references import find_referenced_blobs
from shipfold.projections.state.run import RunState


class CollectionResult(Struct):
    """What a garbage collection deleted and retained, as `shipfold gc --json` prints it."""

    blob_count: int = field(default=0, name="blobs")
    blob_bytes: int = 0
    store_count: int = field(default=0, name="folders")  # Deleted per-run git stores on this host.
    recent_blob_count: int = field(default=0, name="young_blobs")  # Unreferenced, but below the minimum age.
    unmerged_run_ids: list[str] = field(default=[], name="unmerged")  # Stopped runs whose work was retained.
    read_errors: dict[str, str] = field(default={}, name="unreadable")  # By run id. Any entry retains all blobs.


async def collect_garbage(
    bus: Bus, discarded_run_ids: Collection[str], min_age_seconds: float, dry_run: bool
) -> CollectionResult:
    """Delete unreferenced blobs and local caches, or only count them if `dry_run`.

    Unmerged work is retained unless its run is in `discarded_run_ids`. Blobs newer than `min_age_seconds` are
    retained, because a blob is stored before the event that refers to it. Raises InvalidInputError if a discarded
    run is active.
    """
    # Blobs are listed before runs are read. A run renews any blob that it refers to later, and `delete_blob`
    # skips a renewed blob.
    inventory = {blob.name: blob for blob in await bus.blobs.list_blobs()}
    cutoff_time = time.time() - min_age_seconds
    runs, errors = await run_lookup.load_all_runs(bus)
    for run in runs:
        if run.id in discarded_run_ids and run.is_active:
            raise InvalidInputError(f"the run {run.id} is {run.state}: run `shipfold cancel {run.id}` first")

    host = bootstrap.create_host()
    result = CollectionResult()
    retained_names: set[str] = set()
    for run in runs:
        try:
            references = [] if run.id in discarded_run_ids else await _list_work_references(bus.log, run, host.id)
        except run_lookup.RUN_READ_ERRORS as error:
            errors[run.id] = str(error)
            continue
        if references and not run.is_active:
            result.unmerged_run_ids.append(run.id)
        retained_names |= await find_referenced_blobs(bus.blobs, inventory, references)
        retained_names |= await _find_evidence_blobs(bus.blobs, inventory, run)
    if any(name.startswith("root-") for name in inventory.keys() - retained_names):
        retained_names |= await _find_submodule_blobs(bus.blobs, retained_names)

    # Runs share blobs, so an unreadable run that the user has not discarded may need any of them.
    result.read_errors = {run_id: message for run_id, message in errors.items() if run_id not in discarded_run_ids}
    for blob in inventory.values():
        if result.read_errors or blob.name in retained_names or blob.name.startswith(EVENT_BLOB_PREFIX):
            continue
        if blob.store_time > cutoff_time:
            result.recent_blob_count += 1
        elif dry_run or await bus.blobs.delete_blob(blob):
            result.blob_count += 1
            result.blob_bytes += blob.size

    inactive_runs = [run for run in runs if not run.is_active and run.id not in errors]
    store_paths = [path for run in inactive_runs for path in host.get_run_directory(run.id).glob("store-*.git")]
    result.store_count = len(store_paths)
    if not dry_run:
        await bus.blobs.delete_orphaned_chunks(cutoff_time)
        may_have_running_run = bool(result.read_errors) or any(run.state == "running" for run in runs)
        await run_sync(_delete_local_caches, host.home, store_paths, may_have_running_run)
    return result


async def _list_work_references(log: EventLog, run: RunState, host_id: str) -> list[bytes]:
    """Return payloads that refer to the work of `run` that exists nowhere else or is needed to resume it."""
    if run.delivery is None or not run.is_finished:
        entries = await log.read_messages(subjects.get_run_address(run.id).subject_filter)
        entries += await log.read_messages(subjects.get_journal_filter(run.id))
        return [entry.data for entry in entries]
    branches = [branch for name, branch in run.work_branches.items() if name != TRUNK]
    heads = [branch.head for branch in branches if not branch.merged_by and branch.head != branch.base]
    if not await _is_delivery_merged(run.start_event, run.delivery, host_id):
        heads += [run.delivery.commit, run.trunk_head]
    return [head.encode() for head in heads]


async def _is_delivery_merged(start_event: RunStarted, delivery: DeliveryResult, host_id: str) -> bool:
    """Return whether the user's base branch contains `delivery`, or False if this host cannot determine that."""
    if start_event.host != host_id or not start_event.base_branch:
        return False
    base_ref = f"refs/heads/{start_event.base_branch}"
    try:
        await run_git(Path(start_event.repo), "merge-base", "--is-ancestor", delivery.branch_commit, base_ref)
    except GitCommandError, OSError:
        return False
    return True


async def _find_evidence_blobs(blobs: BlobStore, inventory: Mapping[str, BlobInfo], run: RunState) -> set[str]:
    """Return the blobs, other than commits, that the verdicts, the baseline and each gate's last run refer to."""
    verdicts = [
        task.result for task in run.tasks.values() if isinstance(task.result, JudgeResult | DeliveryResult)
    ]
    last_gate_runs = {gate_run.command: gate_run for gate_run in run.gate_runs.values()}
    payload = encode_json([verdicts, run.baseline, last_gate_runs])
    return {name for name in await find_referenced_blobs(blobs, inventory, [payload]) if "-" not in name}


async def _find_submodule_blobs(blobs: BlobStore, blob_names: set[str]) -> set[str]:
    """Return the blobs of the submodules of the base commits in `blob_names`. No event refers to them."""
    base_commits = [name.removeprefix("root-") for name in blob_names if name.startswith("root-")]
    submodule_names: set[str] = set()
    for commit in base_commits:
        with tempfile.TemporaryDirectory(dir=get_home_directory()) as directory, suppress(StoreCorruptedError):
            store = CommitStore(Path(directory), blobs)
            entries = await store.list_tree(commit)
            all_entries = entries | await store.list_submodule_entries(entries)
            submodule_names |= {
                f"root-{object_id}" for mode, object_id in all_entries.values() if mode == SUBMODULE_MODE
            }
    return submodule_names


def _delete_local_caches(home_directory: Path, store_paths: list[Path], keep_recent_workspaces: bool) -> None:
    """Delete `store_paths`, idle workspaces and unused download caches, all of which can be rebuilt."""
    for store_path in store_paths:
        # The store is renamed first, so that a partially deleted one is never opened.
        deletion_path = store_path.with_name("freeing")
        safe_files.remove_path(deletion_path)
        safe_files.remove_path(store_path.rename(deletion_path))
    if keep_recent_workspaces:
        pool.remove_stale_entries(home_directory)
    else:
        pool.remove_stale_entries(home_directory, max_idle_days=0)
    for cache_path in list(home_directory.glob("caches/*")):
        has_workspace = any(home_directory.glob(f"work/{cache_path.name}/*"))
        if not has_workspace:
            safe_files.remove_path(cache_path)
