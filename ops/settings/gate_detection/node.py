"""Detects the gates of JavaScript packages, and of npm, pnpm, Yarn and Bun workspaces."""

import posixpath
import re
from dataclasses import dataclass

from shipfold.ops.settings.ci_workflows import get_list, get_table, parse_yaml_mapping
from shipfold.ops.settings.gate_detection.ci_commands import has_modifying_option
from shipfold.ops.settings.gate_detection.node_managers import (
    PackageManager,
    build_install_commands,
    select_package_manager,
)
from shipfold.ops.settings.gate_detection.project import (
    GateCommands,
    Project,
    is_ignored_directory,
    merge_commands,
)

type Scripts = dict[str, str]

_SOURCE_SUFFIXES = (".js", ".jsx", ".mjs", ".cjs", ".ts", ".tsx", ".mts", ".cts", ".coffee")
_TEST_SCRIPT_NAMES = ("test", "test:unit", "test:ci", "unit")
_LINT_SCRIPT = re.compile(
    r"lint|types?[:-]?check|tsc|(check|test)[:-]types?|(format|fmt|prettier)[:-]check|check[:-]format"
)
_CI_LINT_SCRIPT = re.compile(r"^(?!.*(fix|write)).*(lint|type|format|fmt|prettier)|^check$")
_SCRIPT_COMMAND = re.compile(r"(?:npm|pnpm|yarn|bun)(?: run)? ([\w:.-]+)")
_LINTER_COMMAND = re.compile(
    r"(?:npx|pnpm(?: exec)?|yarn|bunx) ((?:eslint|oxlint|tsc(?=.*--noEmit)|prettier(?=.*--check)|biome)\b.*)"
)
# These commands run a script in every member, or find the test files of every member.
_WORKSPACE_COMMAND = re.compile(
    r"\b(turbo|lerna|nx|jest|vitest)\b|\bworkspaces\b|\bpnpm\b.* (-r|--recursive)\b| -ws\b"
)
_MEMBER_FILTER = re.compile(r"(--filter|--scope| -F)[ =][\w@/.-]+(\s|$)|\baffected\b")
_BROWSER_TESTS = re.compile(r"(npx |bunx )?(playwright test|cypress run)\b")


async def detect_node_gates(repository: Project) -> GateCommands:
    """Return the gates of every workspace, and of every package that is in none."""
    gate_tables = []
    all_members: set[str] = set()
    for directory in repository.list_project_directories("package.json"):
        project = repository.open_directory(directory)
        if directory in all_members or not project.is_eligible(has_tests=project.has_tests(*_SOURCE_SUFFIXES)):
            continue
        members = await _list_members(project)
        all_members.update(posixpath.normpath(f"{directory}/{member}") for member in members)
        gate_tables.append(await _detect_package_gates(project, members))
    return merge_commands(gate_tables)


@dataclass(frozen=True)
class _Workspace:
    """A package and its members, if it has any."""

    project: Project
    manager: PackageManager
    scripts: Scripts
    member_scripts: dict[str, Scripts]  # By directory.
    turbo_config: str

    def list_commands(self, script_name: str) -> list[str]:
        """Return the command that runs `script_name` in the root, or else in the members, if any has it."""
        if script_name in self.scripts:
            return [self.manager.build_script_command(script_name)]
        if any(script_name in scripts for scripts in self.member_scripts.values()):
            return [self.build_members_command(script_name)]
        return []

    def build_members_command(self, script_name: str) -> str:
        """Return the command that runs `script_name` in each member that has it."""
        if f'"{script_name}"' in self.turbo_config:
            return self.manager.build_binary_command(f"turbo run {script_name} --continue")
        return self.manager.build_members_command(script_name)


async def _detect_package_gates(project: Project, members: list[str]) -> GateCommands:
    workspace = _Workspace(
        project,
        await select_package_manager(project),
        await _read_scripts(project, "."),
        {member: await _read_scripts(project, member) for member in members},
        await project.read_text("turbo.json") or await project.read_text("turbo.jsonc"),
    )
    test_gates = _detect_test_gates(workspace)
    if not test_gates:
        return {}
    gates = {
        "setup": await build_install_commands(project),
        "optional": _list_linter_commands(workspace),
        "build": workspace.list_commands("build"),
    }
    return merge_commands([project.prefix_commands(gates), test_gates])


