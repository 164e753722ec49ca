"""Runs the user's git hooks. A hook commonly runs the project's code, so it always runs in the sandbox."""

import os
import re
import shlex
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import anyio

from shipfold.actors.git.cli import decode_output, run_git
from shipfold.actors.git.repository import get_git_directory
from shipfold.actors.runtime.task_context import TaskContext
from shipfold.actors.sandbox import toolchains
from shipfold.actors.sandbox.command import truncate_middle
from shipfold.actors.workspace.setup import run_agent_setup
from shipfold.actors.workspace.workspace import Workspace, open_workspace

_INSTALL_SCRIPT = Path(__file__).with_name("install_hook.sh")
# Other config keys may contain credentials.
_CONFIG_KEYS = r"^(user\.(name|email)$|hooks\.|secrets\.|branch\..*\.merge$|remote\..*\.fetch$)"
_CREDENTIAL_KEY = re.compile(rb"^hooks\.[^\n]*(token|passw|secret|key|auth|url|webhook)", re.IGNORECASE)
_ABSOLUTE_PATH = re.compile(r"""(?<![^\s=;&|('"])/[^\s;&|)'"]+""")
# The configuration of pre-commit, lefthook and husky 4.
_HOOK_MANAGER_FILES = (".pre-commit-config.yaml", "lefthook*.*", ".lefthook*", ".huskyrc*", "husky.config.*")
_MAX_OUTPUT_CHARACTERS = 8000


@dataclass(frozen=True)
class HookRunner:
    """Runs one hook in one workspace. Create it with `open_hook_runner`."""

    workspace: Workspace
    hook: str  # Absolute, or relative to the root of `workspace`.
    read_paths: Sequence[Path]
    timeout_seconds: float
    setup_error: str

    async def run_script(
        self, script: Path, arguments: Sequence[str], inputs: dict[str, bytes], read_paths: Sequence[Path] = ()
    ) -> str:
        """Run `script` with the hook and `arguments`. Return its exit status and output, or "" if it succeeds.

        `inputs` are written to the directory of the script's copy.
        """
        self.write_input_files(inputs | {"run.sh": script.read_bytes()})
        command = shlex.join(["bash", self._get_input_path("run.sh"), self.hook, *arguments])
        env = self.workspace.services.variables
        read_paths = (*self.read_paths, *read_paths)
        async with self.workspace.start_command(command, env=env, read_paths=read_paths) as running:
            with anyio.move_on_after(self.timeout_seconds):
                await running.process.wait()
            if running.process.returncode == 0:
                return ""
            if running.process.returncode is None:
                exit_description = f"timeout after gate_seconds={self.timeout_seconds:g}"
            else:
                exit_description = running.describe_exit()
            output = truncate_middle(running.read_output(), _MAX_OUTPUT_CHARACTERS).strip()
        return "\n".join(filter(None, (self.setup_error, output, f"[{exit_description}]")))

    def write_input_files(self, inputs: dict[str, bytes]) -> None:
        for name, content in inputs.items():
            self.workspace.write_file(self._get_input_path(name), content)

    def read_output_file(self, name: str) -> bytes:
        return self.workspace.read_file(self._get_input_path(name))

    def _get_input_path(self, name: str) -> str:
        return str(self.workspace.temp_directory / "hook" / name)


@asynccontextmanager
async def open_hook_runner(context: TaskContext, repo: Path, hook: Path, commit: str) -> AsyncIterator[HookRunner]:
    """Yield a runner for `hook` of `repo`, in a checkout of `commit` after setup."""
    workspace_hook, copies = _locate_hook_files(repo, await get_git_directory(repo), hook)
    read_paths = [*copies.values(), hook.resolve(), *_find_hook_programs(hook)]
    if workspace_hook.is_absolute():
        read_paths.append(hook.parent)
    inputs = {
        "config": await _read_hook_config(repo),
        "copies": os.fsencode("".join(f"{source}\0{target}\0" for target, source in copies.items())),
        _INSTALL_SCRIPT.name: _INSTALL_SCRIPT.read_bytes(),
    }
    async with open_workspace(context, commit, "gate") as workspace:
        setup_error = await run_agent_setup(context.run, workspace)
        hook_path = os.path.join(".", workspace_hook)
        runner = HookRunner(workspace, hook_path, read_paths, context.run.settings.gate_seconds, setup_error)
        runner.write_input_files(inputs)
        yield runner


async def find_hook(repo: Path, name: str) -> Path | None:
    """Return the hook `name` that the user's git would run, or None if there is none."""
    output = await run_git(repo, "config", "--type=path", "--get-all", "core.hooksPath")
    # The last value is the one with which `run_git` disables hooks.
    *configured_paths, _ = decode_output(output).split("\n")
    hooks_directory = repo / configured_paths[-1] if configured_paths else await get_git_directory(repo) / "hooks"
    hook = Path(os.path.normpath(hooks_directory / name))
    # Husky installs a dispatcher for every hook, whether or not the user has a script for it.
    if hook.parent.match(".husky/_") and not (hook.parent.parent / name).exists():
        return None
    return hook if hook.is_file() and os.access(hook, os.X_OK) else None


def _locate_hook_files(repo: Path, git_directory: Path, hook: Path) -> tuple[Path, dict[Path, Path]]:
    """Return the path at which to run `hook`, and the user's files to copy, by their path in the workspace.

    They replace the run's versions, so that an agent cannot disable the hook by editing it.
    """
    copies = {Path(".git/hooks"): (git_directory / "hooks").resolve()}
    for pattern in _HOOK_MANAGER_FILES:
        copies |= {Path(path.name): path.resolve() for path in repo.glob(pattern)}
    if hook.parent == git_directory / "hooks":
        workspace_hook = Path(".git/hooks", hook.name)
    elif hook.is_relative_to(repo):
        workspace_hook = hook.relative_to(repo)
        directory = workspace_hook.parent
        if directory.name == "_":  # Husky keeps its dispatcher in .husky/_ and the user's scripts in .husky.
            directory = directory.parent
        copied_path = directory if directory.parts else workspace_hook
        copies[copied_path] = (repo / copied_path).resolve()
    else:
        workspace_hook = hook
    if (target := hook.resolve()).is_relative_to(repo) and not target.is_relative_to(git_directory):
        copies[target.relative_to(repo)] = target
    return workspace_hook, {path: source for path, source in copies.items() if source.exists()}


def _find_hook_programs(hook: Path) -> list[Path]:
    """Return the programs that `hook` names by absolute path, with their installations.

    The hooks of pre-commit and lefthook do so, and lefthook's exits with 0 if it cannot find its program.
    """
    paths = []
    for program in map(Path, set(_ABSOLUTE_PATH.findall(hook.read_text(errors="replace")))):
        if os.path.isfile(program) and os.access(program, os.X_OK):
            paths += [program, *toolchains.find_required_paths(program.parent)]
    return paths


async def _read_hook_config(repo: Path) -> bytes:
    """Return the entries of the user's git config that a hook may read, in the format of `git config -z`."""
    config = await run_git(repo, "config", "-z", "--get-regexp", _CONFIG_KEYS, allowed_statuses=(0, 1))
    return b"\0".join(entry for entry in config.split(b"\0") if not _CREDENTIAL_KEY.match(entry))
