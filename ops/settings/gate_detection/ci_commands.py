"""Extracts the commands that can run outside CI from the workflows and the pre-commit configuration."""

import posixpath
import re
import shlex
from collections.abc import Iterator

from shipfold.ops.settings.ci_workflows import CiStep, FileReader, load_ci_jobs

# Variables, expressions, redirections, pipes and subshells depend on the state of the CI job.
_SHELL_SYNTAX = re.compile(r"[$`|<>;&(){}]")
_COMPOUND_COMMAND = re.compile(r"^\s*(if|for|while|case|pushd)\b|<<", re.MULTILINE)
_MODIFYING_OPTION = re.compile(r"--(fix|write|apply|in-place|install-types)\b|(?<!\S)-w\b")
_ACTION_COMMANDS = {
    "astral-sh/ruff-action": "ruff check .",
    "chartboost/ruff-action": "ruff check .",
    "psf/black": "black --check .",
    "golangci/golangci-lint-action": "golangci-lint run",
}


async def load_ci_commands(paths: list[str], read_file: FileReader) -> list[tuple[str, str]]:
    """Return the directory and text of each simple command that must pass for CI to accept a change."""
    jobs = [job for job in await load_ci_jobs(paths, read_file) if job.checks_changes]
    steps = [step for job in jobs for step in job.steps if not step.ignores_failure]
    return list(dict.fromkeys(command for step in steps for command in _list_step_commands(step)))


def has_modifying_option(command: str) -> bool:
    """Return whether `command` has an option that makes a linter change files or install packages."""
    return bool(_MODIFYING_OPTION.search(command))


def _list_step_commands(step: CiStep) -> Iterator[tuple[str, str]]:
    script = step.script or _ACTION_COMMANDS.get(step.action, "")
    if _COMPOUND_COMMAND.search(script):
        return
    directory = posixpath.normpath(step.directory)
    for line in re.split(r"\n|&&", script.replace("\\\n", " ")):
        try:
            arguments = shlex.split(line, comments=True)
        except ValueError:  # A quoted string spans several lines.
            return
        match arguments:
            case ["cd", path]:
                directory = posixpath.normpath(posixpath.join(directory, path))
            case [_, *_] if not _SHELL_SYNTAX.search(line):
                yield directory, re.sub(r"\s+#[^'\"]*$", "", line).strip()
