"""Runs and task journals as OpenTelemetry spans and measurements."""
