"""Terminal output: results go to stdout and progress to stderr, both without control characters."""

import sys

from shipfold.events.codec import encode_json
from shipfold.projections.markup import strip_control_characters


def print_result(text: str = "") -> None:
    """Print `text` to stdout."""
    print(strip_control_characters(text), flush=True)


def print_progress(text: str = "") -> None:
    """Print `text` to stderr."""
    print(strip_control_characters(text), file=sys.stderr, flush=True)


def print_json(value: object) -> None:
    """Print `value` to stdout as one line of JSON."""
    sys.stdout.buffer.write(encode_json(value) + b"\n")
    sys.stdout.buffer.flush()


def get_first_line(text: str, max_length: int = 110) -> str:
    """Return the first non-blank line of `text`, truncated to `max_length` characters."""
    line = text.strip().partition("\n")[0]
    return line if len(line) <= max_length else line[: max_length - 3] + "..."