def _detect_test_gates(workspace: _Workspace) -> GateCommands:
    """Return the test gates of the root and of the members that its test script does not cover."""
    project = workspace.project
    script_name = _select_test_script(workspace.scripts, allows_browser=project.directory == ".")
    script = _expand_script(workspace.scripts, script_name)
    has_filter = bool(workspace.member_scripts and _MEMBER_FILTER.search(script))
    root_gates: GateCommands = {}
    if script_name and (not has_filter or "&&" in script):
        root_gates = project.prefix_commands({"test": workspace.list_commands(script_name)})
    if _WORKSPACE_COMMAND.search(script) and not has_filter:
        return root_gates

    script_names = {
        member: name
        for member, scripts in workspace.member_scripts.items()
        if not is_ignored_directory(member) and (name := _select_test_script(scripts, allows_browser=False))
    }
    all_test_scripts = {
        member: "test" for member, scripts in workspace.member_scripts.items() if "test" in scripts
    }
    if script_names and script_names == all_test_scripts:
        member_gates = [project.prefix_commands({"test": [workspace.build_members_command("test")]})]
    else:  # One command for all members would also run a sample, a placeholder or a browser.
        member_gates = [
            project.open_directory(member).prefix_commands(
                {"test": [workspace.manager.build_script_command(name)]}
            )
            for member, name in script_names.items()
        ]
    return merge_commands([root_gates, *member_gates])


def _select_test_script(scripts: Scripts, *, allows_browser: bool) -> str:
    """Return the name of the script that runs the tests once, or ""."""
    for name in _TEST_SCRIPT_NAMES:
        script = scripts.get(name, "")
        if script and "no test specified" not in script and (allows_browser or not _BROWSER_TESTS.match(script)):
            return name
    return ""


def _list_linter_commands(workspace: _Workspace) -> list[str]:
    """Return the scripts with a linter's conventional name, and the linters that CI runs."""
    script_tables = [workspace.scripts, *workspace.member_scripts.values()]
    names = [name for scripts in script_tables for name in scripts if _LINT_SCRIPT.fullmatch(name)]
    commands = []
    for ci_command in workspace.project.list_ci_commands():
        if (match := _SCRIPT_COMMAND.fullmatch(ci_command)) and _CI_LINT_SCRIPT.search(match[1]):
            names.append(match[1])
        elif (match := _LINTER_COMMAND.fullmatch(ci_command)) and not has_modifying_option(ci_command):
            commands.append(workspace.manager.build_binary_command(match[1]))
    for name in dict.fromkeys(names):
        if not any(has_modifying_option(_expand_script(scripts, name)) for scripts in script_tables):
            commands += workspace.list_commands(name)
    return commands


def _expand_script(scripts: Scripts, name: str) -> str:
    """Return the text of the script `name`, followed by that of the scripts that it runs."""
    names = [name]
    for current_name in names:
        called_names = _SCRIPT_COMMAND.findall(scripts.get(current_name, ""))
        names.extend(called_name for called_name in called_names if called_name not in names)
    return "\n".join(scripts.get(current_name, "") for current_name in names)


async def _read_scripts(project: Project, directory: str) -> Scripts:
    package = await project.read_json(posixpath.normpath(f"{directory}/package.json"))
    return {name: str(script) for name, script in get_table(package, "scripts").items()}


async def _list_members(project: Project) -> list[str]:
    package = await project.read_json("package.json")
    pnpm_workspace = parse_yaml_mapping((await project.read_text("pnpm-workspace.yaml")).encode())
    patterns = [
        *get_list(package, "workspaces"),
        *get_list(get_table(package, "workspaces"), "packages"),
        *get_list(pnpm_workspace, "packages"),
    ]
    return project.list_members("package.json", patterns)
