"""Detects the gates of Python projects and uv workspaces."""

import posixpath
import re
import shlex
import shutil
from pathlib import Path

from shipfold.ops.settings.ci_workflows import get_list, get_table
from shipfold.ops.settings.gate_detection.project import GateCommands, Project, is_subdirectory, merge_commands
from shipfold.ops.settings.gate_detection.python_linters import detect_python_linters
from shipfold.ops.settings.gate_detection.python_setup import (
    VENV_PYTHON,
    build_linter_install_command,
    build_setup_commands,
    build_venv_commands,
)

_TEST_FILE = re.compile(r"(.*/)?(test_[^/]*|tests|[^/]*_test)\.py")
_UNITTEST_FILE = re.compile(r"(.*/)?test[^/]*\.py")


async def detect_python_gates(repository: Project) -> GateCommands:
    """Return the gates of every Python project. Each has its own .venv, unless it is in a uv workspace."""
    directories = repository.list_project_directories("pyproject.toml", "setup.py", "requirements.txt")
    separate_directories: list[str] = []
    all_members: set[str] = set()
    for directory in directories:
        project = repository.open_directory(directory)
        if directory in all_members:
            continue
        all_members.update(posixpath.normpath(f"{directory}/{name}") for name in await list_uv_members(project))
        # Below another project, a requirements file alone usually belongs to one of that project's modules.
        is_independent = project.has_file("pyproject.toml", "setup.py") or not is_subdirectory(
            directory, directories
        )
        if directory != "." and is_independent and project.is_eligible(has_tests=_has_python_tests(project, [])):
            separate_directories.append(directory)

    gate_tables = []
    for directory in [".", *separate_directories]:
        nested_directories = [
            posixpath.relpath(name, directory)
            for name in separate_directories
            if is_subdirectory(name, [directory])
        ]
        gate_tables.append(await _detect_project_gates(repository.open_directory(directory), nested_directories))
    return merge_commands(gate_tables)


def detect_unpackaged_python_gates(project: Project) -> GateCommands:
    """Return the gates of a project that has Python tests and declares no dependencies."""
    if not _has_python_tests(project, []) and not any(map(_UNITTEST_FILE.fullmatch, project.paths)):
        return {}
    pytest_path = shutil.which("pytest")
    python_path = shutil.which("python3")
    if pytest_path and python_path and Path(pytest_path).parent == Path(python_path).parent:
        return {"test": ["python3 -m pytest"]}
    return {"setup": build_venv_commands(), "test": [f"{VENV_PYTHON} -m pytest"]}


async def list_uv_members(project: Project) -> list[str]:
    """Return the directories of the members of the uv workspace whose root is `project`."""
    workspace = get_table(await project.read_toml("pyproject.toml"), "tool", "uv", "workspace")
    exclusions = [f"!{pattern}" for pattern in get_list(workspace, "exclude")]
    return project.list_members("pyproject.toml", [*get_list(workspace, "members"), *exclusions])


async def _detect_project_gates(project: Project, nested_directories: list[str]) -> GateCommands:
    """Return the gates of `project`, which do not run the tests of the projects in `nested_directories`."""
    members = await list_uv_members(project)
    setup = await build_setup_commands(project, members)
    if not setup:
        return {}
    # One pytest process cannot import the `tests` packages of two projects.
    tested_members = [name for name in members if _has_python_tests(project.open_directory(name), [])]
    excluded_directories = [*nested_directories, *tested_members]
    has_own_tests = _has_python_tests(project, excluded_directories)
    if nested_directories and not tested_members and not has_own_tests:
        return {}

    test_commands = []
    if has_own_tests or not tested_members:
        test_commands.append(f"{VENV_PYTHON} {await _build_test_arguments(project, excluded_directories)}")
    linter_commands, requirements = await detect_python_linters(project)
    if requirements:
        setup.append(build_linter_install_command(setup, requirements))
    gate_tables = [project.prefix_commands({"setup": setup, "optional": linter_commands, "test": test_commands})]
    for name in tested_members:
        member = project.open_directory(name)
        python_path = posixpath.relpath(VENV_PYTHON, name)
        command = f"{python_path} {await _build_test_arguments(member, [])}"
        gate_tables.append(member.prefix_commands({"test": [command]}))
    return merge_commands(gate_tables)


async def _build_test_arguments(project: Project, excluded_directories: list[str]) -> str:
    has_pytest = "pytest" in await project.read_text("pyproject.toml")
    if project.has_file("manage.py") and not has_pytest and not project.has_file("pytest.ini", "conftest.py"):
        return "manage.py test"
    return shlex.join(["-m", "pytest", *(f"--ignore={directory}" for directory in excluded_directories)])


def _has_python_tests(project: Project, excluded_directories: list[str]) -> bool:
    prefixes = tuple(f"{directory}/" for directory in excluded_directories)
    return any(_TEST_FILE.fullmatch(path) and not path.startswith(prefixes) for path in project.paths)
