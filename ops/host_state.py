"""The files that identify this host and store each run's host settings.

Host settings are not in the log, where any NATS client could forge them. The files are inside `nats/`, so that a
backup of that one directory contains them as well as the log.
"""

import json
import os
import secrets
from pathlib import Path

lazy from filelock import FileLock

from shipfold.actors.host_config import HostSettings
from shipfold.bus.atomic_write import write_text_atomically
from shipfold.events.errors import InvalidInputError
from shipfold.ops.paths import get_home_directory
from shipfold.ops.settings import config
from shipfold.ops.settings.config import SettingsLayer

RUN_SETTINGS = "host.json"  # From the user's flags.
REPOSITORY_SETTINGS = "repository.json"  # From the repository's trusted shipfold.toml.
OWNERSHIP = "own.json"  # Exists if the user of this host started the run.


def read_host_id(home_directory: Path) -> str:
    """Return the id of this host, generating it on first use."""
    return (_open_state_directory(home_directory) / "id").read_text().strip()


def get_run_directory(home_directory: Path, run_id: str) -> Path:
    """Return the directory for the host settings of `run_id`. It may not exist."""
    return _open_state_directory(home_directory) / "runs" / run_id


def has_run_state(run_id: str) -> bool:
    """Return whether this host has stored host settings for `run_id`, or a record that it had none."""
    return get_run_directory(get_home_directory(), run_id).exists()


def store_run_settings(run_id: str, layer: SettingsLayer, *, from_repository: bool = False) -> None:
    """Merge the host settings in `layer` into those stored for `run_id`.

    If `from_repository`, they are stored separately and have lower precedence than those from the user's flags.
    """
    host_layer = config.filter_layer(layer, HostSettings)
    if host_layer:
        path = _get_run_file(run_id, REPOSITORY_SETTINGS if from_repository else RUN_SETTINGS)
        write_text_atomically(path, json.dumps(config.merge_layers(_read_layer(path), host_layer)))


def read_run_settings(run_id: str) -> SettingsLayer:
    """Return the stored host settings of `run_id`: the repository's, overridden by the user's flags."""
    repository_layer = _read_layer(_get_run_file(run_id, REPOSITORY_SETTINGS))
    flag_layer = _read_layer(_get_run_file(run_id, RUN_SETTINGS))
    return config.merge_layers(repository_layer, flag_layer)


def read_follow_up_settings(run_id: str) -> SettingsLayer:
    """Return the host settings from the flags of `run_id` that a follow-up inherits: all but `ship`."""
    layer = _read_layer(_get_run_file(run_id, RUN_SETTINGS))
    return {key: value for key, value in layer.items() if key != "ship"}


def mark_run_as_owned(run_id: str, implied_defaults: SettingsLayer) -> None:
    """Record that the user of this host started `run_id`, as opposed to another NATS client.

    `implied_defaults` are settings that the user's flags imply. Any explicit setting overrides them.
    """
    write_text_atomically(_get_run_file(run_id, OWNERSHIP), json.dumps(implied_defaults))


def is_owned_run(run_id: str) -> bool:
    """Return whether the user of this host started `run_id`."""
    return _get_run_file(run_id, OWNERSHIP).exists()


def copy_settings_to_fork(fork_id: str, source_run_id: str) -> None:
    """Copy host settings and ownership to `fork_id`, except `ship.ways`, which authorized the source run only."""
    store_run_settings(fork_id, config.merge_layers(read_run_settings(source_run_id), {"ship": {"ways": []}}))
    if is_owned_run(source_run_id):
        mark_run_as_owned(fork_id, {})


def resolve_host_settings(run_id: str, process_layer: SettingsLayer, flags: SettingsLayer) -> HostSettings:
    """Return `process_layer` overridden by the stored settings of `run_id`.

    A run that the user of this host did not start publishes and deploys only as far as `flags`, the command-line
    flags of this process, allow.
    """
    layer = config.merge_layers(process_layer, read_run_settings(run_id))
    if is_owned_run(run_id):
        layer = config.merge_layers(_read_layer(_get_run_file(run_id, OWNERSHIP)), layer)
    else:
        publish_layer = layer.get("ship", {}) | {"ways": flags.get("ship", {}).get("ways", ())}
        layer = layer | {"ship": publish_layer, "deploy": flags.get("deploy", {})}
    return config.convert_layer(layer, HostSettings)


def _get_run_file(run_id: str, file_name: str) -> Path:
    return get_run_directory(get_home_directory(), run_id) / file_name


def _read_layer(path: Path) -> SettingsLayer:
    """Return the settings in `path`, or none if it does not exist. Raises InvalidInputError if it is corrupt."""
    if not path.exists():
        return {}
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise InvalidInputError(
            f"the host settings in {path} are corrupt ({error}): restore that file from a backup, or delete it"
        ) from error


def _open_state_directory(home_directory: Path) -> Path:
    """Return the state directory in `home_directory`, creating it and the host id on first use."""
    directory = home_directory / "nats" / "host"
    id_path = directory / "id"
    if not id_path.exists():
        directory.parent.mkdir(exist_ok=True, mode=0o700)
        directory.mkdir(exist_ok=True, mode=0o700)
        with FileLock(directory / "id.lock"):
            if not id_path.exists():
                host_id = _import_format_1_state(home_directory, directory) or secrets.token_hex(6)
                # The id is written last, so that an interrupted import is repeated.
                write_text_atomically(id_path, host_id)
    return directory


def _import_format_1_state(home_directory: Path, directory: Path) -> str | None:
    """Copy the state that format 1 stored outside `nats/` into `directory`. Return its host id, if it has one."""
    for source in home_directory.glob("runs/*/"):
        destination = directory / "runs" / source.name
        destination.mkdir(parents=True, exist_ok=True)
        for file_name in (RUN_SETTINGS, OWNERSHIP):
            if (source / file_name).exists():
                write_text_atomically(destination / file_name, (source / file_name).read_text(errors="replace"))
    symlink = home_directory / "host"
    return os.readlink(symlink) if symlink.is_symlink() else None
