"""Records which host settings of a repository's shipfold.toml the user has trusted.

Host settings can weaken the sandbox or send API keys to another server, so they apply only once trusted.
"""

import hashlib
import json
import shlex
from pathlib import Path

from shipfold.actors.host_config import HostSettings
from shipfold.events.errors import InvalidInputError
from shipfold.events.value_objects import compute_digest
from shipfold.ops.paths import get_home_directory
from shipfold.ops.settings import config
from shipfold.ops.settings.config import SettingsLayer

_OFFLINE_LAYER = {"sandbox": {"network": False}}  # Only restricts the sandbox, so it requires no trust.


def get_privileged_settings(project_layer: SettingsLayer) -> SettingsLayer:
    """Return the settings in `project_layer` that require trust."""
    host_layer = config.filter_layer(project_layer, HostSettings)
    return {} if host_layer == _OFFLINE_LAYER else host_layer


def require_trust(repo: str, project_layer: SettingsLayer) -> None:
    """Raise InvalidInputError unless the user has trusted exactly the privileged settings of `project_layer`."""
    privileged_settings = get_privileged_settings(project_layer)
    if not privileged_settings:
        return
    record_path = _get_record_path(repo)
    if not record_path.exists():
        problem = "is not trusted"
    elif record_path.read_text() != _serialize_settings(privileged_settings):
        problem = "has changed since you trusted it"
    else:
        return
    if Path(repo).is_absolute():
        remedy = f"run `shipfold trust --repo {shlex.quote(repo)}`"
    else:
        remedy = "clone it and run `shipfold trust` there"
    raise InvalidInputError(
        f"the repository's {config.CONFIG_FILE_NAME} sets {', '.join(format_settings(privileged_settings))}, "
        f"and {problem}. To allow those settings, {remedy}; or move them to {config.get_user_config_path()}"
    )


def grant_trust(repo: str, project_layer: SettingsLayer) -> None:
    record_path = _get_record_path(repo)
    record_path.parent.mkdir(exist_ok=True)
    record_path.write_text(_serialize_settings(get_privileged_settings(project_layer)))


def revoke_trust(repo: str) -> None:
    _get_record_path(repo).unlink(missing_ok=True)


def set_file_trust(repo: str, file_name: str, layer: SettingsLayer) -> None:
    """Trust exactly `layer` as the settings of `file_name` in `repo`. An empty layer revokes the trust."""
    record_path = _get_record_path(f"{repo}/{file_name}")
    if layer:
        record_path.parent.mkdir(exist_ok=True)
        record_path.write_text(_hash_settings(layer))
    else:
        record_path.unlink(missing_ok=True)


def is_file_trusted(repo: str, file_name: str, layer: SettingsLayer) -> bool:
    record_path = _get_record_path(f"{repo}/{file_name}")
    return record_path.exists() and record_path.read_text() == _hash_settings(layer)


def format_settings(layer: SettingsLayer, prefix: str = "") -> list[str]:
    """Return one `dotted.key = value` line for each value in `layer`."""
    lines = []
    for key, value in layer.items():
        if isinstance(value, dict) and value:
            lines += format_settings(value, f"{prefix}{key}.")
        else:
            lines.append(f"{prefix}{key} = {json.dumps(value)}")
    return lines


def _serialize_settings(layer: SettingsLayer) -> str:
    return json.dumps(layer, sort_keys=True)


def _hash_settings(layer: SettingsLayer) -> str:
    """Return a digest of `layer`, so that a record does not contain its credentials."""
    return hashlib.sha256(_serialize_settings(layer).encode()).hexdigest()


def _get_record_path(repo: str) -> Path:
    return get_home_directory() / "trusted" / compute_digest(repo)
