"""Runs judges, validates the evidence that they cite, and derives their verdicts."""
