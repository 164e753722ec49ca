"""Reads the standard `OTEL_*` environment variables without importing the OpenTelemetry SDK."""

import os
from importlib.util import find_spec

from shipfold.events.errors import InvalidInputError

SIGNAL_TYPES = ("traces", "metrics", "logs")


def _get_variable(suffix: str) -> str:
    return os.environ.get(f"OTEL_{suffix}".upper(), "").strip()


def _get_exporter_option(signal_type: str, option: str) -> str:
    """Return the OTLP exporter `option` for `signal_type`, falling back to its value for all signal types."""
    return _get_variable(f"EXPORTER_OTLP_{signal_type}_{option}") or _get_variable(f"EXPORTER_OTLP_{option}")


def is_export_enabled(signal_type: str) -> bool:
    """Return whether the exporter of `signal_type` is `otlp`, or is unset while an endpoint is set."""
    if _get_variable("SDK_DISABLED").lower() == "true":
        return False
    if exporter_names := _get_variable(f"{signal_type}_EXPORTER").lower():
        return "otlp" in exporter_names
    return bool(_get_exporter_option(signal_type, "ENDPOINT"))


def is_content_capture_enabled() -> bool:
    """Return whether spans may include prompts, replies and tool output."""
    value = _get_variable("INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT").lower()
    return value in ("true", "span_only", "span_and_event")


def get_otlp_protocol(signal_type: str) -> str:
    """Return "http" or "grpc". Raise InvalidInputError if the protocol is unsupported or is not installed."""
    protocol = _get_exporter_option(signal_type, "PROTOCOL").lower() or "http/protobuf"
    if protocol not in ("http/protobuf", "grpc"):
        raise InvalidInputError(f"unsupported OTLP protocol {protocol}: expected http/protobuf or grpc")
    if protocol == "grpc" and not find_spec("opentelemetry.exporter.otlp.proto.grpc"):
        raise InvalidInputError(
            "OTLP over gRPC requires the grpc extra: reinstall shipfold from its clone as '.[grpc]'"
        )
    return protocol.partition("/")[0]


def set_traces_endpoint(endpoint: str) -> None:
    """Export traces to `endpoint`. The `/v1/traces` path is optional, because viewers document either form.

    Raise InvalidInputError if `endpoint` is not an HTTP or HTTPS URL.
    """
    if not endpoint.startswith(("http://", "https://")):
        raise InvalidInputError(f"--endpoint must be a URL such as http://localhost:4318, not {endpoint}")
    url = endpoint.rstrip("/").removesuffix("/v1/traces")
    if get_otlp_protocol("traces") == "http":
        url += "/v1/traces"
    os.environ["OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"] = url


def describe_traces_endpoint() -> str:
    """Return the traces endpoint for display, without credentials."""
    endpoint = _get_exporter_option("traces", "ENDPOINT")
    return endpoint.rpartition("@")[2] or "the default OTLP port on localhost"
