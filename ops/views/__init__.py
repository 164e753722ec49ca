"""Renders query results for the user: status, progress, the live display and reports."""
