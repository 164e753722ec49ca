"""Formats per-stage statistics as a table, which shows the stages that cost time or money and find nothing."""

from shipfold.projections.formatting import format_duration
from shipfold.projections.reports.stage_statistics import StageStatistics

_HEADERS = ("workflow", "stage", "runs", "tasks", "hits", "hit rate", "findings", "time", "per task", "cost")
_LEFT_ALIGNED_COLUMN_COUNT = 2


def format_stage_table(stages: list[StageStatistics]) -> str:
    """Return a text table with one row for each of `stages`."""
    if not stages:
        return "no stage has run yet: try `shipfold demo`\n"
    rows = [_HEADERS, *map(_format_cells, stages)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        cells = [
            cell.ljust(widths[index]) if index < _LEFT_ALIGNED_COLUMN_COUNT else cell.rjust(widths[index])
            for index, cell in enumerate(row)
        ]
        lines.append("  ".join(cells))
    return "\n".join([*lines, "", "A hit is a task that rejected the work.", ""])


def _format_cells(statistics: StageStatistics) -> tuple[str, ...]:
    return (
        statistics.workflow,
        statistics.stage,
        str(statistics.run_count),
        str(statistics.task_count),
        "-" if statistics.hit_rate is None else str(statistics.hit_count),
        "-" if statistics.hit_rate is None else f"{statistics.hit_rate:.0%}",
        str(statistics.finding_count) if statistics.kind == "judge" else "-",
        format_duration(statistics.seconds),
        format_duration(statistics.seconds / statistics.task_count),
        statistics.spend.formatted_cost,
    )
