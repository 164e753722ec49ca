"""Defines the `shipfold trace` command and its options."""

import click
lazy from anyio.to_thread import run_sync

from shipfold.events.errors import ShipfoldError
from shipfold.ops.command_options import json_option, optional_run_argument, wrap_async_command
lazy from shipfold.ops import bootstrap
lazy from shipfold.ops.queries import run_lookup
lazy from shipfold.ops.telemetry import otel_settings
lazy from shipfold.ops.telemetry.otlp import OtlpClient
lazy from shipfold.ops.telemetry.trace_reader import TraceReader
lazy from shipfold.ops.terminal import print_json, print_result
lazy from shipfold.projections.traces.spans import Span


@click.command("trace")
@optional_run_argument
@click.option("--endpoint", metavar="URL", help="The OTLP endpoint. It overrides OTEL_EXPORTER_OTLP_ENDPOINT.")
@click.option("--content", "capture_content", is_flag=True, help="Include prompts, replies and tool output.")
@json_option
@wrap_async_command
async def command(id_prefix: str | None, endpoint: str | None, capture_content: bool, as_json: bool) -> None:
    """Export a run to an OpenTelemetry collector, as one trace."""
    if endpoint:
        otel_settings.set_traces_endpoint(endpoint)
    client = OtlpClient(traces_only=True)
    capture_content = capture_content or otel_settings.is_content_capture_enabled()
    async with bootstrap.open_bus() as bus:
        run_id = await run_lookup.resolve_run_id(bus, id_prefix)
        reader = TraceReader(bus.log, run_id, capture_content=capture_content)
        spans = await _read_all_spans(reader)
    trace_ids = reader.trace.trace_ids
    exported_count = await run_sync(client.send_signals, trace_ids, spans)
    if exported_count < len(spans):
        raise ShipfoldError(
            f"failed to export the trace to {otel_settings.describe_traces_endpoint()}: "
            "start a collector there, or pass --endpoint"
        )
    trace_id = f"{trace_ids.trace_id:032x}"
    if as_json:
        print_json({"run": run_id, "trace": trace_id, "spans": len(spans)})
    else:
        print_result(f"sent {len(spans):,} spans of run {run_id} as trace {trace_id}")


async def _read_all_spans(reader: TraceReader) -> list[Span]:
    """Return all spans of the run. A span that is still open ends at the latest recorded time."""
    spans = [signal for signal in await reader.read_new_signals() if isinstance(signal, Span)]
    end_time = max([reader.trace.run.update_time, *(span.end_time for span in spans)])
    return spans + [signal for signal in reader.trace.end_open_spans(end_time) if isinstance(signal, Span)]
