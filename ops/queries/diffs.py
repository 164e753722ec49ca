"""Computes a run's diffs: one for the trunk, and one for each unmerged work branch."""

from shipfold.actors.runtime.run_cache import open_journal
from shipfold.bus.connection import Bus
from shipfold.ops import bootstrap
from shipfold.projections.state.run import RunState


async def get_branch_diffs(
    bus: Bus, run: RunState, *git_options: str, include_snapshots: bool = True
) -> dict[str, str]:
    """Return the output of `git diff` with `git_options` for each unmerged work branch, by branch name.

    If `include_snapshots`, a branch that an implementer is editing is diffed at its latest snapshot.
    """
    store = bootstrap.open_commit_store(bus, run.id)
    heads = {name: branch.head for name, branch in run.work_branches.items() if not branch.merged_by}
    if include_snapshots:
        for request in run.task_requests:
            if request.role == "implementer":
                journal = open_journal(bus.log, run.id, request.task_id)
                await journal.apply_new_events()
                heads[request.work_branch] = journal.state.snapshot or request.head
    diffs = {}
    for name, head in heads.items():
        diffs[name] = await store.format_diff(run.work_branches[name].base, head, *git_options)
    return diffs
