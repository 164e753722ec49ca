"""The user-facing layer: the command line, settings, process management, queries and views."""
