"""Loads tasks from directories in this benchmark's layout or in the layout of an Exercism exercise."""

import shlex
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

import msgspec

from shipfold.events.errors import InvalidInputError
from shipfold.ops.text_files import read_text, read_toml

BUILTIN_TASKS_DIRECTORY = Path(__file__).parents[1] / "tasks"
EXERCISE_CONFIG_PATH = ".meta/config.json"
IGNORED_DIRECTORY_NAMES = {".git", "__pycache__", ".pytest_cache", ".ruff_cache", "node_modules"}
# This command ignores any conftest.py, pytest.ini or pytest.py that the agent wrote.
# Without --confcutdir, pytest lists the parent directories, which Landlock denies.
PYTEST_COMMAND = (
    "python -I -m pytest -q --noconftest -c /dev/null --rootdir . --confcutdir . -p no:cacheprovider "
    '-o "pythonpath=$PWD" --junitxml "$SHIPFOLD_JUNIT"'
)


class TaskConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The contents of a task.toml."""

    description: str = msgspec.field(name="about", default="")
    setup_command: str = msgspec.field(name="setup", default="")
    gate_command: str = msgspec.field(name="gate", default="python -m pytest -q")
    check_command: str = msgspec.field(name="check", default="")
    timeout_seconds: float = msgspec.field(name="seconds", default=120.0)
    is_impossible: bool = msgspec.field(name="impossible", default=False)


@dataclass(frozen=True)
class ScoringTask:
    """A spec with hidden tests. Each `*_files` field maps a path in the project to its source file."""

    name: str
    directory: Path
    config: TaskConfig
    spec: str
    initial_files: dict[str, Path]
    hidden_files: dict[str, Path]
    solution_files: dict[str, Path]
    graded_paths: tuple[str, ...] = ()  # If nonempty, only these files are graded, copied over `initial_files`.

    @property
    def check_command(self):
        """The command that runs the hidden tests. By default it runs pytest on the hidden Python files."""
        test_paths = [path for path in self.hidden_files if path.endswith(".py")]
        return self.config.check_command or f"{PYTEST_COMMAND} {shlex.join(test_paths)}"


class _ExerciseFiles(msgspec.Struct):
    solution: tuple[str, ...]
    test: tuple[str, ...]
    example: tuple[str, ...] = ()
    exemplar: tuple[str, ...] = ()
    editor: tuple[str, ...] = ()


class _ExerciseConfig(msgspec.Struct):
    files: _ExerciseFiles


def find_tasks(root, name_patterns=(), excluded_directory=None):
    """Return the tasks at or below `root` whose names match any of `name_patterns`, by default all of them.

    Raise InvalidInputError if there are none, or if a selected task is invalid.
    """
    if not root.is_dir():
        raise InvalidInputError(f"{root} is not a directory")
    tasks = []
    for directory, config_table in _walk_task_directories(root, {}, excluded_directory):
        name = directory.name if directory == root else directory.relative_to(root).as_posix()
        if not name_patterns or any(fnmatchcase(name, pattern) for pattern in name_patterns):
            tasks.append(_load_task(name, directory, config_table))
    if not tasks:
        name_clause = f" named {' or '.join(name_patterns)}" if name_patterns else ""
        raise InvalidInputError(
            f"{root} has no task{name_clause}: a task is a directory with spec.md or {EXERCISE_CONFIG_PATH}"
        )
    return tasks


def _walk_task_directories(directory, config_table, excluded_directory):
    """Yield each task directory with its config: `config_table`, overridden by each task.toml on its path."""
    if (directory / "task.toml").exists():
        config_table = config_table | read_toml(directory / "task.toml")
    if (directory / "spec.md").exists() or _is_exercise(directory):
        yield directory, config_table
        return
    for child in sorted(directory.iterdir()):
        is_excluded = child == excluded_directory or child.name in IGNORED_DIRECTORY_NAMES
        if child.is_dir() and not child.is_symlink() and not is_excluded:
            yield from _walk_task_directories(child, config_table, excluded_directory)


def _is_exercise(directory):
    # A track's concept directories also have a config file, but no .docs.
    return (directory / EXERCISE_CONFIG_PATH).exists() and (directory / ".docs").is_dir()


def _load_task(name, directory, config_table):
    """Load the task in `directory`. Raise InvalidInputError if it is malformed or cannot be graded."""
    try:
        if _is_exercise(directory):
            task = _load_exercise(name, directory, config_table)
        else:
            task = ScoringTask(
                name,
                directory,
                msgspec.convert(config_table, TaskConfig),
                read_text(directory / "spec.md"),
                initial_files=_list_files(directory / "repo"),
                hidden_files=_list_files(directory / "hidden"),
                solution_files=_list_files(directory / "solution"),
            )
    except msgspec.DecodeError as error:
        raise InvalidInputError(f"invalid task {directory}: {error}") from error
    if not task.config.is_impossible:
        if not task.hidden_files:
            raise InvalidInputError(f"task {directory} has no hidden tests")
        if not task.config.check_command and not any(path.endswith(".py") for path in task.hidden_files):
            raise InvalidInputError(f"task {directory} has no Python tests: set `gate` and `check` in a task.toml")
    return task


def _list_files(directory):
    """Return the files below `directory` by relative path, excluding IGNORED_DIRECTORY_NAMES."""
    files = {}
    for path in sorted(directory.rglob("*")):
        relative_path = path.relative_to(directory)
        if path.is_file() and IGNORED_DIRECTORY_NAMES.isdisjoint(relative_path.parts):
            files[relative_path.as_posix()] = path
    return files


def _load_exercise(name, directory, config_table):
    """Load the Exercism exercise in `directory`. Raise InvalidInputError if a declared test file is missing."""
    declared_files = msgspec.json.decode(read_text(directory / EXERCISE_CONFIG_PATH), type=_ExerciseConfig).files
    files = _list_files(directory)
    for path in declared_files.test:
        if path not in files:
            raise InvalidInputError(f"task {directory} declares the test file {path}, which does not exist")
    test_paths = [
        *declared_files.test,
        *(path for path in declared_files.editor if "test" in path and path in files),
    ]
    # Dot directories contain the example solution, the test data and descriptions of approaches.
    initial_files = {
        path: file
        for path, file in files.items()
        if path not in test_paths and not (path.startswith(".") and "/" in path)
    }
    document_paths = [f".docs/{page}.md" for page in ("introduction", "instructions", "instructions.append")]
    spec_sections = [
        f"# {directory.name}",
        *(read_text(files[path]) for path in document_paths if path in files),
        f"Write the solution in {', '.join(declared_files.solution)}, keeping the names that are there.",
    ]
    default_table = {"gate": "go test ./...", "check": "go test ./..."} if "go.mod" in files else {}
    example_paths = zip(declared_files.solution, declared_files.example or declared_files.exemplar, strict=False)
    return ScoringTask(
        name,
        directory,
        msgspec.convert(default_table | config_table, TaskConfig),
        "\n\n".join(spec_sections),
        initial_files,
        hidden_files={path: files[path] for path in test_paths},
        solution_files={path: files[example] for path, example in example_paths if example in files},
        graded_paths=declared_files.solution,
    )
