"""Exports runs as OpenTelemetry traces, metrics and logs."""
