"""Detects gates for one directory of a repository. The commands start in the repository's root."""

from shipfold.ops.settings import gate_detection
from shipfold.ops.settings.config import SettingsLayer
from shipfold.ops.settings.gate_detection import FileReader
from shipfold.ops.settings.package_paths import convert_gates_to_root, find_workspace_directory


async def add_detected_gates(
    gates: SettingsLayer, directory: str, paths: list[str], read_file: FileReader
) -> SettingsLayer:
    """Return `gates` with commands for unset kinds, detected in `directory` or in its workspace's root.

    `setup = []` disables setup. `paths` and `read_file` cover the whole repository.
    """
    if gates.get("test") and "setup" in gates:
        return gates
    workspace_directory = find_workspace_directory(directory, set(paths))
    prefix = f"{workspace_directory}/" if workspace_directory else ""
    relative_paths = [path.removeprefix(prefix) for path in paths if path.startswith(prefix)]

    async def read_relative_file(path: str) -> bytes | None:
        return await read_file(prefix + path)

    if not gates.get("test"):
        detected_gates = await gate_detection.detect_gates(relative_paths, read_relative_file)
        configured_gates = {kind: commands for kind, commands in gates.items() if kind != "test"}
        return convert_gates_to_root(detected_gates, workspace_directory) | configured_gates
    all_commands: list[str] = []
    for commands in gates.values():
        all_commands += [commands] if isinstance(commands, str) else commands
    setup_commands = await gate_detection.detect_setup_commands(all_commands, relative_paths, read_relative_file)
    return gates | convert_gates_to_root({"setup": setup_commands}, workspace_directory)
