"""Workspaces: pooled private checkouts, the environment of their commands, setup and snapshots."""
