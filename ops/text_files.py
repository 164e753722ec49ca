"""Reads and decodes user-written text files, such as specs, settings and workflows."""

import tomllib
from pathlib import Path
from typing import Any

from shipfold.events.errors import InvalidInputError
from shipfold.events.limits import MAX_SPEC_BYTES, MIB
from shipfold.projections.text_encoding import detect_encoding


def decode_text(data: bytes, source_name: str) -> str:
    """Decode `data` and normalize its line endings to LF.

    Raises InvalidInputError, naming `source_name`, if `data` exceeds MAX_SPEC_BYTES or is not text.
    """
    if len(data) > MAX_SPEC_BYTES:
        raise InvalidInputError(f"{source_name} is over the limit of {MAX_SPEC_BYTES // MIB} MiB")
    try:
        text = data.decode(detect_encoding(data))
    except UnicodeDecodeError as error:
        raise InvalidInputError(
            f"{source_name} is not UTF-8 text (byte {error.start}): save it as UTF-8"
        ) from error
    if "\0" in text:
        raise InvalidInputError(f"{source_name} is not UTF-8 text: save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path) -> str:
    """Return the text in `path`. Raises InvalidInputError if it cannot be read or decoded."""
    try:
        with path.open("rb") as file:
            return decode_text(file.read(MAX_SPEC_BYTES + 1), str(path))
    except OSError as error:
        raise InvalidInputError(f"cannot read {path}: {error.strerror}") from error


def parse_toml(text: str, source_name: str) -> dict[str, Any]:
    """Parse `text` as TOML. Raises InvalidInputError, naming `source_name`, on a syntax error."""
    try:
        return tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InvalidInputError(f"{source_name} is not valid TOML: {error}") from error


def read_toml(path: Path) -> dict[str, Any]:
    """Read and parse the TOML file at `path`."""
    return parse_toml(read_text(path), str(path))
