"""Folds from events to state. They never evaluate a workflow expression, and never raise."""
