"""Loads, merges and validates settings, and detects defaults for those that the user did not set."""
