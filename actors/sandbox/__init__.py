"""Runs shell commands in isolation.

`policy` describes what a command may access, `backends` enforces that, and `shell` runs the commands. Nothing in
this package depends on tasks or workspaces.
"""
