"""Locates the packages of a monorepo, and converts their settings to apply from the repository's root.

A directory is a path relative to the root, which is itself "".
"""

import posixpath
import re
import shlex
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from shipfold.ops.settings.config import CONFIG_FILE_NAME, SettingsLayer

_NODE_LOCK_FILES = ("pnpm-lock.yaml", "yarn.lock", "package-lock.json", "bun.lock", "bun.lockb")
_GRADLE_SETTINGS_FILES = ("settings.gradle", "settings.gradle.kts")
# For each manifest, the files that mark the root of a workspace, which installs and builds its members together.
_WORKSPACE_FILES_BY_MANIFEST = {
    "package.json": (*_NODE_LOCK_FILES, "pnpm-workspace.yaml", "turbo.json"),
    "pyproject.toml": ("uv.lock",),
    "Cargo.toml": ("Cargo.lock",),
    "go.mod": ("go.work",),
    "build.gradle": _GRADLE_SETTINGS_FILES,
    "build.gradle.kts": _GRADLE_SETTINGS_FILES,
    "pom.xml": (),
    "setup.py": (),
    "Gemfile": (),
}
_COMPOUND_COMMAND = re.compile(r"[;\n]|\|\||(?<![&>])&(?![&>])")
_VENV_EXPORT = 'export PATH="$PWD/.venv/bin:$PATH"; '
_USES_VENV = re.compile(r"\.venv\b|\buv (sync|venv)\b|\b(poetry|pytest|python)\b")
_IGNORES_VENV_PATH = re.compile(r"(\.venv/bin/|uv |poetry |npm |pnpm |yarn |python3 -m venv )[^;&|\n]*")


def list_ancestors(directory: str) -> list[str]:
    """Return the root, the other ancestors of `directory`, and `directory` itself."""
    parts = PurePosixPath(directory).parts
    return ["/".join(parts[:length]) for length in range(len(parts) + 1)]


def find_package_directory(root: Path, start_path: Path) -> str:
    """Return the nearest directory at or above `start_path` that has a shipfold.toml or a manifest."""
    start_path = start_path.expanduser().resolve()
    if not start_path.is_relative_to(root):
        return ""
    for directory in reversed(list_ancestors(start_path.relative_to(root).as_posix())):
        if any((root / directory / name).is_file() for name in (CONFIG_FILE_NAME, *_WORKSPACE_FILES_BY_MANIFEST)):
            return directory
    return ""


def find_workspace_directory(directory: str, paths: Collection[str]) -> str:
    """Return the root of the workspace that has `directory` as a member, or else `directory`.

    `paths` lists the files of the repository.
    """
    ancestors = list_ancestors(directory)
    for manifest, workspace_files in _WORKSPACE_FILES_BY_MANIFEST.items():
        if posixpath.join(directory, manifest) not in paths:
            continue
        if manifest == "pom.xml":  # The outermost project builds its modules in dependency order.
            return next(ancestor for ancestor in ancestors if posixpath.join(ancestor, manifest) in paths)
        for ancestor in reversed(ancestors):
            if any(posixpath.join(ancestor, name) in paths for name in workspace_files):
                return ancestor
    return directory


def convert_layer_to_root(layer: SettingsLayer, directory: str) -> SettingsLayer:
    """Return `layer`, the settings in `directory`, with its gates, grants and workflow relative to the root."""
    if not directory:
        return layer
    converted_layer = dict(layer)
    if "gates" in layer:
        converted_layer["gates"] = convert_gates_to_root(layer["gates"], directory)
    if layer.get("workflow", "").endswith(".toml"):
        converted_layer["workflow"] = posixpath.join(directory, layer["workflow"])
    if sandbox := layer.get("sandbox"):
        converted_layer["sandbox"] = sandbox | {
            key: [path if path.startswith("~") else posixpath.join(directory, path) for path in sandbox[key]]
            for key in ("read", "write")
            if key in sandbox
        }
    return converted_layer


def convert_gates_to_root(gates: SettingsLayer, directory: str) -> SettingsLayer:
    """Return `gates` with commands that start in the root and run in `directory`."""
    if not directory:
        return gates
    # Without setup commands, detection creates a venv for test commands that need one.
    commands: list[str] = gates["setup"] if "setup" in gates else gates.get("test", [])
    has_venv = any(map(_USES_VENV.search, commands))
    converted_gates: SettingsLayer = {}
    for kind, value in gates.items():
        if kind == "full_for":
            patterns = (pattern if "/" in pattern.rstrip("/") else f"**/{pattern}" for pattern in value)
            converted_gates[kind] = [
                f"{directory}/{pattern.removeprefix('./').lstrip('/')}" for pattern in patterns
            ]
        elif isinstance(value, str):
            converted_gates[kind] = value and _convert_command(value, directory, has_venv=has_venv)
        else:
            converted_gates[kind] = [_convert_command(command, directory, has_venv=has_venv) for command in value]
    return converted_gates


def convert_gates_to_directory(gates: dict[str, list[str]], directory: str) -> dict[str, list[str]]:
    """Return `gates`, whose commands start in the root, with commands that start in `directory`."""
    if not directory:
        return gates
    return {
        kind: [_convert_root_command(command, directory) for command in commands]
        for kind, commands in gates.items()
    }


def _convert_root_command(command: str, directory: str) -> str:
    if command.startswith(_format_guarded_prefix(directory)):
        return command.removeprefix(_format_guarded_prefix(directory)).removeprefix(_VENV_EXPORT)
    if command.startswith(_format_entry_prefix(directory)):
        return command.removeprefix(_format_entry_prefix(directory))
    return _format_exit_prefix(directory) + command


def _convert_command(command: str, directory: str, *, has_venv: bool) -> str:
    if command.startswith(_format_exit_prefix(directory)):
        return command.removeprefix(_format_exit_prefix(directory))
    # The export is omitted where it has no effect, because setup with an expansion is cached by the whole tree.
    if has_venv and not _IGNORES_VENV_PATH.fullmatch(command):
        command = _VENV_EXPORT + command
    if _COMPOUND_COMMAND.search(command):
        return _format_guarded_prefix(directory) + command
    return _format_entry_prefix(directory) + command


def _format_entry_prefix(directory: str) -> str:
    return f"cd {shlex.quote(f'./{directory}')} && "


def _format_guarded_prefix(directory: str) -> str:
    return f"cd {shlex.quote(f'./{directory}')} || exit; "


def _format_exit_prefix(directory: str) -> str:
    return f"cd {'/'.join('..' for _ in directory.split('/'))} && "
