"""Runs gate commands and the deterministic checks that decide whether a commit may be merged or delivered."""
