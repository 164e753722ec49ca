"""Runs the `git` command with hooks disabled and without the `GIT_*` variables of the parent process."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import anyio

from shipfold.events.errors import InvalidInputError, TransientError

MIN_GIT_VERSION = (2, 39)
GIT_TIMEOUT_SECONDS = 900
# With these variables, git reads no user or system config, attributes or ignore file.
ISOLATED_CONFIG_VARIABLES = {
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_CONFIG_NOSYSTEM": "1",
    "GIT_ATTR_NOSYSTEM": "1",
    "XDG_CONFIG_HOME": "/-",
}

_CONFIG_OPTIONS = (
    *("-c", "core.hooksPath=/dev/null"),
    *("-c", "core.fsmonitor=false"),
    *("-c", "gc.auto=0"),
    *("-c", "maintenance.auto=false"),
    *("-c", "core.quotePath=false"),
    *("-c", "core.fsync=reference"),  # A ref must be durable before an event refers to it.
)
# Access to remotes depends on these, so they are inherited.
_REMOTE_ACCESS_VARIABLES = ("GIT_SSH", "GIT_SSH_COMMAND", "GIT_ASKPASS", "GIT_SSL_CAINFO", "GIT_CONFIG_GLOBAL")
_FIXED_VARIABLES = {
    "GIT_TERMINAL_PROMPT": "0",
    "GIT_OPTIONAL_LOCKS": "0",
    "GIT_NO_REPLACE_OBJECTS": "1",
    "LC_ALL": "C",
}


class GitCommandError(TransientError):
    """A git command timed out or exited with a status that the caller does not allow."""

    def __init__(self, subcommand: str, exit_status: int, error_output: str) -> None:
        self.cause = error_output or f"exit status {exit_status}"
        super().__init__(f"git {subcommand} failed: {self.cause}")


async def run_git(
    directory: Path,
    *arguments: str,
    input: bytes = b"",
    env: dict[str, str] | None = None,
    allowed_statuses: tuple[int, ...] = (0,),
) -> bytes:
    """Run git in `directory`, with `env` added to its environment, and return its standard output.

    Raise GitCommandError on a timeout, or if the exit status is not in `allowed_statuses`.
    """
    inherited_variables = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("GIT_") or name in _REMOTE_ACCESS_VARIABLES
    }
    with anyio.move_on_after(GIT_TIMEOUT_SECONDS):
        process = await anyio.run_process(
            ["git", *_CONFIG_OPTIONS, *arguments],
            input=input or None,
            stdin=None if input else subprocess.DEVNULL,
            cwd=directory,
            env=inherited_variables | _FIXED_VARIABLES | (env or {}),
            check=False,
            start_new_session=True,  # Otherwise Ctrl-C would reach git too, and be reported as a git failure.
        )
        if process.returncode not in allowed_statuses:
            raise GitCommandError(arguments[0], process.returncode, decode_output(process.stderr))
        return process.stdout
    raise GitCommandError(arguments[0], -1, f"timeout after {GIT_TIMEOUT_SECONDS} s")


async def check_git_version() -> str:
    """Return the output of `git version`. Raise InvalidInputError if git is missing or is too old."""
    if not shutil.which("git"):
        raise InvalidInputError("git is not installed, or is not on PATH")
    version_text = decode_output(await run_git(Path("/"), "version"))
    version = tuple(int(number) for number in re.findall(r"\d+", version_text)[:2])
    if version < MIN_GIT_VERSION:
        major, minor = MIN_GIT_VERSION
        raise InvalidInputError(f"{version_text} is too old: shipfold requires git {major}.{minor} or later")
    return version_text


def decode_output(output: bytes) -> str:
    """Return `output` as text, without leading and trailing whitespace."""
    return output.decode(errors="replace").strip()


def decode_paths(output: bytes) -> list[str]:
    """Return the NUL-terminated fields of `output`, which a command printed with `-z`."""
    return [field.decode(errors="replace") for field in output.split(b"\0") if field]
