"""Loads, validates and renders workflow files. The built-in workflows are the TOML files in this package."""
