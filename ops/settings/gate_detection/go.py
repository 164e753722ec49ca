"""Detects the gates of Go modules."""

import re
import shutil

from shipfold.ops.settings.gate_detection.ci_commands import has_modifying_option
from shipfold.ops.settings.gate_detection.project import GateCommands, Project, merge_commands

_LINTER_COMMAND = re.compile(r"(go vet|staticcheck|golangci-lint run)\b")


async def detect_go_gates(repository: Project) -> GateCommands:
    """Return the gates of each module, because `./...` matches no package of a nested module."""
    gate_tables = []
    for directory in repository.list_project_directories("go.mod"):
        module = repository.open_directory(directory)
        nested_modules = [name for name in module.list_manifest_directories("go.mod") if name != "."]
        prefixes = tuple(f"{name}/" for name in nested_modules)
        sources = [path for path in module.paths if path.endswith(".go") and not path.startswith(prefixes)]
        if nested_modules and not sources:
            continue
        gates = {
            "setup": list_download_commands(module),
            "optional": _list_linter_commands(module),
            "build": ["go build -o /dev/null ./..."],
        }
        # A gate that runs no test fails, so a module without tests is only built, unless it is the only one.
        is_only_module = repository.list_project_directories("go.mod") == [directory]
        if is_only_module or any(path.endswith("_test.go") for path in sources):
            gates["test"] = ["go test ./..."]
        gate_tables.append(module.prefix_commands(gates))
    return merge_commands(gate_tables)


def list_download_commands(module: Project) -> list[str]:
    """Return the command that downloads the dependencies of `module`, unless they are vendored."""
    return ["go mod download"] if module.has_file("go.mod") and not module.has_file("vendor/modules.txt") else []


def _list_linter_commands(module: Project) -> list[str]:
    return [
        command
        for command in module.list_ci_commands()
        if _LINTER_COMMAND.match(command)
        and shutil.which(command.split()[0])
        and not has_modifying_option(command)
    ]
