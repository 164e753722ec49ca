"""An OTLP/HTTP collector that records the spans, metrics and logs that it receives."""

import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


@dataclass(frozen=True)
class ReceivedSpan:
    """A span with hexadecimal ids. `parent_id` is empty if it has no parent."""

    name: str
    trace_id: str
    id: str
    parent_id: str
    error: str
    attributes: dict


def decode_attributes(key_values):
    """Convert a list of OTLP KeyValue messages to a dict."""
    return {pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in key_values}


def _decode_span(span):
    return ReceivedSpan(
        name=span.name,
        trace_id=span.trace_id.hex(),
        id=span.span_id.hex(),
        parent_id=span.parent_span_id.hex(),
        error=span.status.message,
        attributes=decode_attributes(span.attributes),
    )


class MockCollector(ThreadingHTTPServer):
    """Listens on a free loopback port. `metrics` has the latest export of each metric, by name."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _OtlpHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.spans = []
        self.metrics = {}
        self.logs = []
        self._spans_received = threading.Condition()

    def record_spans(self, request):
        with self._spans_received:
            for resource in request.resource_spans:
                for scope in resource.scope_spans:
                    self.spans += map(_decode_span, scope.spans)
            self._spans_received.notify_all()

    def record_metrics(self, request):
        for resource in request.resource_metrics:
            for scope in resource.scope_metrics:
                self.metrics |= {metric.name: metric for metric in scope.metrics}

    def record_logs(self, request):
        for resource in request.resource_logs:
            for scope in resource.scope_logs:
                self.logs += scope.log_records

    def find_spans(self, name_prefix):
        return [span for span in self.spans if span.name.startswith(name_prefix)]

    def find_root_spans(self):
        """Return the spans whose parent has not been received."""
        span_ids = {span.id for span in self.spans}
        return [span for span in self.spans if span.parent_id not in span_ids]

    def wait_for_span(self, name_prefix):
        with self._spans_received:
            spans = self._spans_received.wait_for(lambda: self.find_spans(name_prefix), timeout=120)
        assert spans, f"timed out waiting for a span with name prefix {name_prefix!r}"


class _OtlpHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.path == "/v1/traces":
            self.server.record_spans(ExportTraceServiceRequest.FromString(body))
        elif self.path == "/v1/metrics":
            self.server.record_metrics(ExportMetricsServiceRequest.FromString(body))
        else:
            self.server.record_logs(ExportLogsServiceRequest.FromString(body))
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass
