"""Sends spans, metrics and logs over OTLP, as configured by the `OTEL_*` environment variables."""

import importlib
import logging
import threading
from collections.abc import Callable, Sequence
from importlib.metadata import version
from typing import Any

from opentelemetry.logs import SeverityNumber
from opentelemetry.metrics import Meter
from opentelemetry.sdk.logs import LoggerProvider
from opentelemetry.sdk.logs.export import BatchLogRecordProcessor
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import (
    NonRecordingSpan,
    SpanContext,
    SpanKind,
    Status,
    StatusCode,
    TraceFlags,
    set_span_in_context,
)

from shipfold.ops.telemetry.otel_settings import get_otlp_protocol, is_export_enabled
from shipfold.projections.traces.spans import Attributes, Measurement, MetricName, Signal, Span, TraceIds

DURATION_BUCKETS_SECONDS = (0.01, 0.05, 0.25, 1, 2.5, 5, 10, 30, 60, 120, 300, 600, 1800, 3600)
TOKEN_BUCKETS = tuple(4**exponent for exponent in range(11))
BATCH_THRESHOLD_CHARACTERS = 1_000_000  # Well below gRPC's default message limit of 4 MiB.
# The module and class of the SDK's exporter for each signal type.
_EXPORTER_CLASSES = {
    "traces": ("trace_exporter", "OTLPSpanExporter"),
    "metrics": ("metric_exporter", "OTLPMetricExporter"),
    "logs": ("log_exporter", "OTLPLogExporter"),
}

type Recorder = Callable[[float, Attributes], None]


def _create_exporter(signal_type: str) -> Any:
    """Return the SDK's exporter for `signal_type` and its configured protocol."""
    module_name, class_name = _EXPORTER_CLASSES[signal_type]
    protocol = get_otlp_protocol(signal_type)
    module = importlib.import_module(f"opentelemetry.exporter.otlp.proto.{protocol}.{module_name}")
    return getattr(module, class_name)()


def _create_recorders(meter: Meter) -> dict[MetricName, Recorder]:
    """Create an instrument on `meter` for each metric, and return the functions that record their values."""

    def create_histogram(name: str, unit: str, description: str) -> Recorder:
        buckets = DURATION_BUCKETS_SECONDS if unit == "s" else TOKEN_BUCKETS
        return meter.create_histogram(name, unit, description, explicit_bucket_boundaries_advisory=buckets).record

    return {
        "tokens": create_histogram("gen_ai.client.token.usage", "{token}", "Tokens per model call"),
        "call_time": create_histogram("gen_ai.client.operation.duration", "s", "Duration of a model call"),
        "task_time": create_histogram("shipfold.task.duration", "s", "Time from task request to result"),
        "queue_wait": create_histogram("shipfold.task.queue_wait", "s", "Time from task request to claim"),
        "cost": meter.create_counter("shipfold.cost", "{USD}", "Cost of model calls").add,
        "retries": meter.create_counter("shipfold.retries", "{retry}", "Number of retries").add,
    }


def _build_span_context(trace_id: int, span_id: int) -> SpanContext:
    return SpanContext(trace_id, span_id, is_remote=False, trace_flags=TraceFlags(TraceFlags.SAMPLED))


