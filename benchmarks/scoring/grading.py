"""Runs a task's hidden tests on a commit. They execute an agent's code, so they run in the sandbox."""

import shlex
import shutil
import tempfile
from contextlib import aclosing, asynccontextmanager, contextmanager
from functools import partial
from pathlib import Path

from msgspec import Struct

from shipfold.actors.analysis.result_formats import parse_results
from shipfold.actors.git.cli import ISOLATED_CONFIG_VARIABLES, run_git
from shipfold.actors.host_config import HostSettings
from shipfold.actors.sandbox.command import truncate_middle
from shipfold.actors.sandbox.shell import Shell
from shipfold.actors.workspace import environment
from shipfold.events.errors import InvalidInputError, ShipfoldError
from shipfold.ops.paths import get_home_directory
from shipfold.ops.settings import config

SETUP_TIMEOUT_SECONDS = 900
REPORT_FILENAME = "junit.xml"


class Grade(Struct):
    """The result of a task's hidden tests, and their truncated output."""

    passed: bool
    output: str


def copy_files(files, root):
    """Copy `files` (relative path to source file) into `root`.

    Any file or symlink on a target's path is deleted first, so that no symlink redirects a write outside `root`.
    """
    for relative_path, source in files.items():
        target = root
        for part in Path(relative_path).parts:
            target /= part
            if target.is_symlink() or target.is_file():
                target.unlink()
        _remove_path(target)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, target, follow_symlinks=True)


def _remove_path(path):
    if path.is_symlink() or not path.is_dir():
        path.unlink(missing_ok=True)
    else:
        shutil.rmtree(path)


async def grade_commit(task, repo, commit):
    """Check out `commit` of `repo` in a temporary directory, and return its Grade for `task`."""
    with _create_temporary_directory() as directory:
        work_tree = directory / "tree"
        work_tree.mkdir()
        git_variables = {"GIT_WORK_TREE": str(work_tree), "GIT_INDEX_FILE": str(directory / "index")}
        await run_git(repo, "read-tree", "--reset", "-u", commit, env=ISOLATED_CONFIG_VARIABLES | git_variables)
        if task.graded_paths:
            candidates = {path: work_tree / path for path in task.graded_paths}
            regular_files = {
                path: file for path, file in candidates.items() if file.is_file() and file.resolve() == file
            }
            work_tree = directory / "exercise"
            copy_files(task.initial_files | regular_files, work_tree)
        return await grade_work_tree(task, work_tree)


async def grade_work_tree(task, work_tree):
    """Copy the hidden files of `task` into `work_tree`, run its setup and check commands, and return the Grade."""
    # .venv comes first on PATH, so a committed .venv could replace the test runner.
    _remove_path(work_tree / ".venv")
    copy_files(task.hidden_files, work_tree)
    async with _open_sandbox(work_tree) as (run_command, scratch_directory):
        if task.config.setup_command:
            result = await run_command(task.config.setup_command, timeout_seconds=SETUP_TIMEOUT_SECONDS)
            if result.exit_status != 0:
                return Grade(False, f"{truncate_middle(result.output)}\n[setup: {result.exit_description}]")
        result = await run_command(task.check_command, timeout_seconds=task.config.timeout_seconds)
        outcomes = _read_outcomes(scratch_directory / REPORT_FILENAME)
    # If the command writes a report, status 0 is not enough: the code under test can exit, or skip every test.
    is_report_passing = "SHIPFOLD_JUNIT" not in task.check_command or outcomes == {"passed"}
    description = result.exit_description
    if not is_report_passing:
        description += ", and not every test is reported as passed"
    return Grade(
        result.exit_status == 0 and is_report_passing, f"{truncate_middle(result.output)}\n[{description}]"
    )


def _read_outcomes(report_path):
    """Return the distinct test outcomes in the JUnit report, or an empty set if it is not a regular file."""
    if report_path.is_symlink() or not report_path.is_file():
        return set()
    return {result.outcome for result in parse_results(".xml", report_path.read_bytes())}


async def check_sandbox_hides(*directories):
    """Raise InvalidInputError if the sandbox can list any of `directories`, or ShipfoldError if it cannot run."""
    paths = [str(directory) for directory in directories]
    # Some sandboxes reveal whether a path exists, so the probe tries to list each directory.
    probe_script = "".join(f"ls {path} >/dev/null 2>&1 && echo {path}\n" for path in map(shlex.quote, paths))
    async with _open_sandbox() as (run_command, scratch_directory):
        (scratch_directory / "probe").write_text(f"{probe_script}true")
        result = await run_command("bash probe", timeout_seconds=60)
    if result.exit_status != 0:
        raise ShipfoldError(f"scoring requires the sandbox, which failed to run: {result.output.strip()}")
    if readable_paths := [path for path in paths if path in result.output.splitlines()]:
        raise InvalidInputError(
            f"agents could read {readable_paths[0]} from the sandbox: move it out of system and PATH directories"
        )


@asynccontextmanager
async def _open_sandbox(work_tree=None):
    """Yield a command runner and a scratch directory in an agent's sandbox, enabled regardless of settings."""
    layer = config.merge_layers(config.load_user_layer(), {"sandbox": {"enabled": True}})
    settings = config.convert_layer(layer, HostSettings).sandbox
    with _create_temporary_directory() as scratch_directory, tempfile.TemporaryFile() as lock_file:
        paths = environment.WorkspacePaths(
            work_tree or scratch_directory, scratch_directory, scratch_directory, scratch_directory, None
        )
        env = environment.build_variables(settings, paths) | {
            "SHIPFOLD_JUNIT": str(scratch_directory / REPORT_FILENAME)
        }
        policy = environment.build_policy(settings, paths, get_home_directory())
        async with aclosing(Shell(settings, policy, paths.work_tree, lock_file.fileno())) as shell:
            yield partial(shell.run_command, env=env), scratch_directory


@contextmanager
def _create_temporary_directory():
    with tempfile.TemporaryDirectory(prefix="shipfold-grade-", ignore_cleanup_errors=True) as name:
        yield Path(name).resolve()
