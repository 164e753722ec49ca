"""Computes the next event of a run from its state."""
