"""Starts and supervises the processes that serve runs."""
