"""Detects the gates of Cargo packages and workspaces."""

import re

from shipfold.ops.settings.gate_detection.ci_commands import has_modifying_option
from shipfold.ops.settings.gate_detection.project import GateCommands, Project, is_subdirectory, merge_commands

_LINTER_COMMAND = re.compile(r"cargo (clippy\b|fmt\b.*--check)")
_TEST_ATTRIBUTE = re.compile(r"#\[(\w+::)?test\b")
_MAX_SEARCHED_SOURCES = 100


async def detect_rust_gates(repository: Project) -> GateCommands:
    """Return the gates of every workspace, and of every package that is in none."""
    gate_tables = []
    workspace_directories: list[str] = []
    for directory in repository.list_project_directories("Cargo.toml"):
        project = repository.open_directory(directory)
        is_workspace = "workspace" in await project.read_toml("Cargo.toml")
        if is_workspace:
            workspace_directories.append(directory)
        elif is_subdirectory(directory, workspace_directories) and not project.has_file("Cargo.lock"):
            continue
        if not project.is_eligible(has_tests=await _has_rust_tests(project)):
            continue
        linter_commands = [
            command
            for command in project.list_ci_commands()
            if _LINTER_COMMAND.match(command) and not has_modifying_option(command)
        ]
        test_command = _build_workspace_command(project) if is_workspace else "cargo test"
        gates = {"setup": ["cargo fetch"], "optional": linter_commands, "test": [test_command]}
        gate_tables.append(project.prefix_commands(gates))
    return merge_commands(gate_tables)


def _build_workspace_command(project: Project) -> str:
    """Return the command that tests all members, except those that CI's first such command excludes."""
    for command in project.list_ci_commands():
        if re.match(r"cargo test\b.* --(workspace|all)( |$)", command):
            return "".join(["cargo test --workspace", *re.findall(r" --exclude[ =][\w-]+", command)])
    return "cargo test --workspace"


async def _has_rust_tests(project: Project) -> bool:
    """Return whether `project` has test files, or unit tests inside its source files."""
    if project.has_tests(".rs"):
        return True
    for path in [path for path in project.paths if path.endswith(".rs")][:_MAX_SEARCHED_SOURCES]:
        if _TEST_ATTRIBUTE.search(await project.read_text(path)):
            return True
    return False
