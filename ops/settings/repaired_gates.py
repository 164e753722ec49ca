"""Applies the commands that a planner found in an earlier run to a repository's detected gates."""

from typing import NamedTuple

from shipfold.actors.gates import repair_cache
from shipfold.ops.paths import get_home_directory
from shipfold.ops.settings.config import SettingsLayer


class ResolvedGates(NamedTuple):
    """A repository's gates, and the fields of `run.started` that describe their source."""

    gates: SettingsLayer
    detected_kinds: tuple[str, ...]
    detection_key: str
    notices: tuple[str, ...]


def apply_stored_repair(repo: str, gates: SettingsLayer, configured_gates: SettingsLayer) -> ResolvedGates:
    """Return `gates` with any stored repair applied to the kinds that are not from `configured_gates`."""
    detected_kinds = _list_detected_kinds(gates, configured_gates)
    detection_key = repair_cache.compute_detection_key(gates)
    path = repair_cache.get_repair_path(get_home_directory(), repo, detection_key)
    repair = {
        kind: commands for kind, commands in repair_cache.load_repair(path).items() if kind in detected_kinds
    }
    notices = (f"the gates were repaired in an earlier run; to discard that, delete {path}",) if repair else ()
    return ResolvedGates(gates | repair, detected_kinds, detection_key, notices)


def _list_detected_kinds(gates: SettingsLayer, configured_gates: SettingsLayer) -> tuple[str, ...]:
    if not configured_gates.get("test"):
        kinds = repair_cache.REPAIRABLE_GATE_KINDS
        return tuple(kind for kind in kinds if kind == "test" or kind not in configured_gates)
    return ("setup",) if gates.get("setup") and "setup" not in configured_gates else ()
