"""Detects a Python project's linters and type checkers, from CI, pre-commit and pyproject.toml."""

import re
import shlex
from typing import Any

from shipfold.ops.settings.ci_workflows import get_list, get_string, get_table, parse_yaml_mapping
from shipfold.ops.settings.gate_detection.ci_commands import has_modifying_option
from shipfold.ops.settings.gate_detection.project import Project

# The arguments that check a whole project, by the start of the command.
_DEFAULT_ARGUMENTS = {
    "ruff check": ".",
    "ruff format": "--check .",
    "black": "--check .",
    "isort": "--check-only .",
    "flake8": "--extend-exclude=.venv",
    "mypy": ".",
    "pyright": "",
    "ty check": "",
    "pylint": None,  # It has no default target, so only a command from CI is used.
}
_FORMATTERS = ("ruff format", "black", "isort")
_HOOK_LINTERS = {
    **{name: name for name in ("black", "isort", "flake8", "mypy", "pyright")},
    **{"ruff": "ruff check", "ruff-check": "ruff check", "ruff-format": "ruff format", "black-jupyter": "black"},
}
_TABLE_LINTERS = {"ruff": "ruff check", "mypy": "mypy", "pyright": "pyright"}
_LAUNCHER = re.compile(r"^((uv|poetry|pdm|pipenv) run( --[\w=-]+)* |uvx |pipx run )?(python3? -m )?")


async def detect_python_linters(project: Project) -> tuple[list[str], list[str]]:
    """Return the commands of the linters, and the requirements that install their programs."""
    pyproject = await project.read_toml("pyproject.toml")
    commands = _list_ci_linters(project)
    hooks = await _list_hooks(project)
    default_commands = {}
    for linter, _, hook in hooks:
        # The arguments of a hook with its own `entry` may be those of another program, such as make.
        arguments = [] if "entry" in hook else get_list(hook, "args")
        options = [argument for argument in arguments if isinstance(argument, str)]
        default_commands[linter] = _build_default_command(linter, pyproject, options)
    for table_name, linter in _TABLE_LINTERS.items():
        if table_name in get_table(pyproject, "tool") or project.has_file(
            f"{table_name}.toml", f"{table_name}.ini"
        ):
            default_commands.setdefault(linter, _build_default_command(linter, pyproject, []))
    for linter, command in default_commands.items():
        commands.setdefault(linter, [command])
    if not commands:
        return [], []

    versions = {linter.split()[0]: version for linter, version, _ in hooks if version}
    for lock_name in ("uv.lock", "poetry.lock"):
        for package in get_list(await project.read_toml(lock_name), "package"):
            versions[get_string(package, "name")] = get_string(package, "version")
    programs = dict.fromkeys(linter.split()[0] for linter in commands)
    requirements = [f"{name}=={versions[name]}" if versions.get(name) else name for name in programs]
    return [f".venv/bin/{command}" for variants in commands.values() for command in variants], requirements


def _list_ci_linters(project: Project) -> dict[str, list[str]]:
    commands: dict[str, list[str]] = {}
    for ci_command in project.list_ci_commands():
        command = _LAUNCHER.sub("", ci_command)
        linter = next((name for name in _DEFAULT_ARGUMENTS if f"{command} ".startswith(f"{name} ")), None)
        if linter is None or has_modifying_option(command) or "--exit-zero" in command:
            continue
        if linter not in _FORMATTERS or "--check" in command or "--diff" in command:
            exclusion = " --extend-exclude=.venv" if linter == "flake8" and "exclude" not in command else ""
            commands.setdefault(linter, []).append(command + exclusion)
    return commands


async def _list_hooks(project: Project) -> list[tuple[str, str, dict[str, Any]]]:
    """Return the linter, the version or "", and the definition of each known pre-commit hook."""
    config = parse_yaml_mapping((await project.read_text(".pre-commit-config.yaml")).encode())
    hooks = []
    for repository in get_list(config, "repos"):
        version_match = re.fullmatch(r"v?(\d+(\.\d+)+)", get_string(repository, "rev"))
        for hook in get_list(repository, "hooks"):
            linter = _HOOK_LINTERS.get(get_string(hook, "id"))
            if linter and get_list(hook, "stages") != ["manual"]:
                hooks.append((linter, version_match[1] if version_match else "", hook))
    return hooks


def _build_default_command(linter: str, pyproject: dict[str, Any], hook_options: list[str]) -> str:
    """Return the command that checks the project with `linter`, and changes no file."""
    options = [option for option in hook_options if not has_modifying_option(option)]
    arguments = _DEFAULT_ARGUMENTS[linter] or ""
    if linter == "mypy" and get_table(pyproject, "tool", "mypy").keys() & {"files", "packages", "modules"}:
        arguments = ""
    return " ".join(filter(None, [linter, shlex.join(options), arguments]))
