"""Defines the `shipfold report` command and its options."""

from pathlib import Path

import click

from shipfold.events.errors import InvalidInputError
from shipfold.ops.command_options import json_option, optional_run_argument, wrap_async_command
lazy from shipfold.bus.connection import Bus
lazy from shipfold.ops import bootstrap
lazy from shipfold.ops.queries import run_lookup
lazy from shipfold.ops.queries.stage_statistics import collect_stage_statistics
lazy from shipfold.ops.terminal import print_json, print_progress, print_result
lazy from shipfold.ops.views.html_report import render_html_report
lazy from shipfold.ops.views.stage_report import format_stage_table
lazy from shipfold.projections.reports.markdown import build_report_data, render_markdown_report


@click.command("report")
@optional_run_argument
@click.option("--html", "as_html", is_flag=True, help="One HTML file, with screenshots, gate output and the diff.")
@click.option(
    "--output",
    "-o",
    "output_path",
    type=click.Path(path_type=Path),
    help="Write to this file. A .html suffix implies --html.",
)
@click.option(
    "--stages", "by_stage", is_flag=True, help="Each stage's hit rate, time and cost, over all runs or over RUN."
)
@json_option
@wrap_async_command
async def command(
    id_prefix: str | None, as_html: bool, output_path: Path | None, by_stage: bool, as_json: bool
) -> None:
    """Write a run's evidence report, as Markdown or HTML."""
    if output_path and output_path.suffix.lower() in (".html", ".htm"):
        as_html = True
    if by_stage and as_html:
        raise InvalidInputError("--stages supports text and --json output, but not HTML")
    async with bootstrap.open_bus() as bus:
        if by_stage:
            text, data = await _build_stage_report(bus, id_prefix)
        else:
            text, data = await _build_evidence_report(bus, id_prefix, as_html, embed_html=output_path is None)
    if output_path:
        try:
            output_path.write_text(text, encoding="utf-8")
        except OSError as error:
            raise InvalidInputError(f"cannot write {output_path}: {error.strerror}") from error
        print_progress(f"wrote {output_path}")
    if as_json:
        print_json(data)
    elif not output_path:
        print_result(text.rstrip("\n"))


async def _build_stage_report(bus: Bus, id_prefix: str | None) -> tuple[str, object]:
    """Return the stage statistics as a text table and as JSON data. Print a warning for each unreadable run."""
    statistics, errors = await collect_stage_statistics(bus, id_prefix)
    for run_id, error_message in errors.items():
        print_progress(f"{run_id} cannot be read, and is omitted: {error_message}")
    return format_stage_table(statistics), statistics


async def _build_evidence_report(
    bus: Bus, id_prefix: str | None, as_html: bool, *, embed_html: bool
) -> tuple[str, object]:
    """Return the report as Markdown or HTML text, and as JSON data, which includes any HTML if `embed_html`."""
    run = (await run_lookup.load_live_run(bus, id_prefix)).run
    text = render_markdown_report(run)
    data = build_report_data(run) | {"markdown": text}
    if as_html:
        text = await render_html_report(bus, run)
        if embed_html:
            data["html"] = text
    return text, data
