"""Runs the user's pre-push hook, with the objects and refs of their clone."""

import os
import re
from pathlib import Path

from shipfold.actors.delivery.delivered_branch import restore_unfiltered_files
from shipfold.actors.delivery.hooks import find_hook, open_hook_runner
from shipfold.actors.git.cli import decode_output, run_git
from shipfold.actors.git.repository import get_git_directory, read_shallow_commits
from shipfold.actors.runtime.task_context import TaskContext
from shipfold.events.errors import HaltError

_RUNNER_SCRIPT = Path(__file__).with_name("pre_push.sh")
_URL_CREDENTIALS = re.compile(r"^(https?://)[^/]*@")
_REF_NAMESPACES = ("refs/heads", "refs/remotes", "refs/tags")


async def run_pre_push_hook(context: TaskContext, repo: Path, remote: str, url: str, ref_update: str) -> None:
    """Run the hook of `repo`, if any, in a checkout of the pushed commit. Raise HaltError if it fails.

    `ref_update` is the line that git writes to the hook's standard input.
    """
    hook = await find_hook(repo, "pre-push")
    if not hook:
        return

    local_ref, commit, _, _ = ref_update.split()
    git_directory = await get_git_directory(repo)
    object_directories = await _list_object_directories(repo, git_directory)
    inputs = {
        "alternates": os.fsencode("".join(f"{directory}\n" for directory in object_directories)),
        "packed-refs": await run_git(repo, "for-each-ref", "--format=%(objectname) %(refname)", *_REF_NAMESPACES),
        "shallow": "".join(f"{boundary}\n" for boundary in read_shallow_commits(git_directory)).encode(),
        "stdin": ref_update.encode(),
    }
    arguments = [local_ref, commit, remote, _URL_CREDENTIALS.sub(r"\1", url)]
    unfiltered_commit = await restore_unfiltered_files(context.run, context.store, repo, commit)
    async with open_hook_runner(context, repo, hook, unfiltered_commit) as runner:
        error = await runner.workspace.start_services()  # A pre-push hook commonly runs the tests.
        error = error or await runner.run_script(_RUNNER_SCRIPT, arguments, inputs, object_directories)
    if error:
        raise HaltError(
            f"the pre-push hook {hook} rejected the push, so nothing was pushed. It ran "
            f"in the sandbox, with the run's grants; your own `git push` runs it outside.\n{error}"
        )


async def _list_object_directories(repo: Path, git_directory: Path) -> list[Path]:
    """Return the object directory of `repo` and its alternates."""
    statistics = decode_output(await run_git(repo, "count-objects", "--verbose")).splitlines()
    alternates = [row.removeprefix("alternate: ") for row in statistics if row.startswith("alternate: ")]
    return [git_directory / "objects", *map(Path, alternates)]
