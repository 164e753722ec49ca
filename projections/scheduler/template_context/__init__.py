"""Explicit mappings from the names in workflow templates and expressions to Python values.

Those names are stored in `run.started` and in users' workflow files, where an unknown one renders as empty text.
So every string in the `*_types` modules is a public contract: rename the Python attribute, and keep the string.
"""
