"""Formats the `--set` flags that a halt reason suggests."""

import json
import shlex
from collections.abc import Iterable

from shipfold.events.settings import Settings


def format_set_flag(key: str, values: Iterable[str]) -> str:
    """Return a shell-quoted flag that sets the list setting `key` to `values`."""
    return f"--set {shlex.quote(f'{key}={json.dumps(list(values))}')}"


def format_allow_skips_flag(settings: Settings, names: Iterable[str]) -> str:
    """Return a flag that appends `names` to `settings.allow_skips_without`."""
    return format_set_flag("allow_skips_without", [*settings.allow_skips_without, *names])