class OtlpClient:
    """Exports the enabled signal types. With `traces_only`, it exports traces even if they are not enabled."""

    def __init__(self, *, traces_only: bool = False) -> None:
        self._scope = InstrumentationScope("shipfold", version("shipfold"))
        default_resource = Resource.create({"service.name": "shipfold", "service.version": version("shipfold")})
        self._resource = default_resource.merge(OTELResourceDetector().detect())

        self._span_exporter: SpanExporter | None = None
        if traces_only or is_export_enabled("traces"):
            self._span_exporter = _create_exporter("traces")

        metric_readers = []
        if not traces_only and is_export_enabled("metrics"):
            metric_readers.append(PeriodicExportingMetricReader(_create_exporter("metrics")))
        self._meter_provider = MeterProvider(metric_readers, self._resource, shutdown_on_exit=False)
        self._recorders = _create_recorders(self._meter_provider.get_meter("shipfold"))

        self._logger_provider = LoggerProvider(self._resource, shutdown_on_exit=False)
        if not traces_only and is_export_enabled("logs"):
            self._logger_provider.add_log_record_processor(BatchLogRecordProcessor(_create_exporter("logs")))

        # The SDK logs every retry, and every rejection by a viewer that accepts only traces. The caller of
        # `send_signals` reports a failure once instead.
        sdk_logger = logging.getLogger("opentelemetry")
        sdk_logger.handlers = [logging.NullHandler()]
        sdk_logger.propagate = False

    def send_signals(self, trace_ids: TraceIds, signals: Sequence[Signal]) -> int:
        """Export `signals` in batches until one fails, and return the length of the exported prefix.

        This blocks while the SDK sends and retries each batch.
        """
        sent_count = 0
        batch_characters = 0
        for end_index, signal in enumerate(signals, 1):
            batch_characters += len(repr(signal))
            if batch_characters > BATCH_THRESHOLD_CHARACTERS or end_index == len(signals):
                if not self._send_batch(trace_ids, signals[sent_count:end_index]):
                    break
                sent_count = end_index
                batch_characters = 0
        return sent_count

    def start_shutdown(self) -> threading.Thread:
        """Flush the buffered metrics and logs in a daemon thread, and return the thread."""

        def shut_down_providers() -> None:
            self._meter_provider.shutdown()
            self._logger_provider.shutdown()

        thread = threading.Thread(target=shut_down_providers, daemon=True)
        thread.start()
        return thread

    def _send_batch(self, trace_ids: TraceIds, signals: Sequence[Signal]) -> bool:
        """Export the spans in `signals` and return whether the exporter succeeded.

        Measurements and logs are recorded only on success, so that a retry does not count them twice.
        """
        spans = [self._convert_span(trace_ids, signal) for signal in signals if isinstance(signal, Span)]
        if spans and self._span_exporter and self._span_exporter.export(spans) is not SpanExportResult.SUCCESS:
            return False
        for signal in signals:
            if isinstance(signal, Measurement):
                self._recorders[signal.metric](signal.value, signal.attributes)
        for span in spans:
            self._emit_log_record(span)
        return True

    def _convert_span(self, trace_ids: TraceIds, span: Span) -> ReadableSpan:
        trace_id = trace_ids.trace_id
        return ReadableSpan(
            span.name,
            _build_span_context(trace_id, span.id),
            _build_span_context(trace_id, span.parent_id) if span.parent_id else None,
            self._resource,
            {"shipfold.run": trace_ids.start_event.run_id} | span.attributes,
            kind=SpanKind.CLIENT if span.is_client else SpanKind.INTERNAL,
            status=Status(StatusCode.ERROR, span.error) if span.error else Status(),
            start_time=int(span.start_time * 1e9),
            end_time=int(max(span.start_time, span.end_time) * 1e9),
            instrumentation_scope=self._scope,
        )

    def _emit_log_record(self, span: ReadableSpan) -> None:
        """Emit a log record if `span` has an error, a verdict or a final run state."""
        attributes = dict(span.attributes or {})
        error = span.status.description
        outcome = attributes.get("shipfold.verdict") or attributes.get("shipfold.state")
        if span.context and (error or outcome):
            self._logger_provider.get_logger("shipfold").emit(
                timestamp=span.end_time,
                context=set_span_in_context(NonRecordingSpan(span.context)),
                severity_number=SeverityNumber.WARN if error else SeverityNumber.INFO,
                severity_text="WARN" if error else "INFO",
                body=f"{span.name}: {error or outcome}",
                attributes={
                    key: attributes[key] for key in ("shipfold.run", "shipfold.task") if key in attributes
                },
            )
