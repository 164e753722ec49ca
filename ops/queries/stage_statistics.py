"""Aggregates per-stage statistics over runs."""

from shipfold.bus.connection import Bus
from shipfold.ops.queries import run_lookup
from shipfold.projections.reports.stage_statistics import StageStatistics, accumulate_stage_statistics


async def collect_stage_statistics(
    bus: Bus, id_prefix: str | None
) -> tuple[list[StageStatistics], dict[str, str]]:
    """Return the statistics of each executed stage, and an error message for each unreadable run by its id.

    The statistics cover the run that matches `id_prefix`, or all runs if there is no `id_prefix`.
    """
    errors: dict[str, str] = {}
    if id_prefix:
        runs = [(await run_lookup.load_run(bus, id_prefix)).state]
    else:
        runs, errors = await run_lookup.load_all_runs(bus)
    totals: dict[tuple[str, str], StageStatistics] = {}
    for run in runs:
        accumulate_stage_statistics(totals, run)
    executed_stages = [statistics for statistics in totals.values() if statistics.task_count]
    return sorted(executed_stages, key=lambda statistics: statistics.workflow), errors
