"""Determines the package that a run starts in, and the gates of the repository's other directories."""

import posixpath
from functools import partial
from pathlib import Path

import msgspec

from shipfold.actors.analysis import file_types
from shipfold.actors.git.commit_store import CommitStore
from shipfold.events.package import Package
from shipfold.events.settings import Gates
from shipfold.ops.runs.input_secrets import mask_configured_gates
from shipfold.ops.settings import package_paths, project_directory
from shipfold.ops.settings.config import CONFIG_FILE_NAME, SettingsLayer
from shipfold.ops.settings.package_detection import add_detected_gates


def find_committed_package(root: Path, start_path: Path, paths: list[str]) -> str:
    """Return the directory of the package at `start_path`, or "" if `paths` has none of its files."""
    directory = package_paths.find_package_directory(root, start_path)
    return directory if any(path.startswith(f"{directory}/") for path in paths) else ""


async def resolve_gates(
    configured_gates: SettingsLayer, directory: str, gate_directory: str, store: CommitStore, commit: str
) -> tuple[SettingsLayer, str]:
    """Return the gates of a run in `directory`, and the directory that they test.

    `configured_gates` belong to `gate_directory`. If there are none, detection prefers `directory` to the root.
    """
    paths = await store.list_files(commit)
    read_file = partial(store.read_file, commit)
    if directory and not configured_gates and (gates := await add_detected_gates({}, directory, paths, read_file)):
        return gates, package_paths.find_workspace_directory(directory, set(paths))
    return await add_detected_gates(configured_gates, gate_directory, paths, read_file), gate_directory


async def build_package(
    run_id: str, root: Path, directory: str, gate_directory: str, store: CommitStore, commit: str
) -> Package:
    """Return the package at `directory`, with the gates of the root and of each other shipfold.toml.

    Raises InvalidInputError if one of those files is invalid.
    """
    if not gate_directory:
        return Package(directory)
    paths = await store.list_files(commit)
    config_paths = [
        path for path in paths if posixpath.basename(path) == CONFIG_FILE_NAME and not file_types.is_test(path)
    ]
    other_directories = {*package_paths.list_ancestors(directory), *map(posixpath.dirname, config_paths)}
    other_gates = {}
    for other_directory in sorted(other_directories - {gate_directory}):
        gates = project_directory.load_project_layer(root, other_directory).get("gates", {})
        if other_directory and not gates:
            continue
        gates = package_paths.convert_gates_to_root(gates, other_directory)
        gates = await add_detected_gates(gates, other_directory, paths, partial(store.read_file, commit))
        if gates.get("test"):
            masked_gates = await mask_configured_gates(run_id, gates, store, commit)
            other_gates[other_directory] = msgspec.convert(masked_gates, Gates)
    return Package(directory, gate_directory, other_gates)
