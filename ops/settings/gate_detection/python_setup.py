"""Builds the commands that install a Python project and its test dependencies in .venv."""

import re
import shlex
import shutil
from collections.abc import Iterable
from typing import Any

from shipfold.ops.settings.ci_workflows import get_table
from shipfold.ops.settings.gate_detection.project import Project
lazy from shipfold.actors.workspace.setup_cache.python_installers import EXPORT_DEPENDENCIES_COMMAND

VENV_PYTHON = ".venv/bin/python"
_PIP_INSTALL = f"{VENV_PYTHON} -m pip install -q"
_UV_INSTALL = f"uv pip install -q --python {VENV_PYTHON}"
_SETUPTOOLS_FILES = ("setup.py", "setup.cfg")
_TEST_GROUP_NAMES = ("test", "tests", "testing", "dev")
_REQUIREMENTS_FILE = re.compile(
    r"requirements(\.txt|[-_/](base|dev|tests?|testing)\.txt)|(dev|test)[-_]requirements\.txt"
    r"|tests?/requirements\.txt"
)


async def build_setup_commands(project: Project, members: list[str]) -> list[str]:
    """Return the setup of `project` and its uv workspace `members`, or [] if it declares no dependencies."""
    pyproject = await project.read_toml("pyproject.toml")
    requirement_files = list(filter(_REQUIREMENTS_FILE.fullmatch, project.paths))
    is_package = project.has_file("setup.py") or "project" in pyproject or "build-system" in pyproject
    if not (is_package or requirement_files or members):
        return []

    extras = await _list_test_extras(project, pyproject)
    group_arguments = _repeat_option("--group", _list_test_groups(pyproject))
    has_pytest = "pytest" in await project.read_text("pyproject.toml")
    if shutil.which("uv") and (members or project.has_file("uv.lock")):
        options = [*(["--all-packages"] if members else []), *(f"--extra={name}" for name in extras)]
        sync_command = shlex.join(["uv", "sync", *options, *group_arguments])
        return [sync_command] if has_pytest else [sync_command, f"{_UV_INSTALL} pytest"]
    if project.has_file("poetry.lock") and shutil.which("poetry"):
        return ["poetry install --no-interaction", *([] if has_pytest else ["poetry run pip install -q pytest"])]

    requirement_arguments = _repeat_option("-r", requirement_files)
    pip_arguments = [*group_arguments, *_list_development_dependencies(pyproject)]
    for member in members:
        pip_arguments += await _list_member_arguments(project, member)
    if _is_application(project, pyproject):
        extra_requirements = []
        for name in extras:
            extra_requirements += _convert_requirements(pyproject["project"]["optional-dependencies"][name])
        setup = build_venv_commands(
            "-r", ".venv/dependencies.txt", *extra_requirements, *requirement_arguments, *pip_arguments
        )
        setup.insert(1, EXPORT_DEPENDENCIES_COMMAND)
        return setup
    if not is_package:
        return build_venv_commands(*requirement_arguments, *pip_arguments)
    setup = build_venv_commands("-e", _format_extras(".", extras), *pip_arguments)
    if requirement_arguments:
        # A requirements file may pin a release of the project itself, which the editable install then replaces.
        setup.insert(-1, f"{_PIP_INSTALL} {shlex.join(requirement_arguments)}")
    return setup


def build_linter_install_command(setup: list[str], requirements: list[str]) -> str:
    """Return the command that adds `requirements` to the .venv of `setup`. Its failure does not stop a run."""
    installer = _UV_INSTALL if setup[0].startswith("uv ") else _PIP_INSTALL
    return f"{installer} {shlex.join(requirements)} || true"


async def _list_member_arguments(project: Project, member: str) -> list[str]:
    """Return the pip arguments that install the workspace member in the directory `member`."""
    member_project = project.open_directory(member)
    pyproject = await member_project.read_toml("pyproject.toml")
    if _is_application(member_project, pyproject):
        arguments = _convert_requirements(pyproject["project"].get("dependencies"))
    else:
        arguments = ["-e", _format_extras(f"./{member}", await _list_test_extras(member_project, pyproject))]
    groups = [f"./{member}/pyproject.toml:{name}" for name in _list_test_groups(pyproject)]
    return [*arguments, *_repeat_option("--group", groups), *_list_development_dependencies(pyproject)]


def _format_extras(path: str, extras: list[str]) -> str:
    return f"{path}[{','.join(extras)}]" if extras else path


def _list_test_groups(pyproject: dict[str, Any]) -> list[str]:
    return [name for name in _TEST_GROUP_NAMES if name in get_table(pyproject, "dependency-groups")]


def _repeat_option(option: str, values: Iterable[str]) -> list[str]:
    return [argument for value in values for argument in (option, value)]


async def _list_test_extras(project: Project, pyproject: dict[str, Any]) -> list[str]:
    """Return the names of the test extras in pyproject.toml, or else in setup.py and setup.cfg."""
    optional_dependencies = get_table(pyproject, "project", "optional-dependencies")
    if extras := [name for name in _TEST_GROUP_NAMES if name in optional_dependencies]:
        return extras
    setuptools_texts = [await project.read_text(name) for name in _SETUPTOOLS_FILES]
    extras_text = "\n".join(text.partition("extras_require")[2] for text in setuptools_texts)
    return [name for name in _TEST_GROUP_NAMES if re.search(rf"""['"]{name}['"]\s*:|\b{name}\s*=""", extras_text)]


def _is_application(project: Project, pyproject: dict[str, Any]) -> bool:
    """Return whether the project declares dependencies but no packaging, so that `pip install .` often fails."""
    has_packaging = (
        "build-system" in pyproject
        or get_table(pyproject, "tool", "setuptools")
        or get_table(pyproject, "project", "scripts")
    )
    has_package_layout = any(path in _SETUPTOOLS_FILES or path.startswith("src/") for path in project.paths)
    return bool(get_table(pyproject, "project")) and not has_packaging and not has_package_layout


def _list_development_dependencies(pyproject: dict[str, Any]) -> list[str]:
    """Return Poetry's and uv's development dependencies, without Poetry's non-standard versions."""
    poetry = get_table(pyproject, "tool", "poetry")
    constraints: dict[str, Any] = {}
    for group_name in _TEST_GROUP_NAMES:
        constraints |= get_table(poetry, "group", group_name, "dependencies")
    constraints |= get_table(poetry, "dev-dependencies")
    # A table can name a path or another source, and such a package must not be installed from the index.
    names = [name for name, constraint in constraints.items() if isinstance(constraint, str) and name != "pytest"]
    return [*names, *_convert_requirements(get_table(pyproject, "tool", "uv").get("dev-dependencies"))]


def _convert_requirements(value: Any) -> list[str]:
    return [str(requirement) for requirement in value] if isinstance(value, list) else []


def build_venv_commands(*pip_arguments: str) -> list[str]:
    """Return the commands that create .venv and install `pip_arguments` and pytest."""
    commands = ["python3 -m venv .venv"]
    if "--group" in pip_arguments:
        commands.append(f"{_PIP_INSTALL} 'pip>=25.1'")
    commands.append(f"{_PIP_INSTALL} {shlex.join([*pip_arguments, 'pytest'])}")
    return commands
