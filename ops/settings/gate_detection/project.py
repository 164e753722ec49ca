"""A view of a repository from one of its directories, and the commands that run there."""

import re
import shlex
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import PurePosixPath
from typing import Any, Self

import msgspec

from shipfold.events.errors import InvalidInputError
from shipfold.ops.settings.ci_workflows import FileReader
from shipfold.ops.text_files import decode_text, parse_toml
lazy from shipfold.actors.analysis import file_types

type GateCommands = dict[str, list[str]]  # By the keys of [gates].

_IGNORED_DIRECTORY = re.compile(
    r"(^|/)(\.[^/]+|_[^/]*|docs?|website|([^/]*[-_])?(examples?|samples?|demos?|fixtures?|templates?|tests?)"
    r"|vendor|third[-_]party|node_modules|scripts|tools|hack|testdata|spec|e2e|fuzz|bench(es|marks?)?|playgrounds?)/",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Project:
    """The files under `directory`. `paths`, and the argument of each method, are relative to it."""

    paths: list[str]
    read_file: FileReader
    ci_commands: list[tuple[str, str]]  # Each with its directory, relative to the repository.
    directory: str = "."
    requires_tests: bool = True  # Whether a nested project needs test files to get gates.
    _texts: dict[str, str] = field(default_factory=dict)  # Shared by all the projects of a repository.

    @cached_property
    def _path_set(self) -> frozenset[str]:
        return frozenset(self.paths)

    def has_file(self, *names: str) -> bool:
        """Return whether any of `names` exists."""
        return not self._path_set.isdisjoint(names)

    def has_tests(self, *suffixes: str) -> bool:
        """Return whether a test file ends with one of `suffixes`."""
        return file_types.has_tests(path for path in self.paths if path.endswith(suffixes))

    def is_eligible(self, *, has_tests: bool) -> bool:
        """Return whether this project gets gates. The root does, because a run may add its first tests."""
        return has_tests or self.directory == "." or not self.requires_tests

    def open_directory(self, directory: str) -> Self:
        """Return the project in `directory`."""
        if directory == ".":
            return self
        prefix = f"{directory}/"
        paths = [path.removeprefix(prefix) for path in self.paths if path.startswith(prefix)]
        return replace(self, paths=paths, directory=str(PurePosixPath(self.directory, directory)))

    def list_manifest_directories(self, *names: str) -> list[str]:
        """Return the directories that contain one of `names`, each parent before its children."""
        parts = (path.rpartition("/") for path in self.paths)
        directories = {directory or "." for directory, _, name in parts if name in names}
        return sorted(directories, key=PurePosixPath)

    def list_project_directories(self, *names: str) -> list[str]:
        """Return the directories that contain one of `names`, except for samples, fixtures and tools."""
        directories = self.list_manifest_directories(*names)
        return [directory for directory in directories if not is_ignored_directory(directory)]

    def list_members(self, manifest_name: str, patterns: Iterable[Any]) -> list[str]:
        """Return the subdirectories with `manifest_name` that match the globs `patterns`. `!` negates a glob."""
        globs = [pattern for pattern in patterns if isinstance(pattern, str)]
        members = []
        for directory in self.list_manifest_directories(manifest_name):
            matches = [glob for glob in globs if PurePosixPath(directory).full_match(glob.removeprefix("!"))]
            if directory != "." and matches and not any(glob.startswith("!") for glob in matches):
                members.append(directory)
        return members

    def list_ci_commands(self) -> list[str]:
        """Return the commands that CI runs in this directory."""
        return [command for directory, command in self.ci_commands if directory == self.directory]

    async def read_text(self, name: str) -> str:
        """Return the text of `name`, or "" if it is missing or is not text."""
        path = str(PurePosixPath(self.directory, name))
        if self.has_file(name) and path not in self._texts:
            with suppress(InvalidInputError):
                self._texts[path] = decode_text(await self.read_file(path) or b"", name)
        return self._texts.get(path, "")

    async def read_toml(self, name: str) -> dict[str, Any]:
        """Return the table in `name`. It is empty for a malformed file, which the run may be meant to fix."""
        with suppress(InvalidInputError):
            return parse_toml(await self.read_text(name), name)
        return {}

    async def read_json(self, name: str) -> dict[str, Any] | None:
        """Return the object in `name`, or None if the file is missing or malformed."""
        with suppress(msgspec.DecodeError, RecursionError):
            return msgspec.json.decode(await self.read_text(name), type=dict[str, Any])
        return None

    def prefix_commands(self, gates: GateCommands) -> GateCommands:
        """Return `gates`, whose commands run in this directory, as commands that run in the repository's root."""
        prefix = "" if self.directory == "." else f"cd {shlex.quote(f'./{self.directory}')} && "
        return {kind: [prefix + command for command in commands] for kind, commands in gates.items()}


def is_ignored_directory(directory: str) -> bool:
    """Return whether `directory` is part of a sample, a fixture, a tool or a copy of another project."""
    return bool(_IGNORED_DIRECTORY.search(f"{directory}/"))


def is_subdirectory(directory: str, parents: Iterable[str]) -> bool:
    """Return whether `directory` is below one of `parents`."""
    return any(PurePosixPath(parent) in PurePosixPath(directory).parents for parent in parents)


def merge_commands(gate_tables: Iterable[GateCommands]) -> GateCommands:
    """Return the commands of all `gate_tables`, in order and without duplicates or empty kinds."""
    merged: GateCommands = {}
    for gates in gate_tables:
        for kind, commands in gates.items():
            if commands:
                merged[kind] = list(dict.fromkeys([*merged.get(kind, []), *commands]))
    return merged
