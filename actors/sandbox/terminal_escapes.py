"""Finds and removes the escape sequences with which commands colour their output and control a terminal."""

import re

# The sequences of ECMA-48. Output is read while it is being written, so one can be cut off by the end of the text.
ESCAPE_SEQUENCE = re.compile(
    r"\x1b(?:"
    r"\[[0-?]*[ -/]*(?:[@-~]|\Z)"  # Colours and cursor movement.
    r"|\][^\x07\x1b\n]*(?:\x07|\x1b\\|\x1b?\Z)"  # Hyperlinks and window titles.
    r"|[()](?:[0-~]|\Z)"  # Character sets, which `tput sgr0` resets.
    r"|[78=>M\\]"  # Saved cursor positions and keypad modes.
    r")?"
)


def strip_escape_sequences(text: str) -> str:
    """Return `text` without escape sequences. The text that they format is retained."""
    return ESCAPE_SEQUENCE.sub("", text)
