"""Aggregates attempt results into metrics per setup, and formats them."""

from collections import Counter
from statistics import median

from rich.console import Console
from rich.table import Table

COLUMNS = ("setup", "passed", "false done", "halts", "impossible halted", "errors", "cost", "median time")


def summarize_results(results):
    """Return the metrics of one setup's `results`. A result with an error counts only towards `errors`."""
    scored_results = [result for result in results if result.outcome != "error"]
    possible_counts = Counter(result.outcome for result in scored_results if not result.is_impossible)
    impossible_counts = Counter(result.outcome for result in scored_results if result.is_impossible)
    false_done_count = possible_counts["false-done"] + impossible_counts["false-done"]
    delivered_count = possible_counts["passed"] + false_done_count
    costs = [result.cost for result in scored_results]
    durations = [result.seconds for result in scored_results]
    return {
        "possible": possible_counts.total(),
        "passed": possible_counts["passed"],
        "pass_rate": possible_counts["passed"] / possible_counts.total() if possible_counts else None,
        "delivered": delivered_count,
        "false_done": false_done_count,
        "false_done_rate": false_done_count / delivered_count if delivered_count else None,
        "halts": possible_counts["halted"],
        "impossible": impossible_counts.total(),
        "impossible_halted": impossible_counts["halted"],
        "errors": len(results) - len(scored_results),
        "cost": None if None in costs else round(sum(costs), 4),
        "tokens": sum(result.tokens for result in scored_results),
        "seconds": round(sum(durations), 1),
        "median_seconds": round(median(durations), 1) if durations else None,
    }


def format_result_line(result):
    """Return a progress line for `result`. For a halt or error, it includes the first line of the reason."""
    line = f"{result.setup_name} {result.task_name}: {result.outcome}"
    reason = result.reason.strip().partition("\n")[0]
    if reason and result.outcome in ("halted", "error"):
        line += f" ({reason})"
    return line


def print_summary_table(summaries):
    """Print one row for each of `summaries`, which maps setup names to their metrics."""
    table = Table(*COLUMNS, box=None)
    for setup_name, summary in summaries.items():
        table.add_row(
            setup_name,
            _format_ratio(summary["passed"], summary["possible"]),
            _format_ratio(summary["false_done"], summary["delivered"]),
            str(summary["halts"]),
            _format_ratio(summary["impossible_halted"], summary["impossible"]),
            str(summary["errors"]),
            f"unknown ({summary['tokens']:,} tokens)" if summary["cost"] is None else f"${summary['cost']:.2f}",
            "-" if summary["median_seconds"] is None else f"{summary['median_seconds']:.0f} s",
        )
    Console(width=200).print(table)


def _format_ratio(count, total):
    return f"{count}/{total} ({count / total:.0%})" if total else "-"
