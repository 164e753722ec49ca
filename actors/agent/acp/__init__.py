"""Runs external agents over the Agent Client Protocol."""
