"""Detects a repository's setup and gates from its manifests, workspaces, pre-commit hooks and CI workflows."""

import re
import shutil
from collections.abc import Iterable
from dataclasses import replace

from shipfold.ops.settings.ci_workflows import FileReader
from shipfold.ops.settings.gate_detection.ci_commands import load_ci_commands
from shipfold.ops.settings.gate_detection.go import detect_go_gates, list_download_commands
from shipfold.ops.settings.gate_detection.jvm import detect_jvm_gates
from shipfold.ops.settings.gate_detection.node import detect_node_gates
from shipfold.ops.settings.gate_detection.node_managers import build_install_commands
from shipfold.ops.settings.gate_detection.project import GateCommands, Project, merge_commands
from shipfold.ops.settings.gate_detection.python import (
    detect_python_gates,
    detect_unpackaged_python_gates,
    list_uv_members,
)
from shipfold.ops.settings.gate_detection.python_setup import build_setup_commands, build_venv_commands
from shipfold.ops.settings.gate_detection.ruby import BUNDLER_SETUP, detect_ruby_gates
from shipfold.ops.settings.gate_detection.rust import detect_rust_gates
from shipfold.ops.settings.gate_detection.scripts import detect_script_gates

__all__ = ["FileReader", "GateCommands", "detect_gates", "detect_setup_commands"]

# Each detector, with the suffixes of its ecosystem's test files. Rust's tests are in its source files.
_DETECTORS = (
    (detect_python_gates, (".py",)),
    (detect_node_gates, ()),
    (detect_go_gates, (".go",)),
    (detect_rust_gates, ()),
    (detect_jvm_gates, (".java", ".kt", ".groovy", ".scala")),
    (detect_ruby_gates, ()),
)


async def detect_gates(paths: list[str], read_file: FileReader) -> GateCommands:
    """Return the gates of all the projects among `paths`. The result is empty if no test command is detected."""
    repository = Project(paths, read_file, await load_ci_commands(paths, read_file))
    gates = await _detect_manifest_gates(repository)
    if not gates.get("test") or all(command.startswith("cd ") for command in gates["test"]):
        gates = merge_commands([gates, await _detect_root_fallback(repository, has_test_gate="test" in gates)])
    if "test" not in gates:
        gates = await _detect_manifest_gates(replace(repository, requires_tests=False))
    return gates if "test" in gates else {}


async def detect_setup_commands(
    gate_commands: Iterable[str], paths: list[str], read_file: FileReader
) -> list[str]:
    """Return the setup commands that the user's `gate_commands` need.

    No virtual environment is created if the commands use a Python or pytest that is on PATH.
    """
    project = Project(paths, read_file, [])
    tokens = set(re.findall(r"[\w./-]+", " ".join(gate_commands)))
    runs_script = "make" in tokens or any(token.endswith(".sh") for token in tokens)
    uses_venv = tokens & {"uv", "poetry"} or any(token.removeprefix("./").startswith(".venv/") for token in tokens)
    is_python_missing = any(not shutil.which(name) for name in tokens & {"pytest", "python"})

    setup = []
    if uses_venv or is_python_missing:
        setup += await build_setup_commands(project, await list_uv_members(project))
        if not setup and not uses_venv:
            setup += build_venv_commands()
    if runs_script or tokens & {"npm", "npx", "node", "yarn", "pnpm", "bun"}:
        setup += await build_install_commands(project)
    if runs_script or "go" in tokens:
        setup += list_download_commands(project)
    if (runs_script or "cargo" in tokens) and project.has_file("Cargo.toml"):
        setup.append("cargo fetch")
    if "bundle" in tokens and project.has_file("Gemfile"):
        setup += BUNDLER_SETUP
    return setup


async def _detect_manifest_gates(repository: Project) -> GateCommands:
    tested_gates = []
    untested_gates = []
    for detect, test_suffixes in _DETECTORS:
        gates = await detect(repository)
        has_tests = not test_suffixes or repository.has_tests(*test_suffixes)
        if "test" in gates and (has_tests or not repository.requires_tests):
            tested_gates.append(gates)
        else:
            untested_gates.append(gates)
    # A gate that runs no test fails, so an ecosystem without tests counts only if no other has any.
    return merge_commands(tested_gates or untested_gates)


async def _detect_root_fallback(repository: Project, *, has_test_gate: bool) -> GateCommands:
    """Return the gates of a root directory whose manifests, if any, give no test command."""
    script_gates = await detect_script_gates(repository)
    if script_gates["test"]:
        return script_gates | {"setup": await build_install_commands(repository)}
    return {} if has_test_gate else detect_unpackaged_python_gates(repository)
