"""One module for each subcommand, which defines `command`.

`shipfold --help` imports every module, so each imports its implementation lazily.
"""
