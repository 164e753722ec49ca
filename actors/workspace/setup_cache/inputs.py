"""Finds the inputs of setup commands. A stale setup gives wrong results, so the default is the whole tree.

A narrower scope applies only if every command is a known installer that reads nothing but declared files.
"""

import os
import re
import shlex
from collections.abc import Iterable
from pathlib import Path

from shipfold.actors.git.objects import DIRECTORY_MODE, SYMLINK_MODE, TreeEntry
from shipfold.actors.workspace.setup_cache.collector import (
    InputCollector,
    UndeclaredInputsError,
    require_known_options,
)
from shipfold.actors.workspace.setup_cache.key import SetupInputs, is_manifest
from shipfold.actors.workspace.setup_cache.node_installers import collect_node_inputs
from shipfold.actors.workspace.setup_cache.python_installers import (
    EXPORT_DEPENDENCIES_COMMAND,
    collect_pip_inputs,
    collect_sync_inputs,
    read_pyproject,
)
from shipfold.events.errors import InvalidInputError

_SHELL_EXPANSION = re.compile(r"[$`\n]")
_VERSIONED_PROGRAM = re.compile(r"(python|pip)[\d.]+")
_NODE_MANAGER_PACKAGE = re.compile(r"(pnpm|yarn|bun)@\d[\w.-]*")
_YARN_PACKAGE_OPTION = "--package=@yarnpkg/cli-dist@"
_BROWSER_NAMES = ("chromium", "chromium-headless-shell", "firefox", "webkit")


def find_setup_inputs(
    commands: Iterable[str], root: Path, listing: dict[str, TreeEntry], output_paths: Iterable[str]
) -> SetupInputs:
    """Return the inputs of `commands`, which have run in `root` and created `output_paths` there.

    `listing` has the tracked entries under `root`.
    """
    collector = InputCollector(root, listing, output_paths)
    try:
        for command in commands:
            _collect_shell_inputs(collector, command)
    except UndeclaredInputsError:
        return SetupInputs("tree")
    except OSError, InvalidInputError, ValueError, TypeError, AttributeError:  # A manifest is malformed.
        return SetupInputs("tree")
    for path, (mode, _) in listing.items():
        if mode == SYMLINK_MODE and (path in collector.paths or is_manifest(path)):
            return SetupInputs("tree")  # The content of its target is not in the key.
    return SetupInputs(collector.scope, tuple(sorted(collector.paths)))


def _collect_shell_inputs(collector: InputCollector, command: str) -> None:
    """Collect the inputs of the shell `command`, which must be a list of simple commands."""
    if _SHELL_EXPANSION.search(command):
        raise UndeclaredInputsError(f"the command has an expansion or several lines: {command}")
    directory = "."
    for arguments in _split_command_list(command):
        match arguments:
            case ["cd", path]:
                directory = collector.resolve_path(directory, path)
                entry = collector.listing.get(directory)
                if directory != "." and not (entry and entry[0] == DIRECTORY_MODE):
                    raise UndeclaredInputsError(f"{path} is not a tracked directory")
            case _ if [arguments] == _split_command_list(EXPORT_DEPENDENCIES_COMMAND):
                read_pyproject(collector, directory)
            case [program, *program_arguments]:
                if os.path.normpath(os.path.join(directory, program)) in collector.listing and "/" in program:
                    raise UndeclaredInputsError(f"{program} is a script in the project")
                _collect_program_inputs(collector, directory, [_normalize_program(program), *program_arguments])


def _collect_program_inputs(collector: InputCollector, directory: str, arguments: list[str]) -> None:
    """Collect the inputs of one simple command that runs in `directory`."""
    match arguments:
        case [*command, "||", "true"]:
            _collect_program_inputs(collector, directory, command)
        case ["npx", "--yes", package, "install", *options] if _NODE_MANAGER_PACKAGE.fullmatch(package):
            collect_node_inputs(collector, options)
        case ["npx", "--yes", package, "yarn", "install", *options] if package.startswith(_YARN_PACKAGE_OPTION):
            collect_node_inputs(collector, options)
        case ["python", "-m", "venv" | "pip" as module, *_] if _is_module_shadowed(collector, directory, module):
            raise UndeclaredInputsError(f"the project has a module named {module}")
        case ["python", "-m", "venv", *options, _] | ["uv", "venv", *options, _]:
            require_known_options(options, ("-q", "--clear", "--seed", "--without-pip", "--system-site-packages"))
        case (
            ["pip", "install", *options]
            | ["python", "-m", "pip", "install", *options]
            | ["poetry", "run", "pip", "install", *options]
        ):
            collect_pip_inputs(collector, directory, options)
        case ["uv", "pip", "install", *options]:
            if collector.read_input(directory, "pyproject.toml") is not None:  # It may configure uv.
                read_pyproject(collector, directory)
            collect_pip_inputs(collector, directory, options)
        case ["uv", "sync", *options] | ["poetry", "install", *options]:
            collect_sync_inputs(collector, directory, options)
        case ["npm", "ci", *options] | ["npm" | "pnpm" | "yarn" | "bun", "install", *options]:
            collect_node_inputs(collector, options)
        case ["npx", "playwright", "install", *browsers]:
            require_known_options(browsers, _BROWSER_NAMES)
        case ["go", "mod", "download"] | ["cargo", "fetch"] | ["cargo", "fetch", "--locked"] | ["uv", "venv"]:
            pass
        case _:
            raise UndeclaredInputsError(f"unknown command: {shlex.join(arguments)}")


def _split_command_list(command: str) -> list[list[str]]:
    """Return the tokens of each part of `command` between `&&` and `;`. Any other operator remains a token."""
    lexer = shlex.shlex(command, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    lexer.commenters = ""
    commands: list[list[str]] = [[]]
    for token in lexer:
        if token in ("&&", ";"):
            commands.append([])
        else:
            commands[-1].append(token)
    return commands


def _normalize_program(program: str) -> str:
    """Return the base name of `program`, without the version suffix of Python or pip."""
    name = os.path.basename(program)
    match = _VERSIONED_PROGRAM.fullmatch(name)
    return match[1] if match else name


def _is_module_shadowed(collector: InputCollector, directory: str, module: str) -> bool:
    """Return whether `python -m module` in `directory` would run the project's code."""
    paths = (f"{module}.py", f"{module}/__init__.py")
    return any(collector.read_input(directory, path) is not None for path in paths)
