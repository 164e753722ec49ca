"""Finds the secret values of a run, and removes them from command output and free text."""
