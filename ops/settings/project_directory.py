"""Reads a repository's working tree, for the commands that run without a base commit: init, trust and doctor."""

import json
from contextlib import suppress
from functools import partial
from pathlib import Path

from shipfold.actors.git.cli import decode_paths, run_git
from shipfold.actors.git.repository import find_repository_root
from shipfold.events.errors import InvalidInputError
from shipfold.events.limits import MAX_SPEC_BYTES
from shipfold.ops.settings import package_paths, trust
from shipfold.ops.settings.config import CONFIG_FILE_NAME, SettingsLayer, merge_layers, parse_layer
from shipfold.ops.settings.gate_detection import GateCommands
from shipfold.ops.settings.package_detection import add_detected_gates
from shipfold.ops.settings.service_proposals import ServiceProposal, propose_services
from shipfold.ops.text_files import parse_toml, read_text, read_toml


async def find_project_root(directory: Path) -> Path:
    """Return the root of the repository that contains `directory`. Raises InvalidInputError if there is none."""
    directory = directory.expanduser().resolve()
    if not directory.exists():
        raise InvalidInputError(f"directory not found: {directory}")
    if root := await find_repository_root(directory):
        return root
    raise InvalidInputError(f"{directory} is empty: `shipfold run` needs no settings to start a project there")


def load_project_layer(root: Path, directory: str = "") -> SettingsLayer:
    """Return the settings of the shipfold.toml in `directory` of `root`, or an empty layer if there is none."""
    relative_path = Path(directory, CONFIG_FILE_NAME)
    path = root / relative_path
    return (
        parse_layer(parse_toml(read_text(path), str(relative_path)), str(relative_path)) if path.exists() else {}
    )


def find_settings_directory(root: Path, start_path: Path) -> Path:
    """Return the nearest directory at or above `start_path` that has a shipfold.toml, or else `root`."""
    ancestors = package_paths.list_ancestors(package_paths.find_package_directory(root, start_path))
    return next((root / name for name in reversed(ancestors) if (root / name / CONFIG_FILE_NAME).exists()), root)


def load_trusted_layer(root: Path, directory: str) -> tuple[SettingsLayer, str]:
    """Merge each shipfold.toml from `root` down to `directory`. Return the layer and the directory of its gates.

    Only the nearest file that has gates provides them. Raises InvalidInputError if a file is not trusted.
    """
    merged_layer: SettingsLayer = {}
    gate_directory = ""
    for ancestor in package_paths.list_ancestors(directory):
        layer = load_project_layer(root, ancestor)
        trust.require_trust(str(root / ancestor), layer)
        if layer.get("gates"):
            merged_layer.pop("gates", None)
            gate_directory = ancestor
        merged_layer = merge_layers(merged_layer, package_paths.convert_layer_to_root(layer, ancestor))
    return merged_layer, gate_directory


async def detect_project_gates(root: Path, directory: str = "") -> GateCommands:
    """Return the gates for the files in `directory` of `root`, with commands that start in `root`.

    Raises InvalidInputError for a malformed manifest, which would otherwise look like a project with no tests.
    """
    if (root / directory / "pyproject.toml").is_file():
        read_toml(root / directory / "pyproject.toml")
    package_path = root / directory / "package.json"
    if package_path.is_file():
        try:
            json.loads(read_text(package_path))
        except (ValueError, RecursionError) as error:
            raise InvalidInputError(f"{package_path} is not valid JSON: {error}") from error

    return await add_detected_gates({}, directory, await _list_files(root), partial(_read_file, root))


async def propose_project_services(root: Path, directory: str = "") -> list[ServiceProposal]:
    """Return the services for the files in `directory` of `root`, or else those for the whole repository."""
    for search_directory in dict.fromkeys((root / directory, root)):
        paths = await _list_files(search_directory)
        if proposals := await propose_services(paths, partial(_read_file, search_directory)):
            return proposals
    return []


async def _list_files(directory: Path) -> list[str]:
    output = await run_git(directory, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    return sorted(decode_paths(output))


async def _read_file(directory: Path, path: str) -> bytes | None:
    with suppress(OSError), (directory / path).open("rb") as file:
        return file.read(MAX_SPEC_BYTES + 1)
    return None
