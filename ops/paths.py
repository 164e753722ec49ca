"""Locates SHIPFOLD_HOME, the directory that contains all of shipfold's state."""

import os
from pathlib import Path

lazy import platformdirs

from shipfold.events.errors import InvalidInputError


def get_home_directory() -> Path:
    """Return SHIPFOLD_HOME as an absolute path, creating it if necessary. Raises InvalidInputError on failure."""
    configured_path = os.environ.get("SHIPFOLD_HOME") or platformdirs.user_data_path("shipfold")
    directory = Path(configured_path).expanduser().resolve()
    try:
        directory.mkdir(parents=True, exist_ok=True, mode=0o700)
    except OSError as error:
        raise InvalidInputError(f"cannot use {directory} as SHIPFOLD_HOME: {error.strerror}") from error
    return directory
