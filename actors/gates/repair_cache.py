"""Stores the commands that replaced a repository's detected gates, for its later runs and for `shipfold init`."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from shipfold.bus.atomic_write import write_text_atomically
from shipfold.events.value_objects import compute_digest

REPAIRABLE_GATE_KINDS = ("setup", "format", "build", "test")

type CommandsByKind = dict[str, list[str]]


def compute_detection_key(gates: Mapping[str, Any]) -> str:
    """Return a digest of the unrepaired `gates`. A repair is reused only while detection has the same result."""
    return compute_digest(json.dumps([gates.get(kind) or [] for kind in REPAIRABLE_GATE_KINDS]))


def get_repair_path(home_directory: Path, repo: str, detection_key: str) -> Path:
    return home_directory / "repaired-gates" / f"{compute_digest(repo, detection_key)}.json"


def store_repair(path: Path, commands_by_kind: CommandsByKind) -> None:
    path.parent.mkdir(exist_ok=True)
    write_text_atomically(path, json.dumps(commands_by_kind, indent=1))


def load_repair(path: Path) -> CommandsByKind:
    """Return the commands in `path`. A missing or corrupt file has none, so the repair is repeated."""
    try:
        return msgspec.json.decode(path.read_bytes(), type=dict[str, list[str]])
    except FileNotFoundError, msgspec.DecodeError:
        return {}
