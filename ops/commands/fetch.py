"""Defines the `shipfold fetch` command and its options."""

from contextlib import suppress
from pathlib import Path

import click

from shipfold.events.errors import InvalidInputError
from shipfold.ops.command_options import json_option, run_argument, wrap_async_command
lazy from shipfold.actors.git import export, repository
lazy from shipfold.actors.git.commit_store import CommitStore
lazy from shipfold.events.value_objects import slugify
lazy from shipfold.ops import bootstrap
lazy from shipfold.ops.queries import run_lookup
lazy from shipfold.ops.terminal import print_json, print_result
lazy from shipfold.projections.state.run import RunState


@click.command("fetch")
@run_argument
@click.option("--repo", default=".", metavar="PATH", help="The target clone (default: the current directory).")
@json_option
@wrap_async_command
async def command(id_prefix: str, repo: str, as_json: bool) -> None:
    """Import a run's branch into a clone, on any host.

    For an unfinished run, import the work that it has merged so far, as partial/NAME.
    """
    clone = await _find_clone(repo)
    async with bootstrap.open_bus() as bus:
        run = (await run_lookup.load_run(bus, id_prefix)).state
        base = run.start_event.base
        branch, commit = _select_branch(run)
        if commit == base:
            raise InvalidInputError(
                f"the run {run.id} has merged nothing yet: `shipfold diff {run.id}` prints its unmerged work"
            )
        store = bootstrap.open_commit_store(bus, run.id)
        await store.fetch_commits(commit, base)
        await _require_base_history(clone, store, base)
        exported_commit = run.delivery.filtered_commit if run.delivery and run.is_finished else ""
        if exported_commit and await repository.resolve_commit(clone, exported_commit):
            commit = exported_commit  # It has the signatures, and the messages that the commit-msg hook wrote.
        else:
            commit = await export.export_run(clone, store, base, commit)
        branch = await repository.add_branch(clone, commit, branch)
    if as_json:
        print_json({"run": run.id, "state": run.state, "repo": str(clone), "branch": branch, "commit": commit})
    else:
        print_result(f"{branch} is at {commit[:10]} in {clone}; the run is {run.state}")


async def _find_clone(repo: str) -> Path:
    """Return the root of the repository at `repo`. Raises InvalidInputError if there is none."""
    with suppress(InvalidInputError):  # Its message applies only to starting a run.
        if clone := await repository.find_repository_root(Path(repo).expanduser().resolve()):
            return clone
    raise InvalidInputError(f"{repo} is not a git repository: run this command in a clone, or pass --repo")


def _select_branch(run: RunState) -> tuple[str, str]:
    """Return the name and commit of the delivered branch, or of the trunk if `run` is unfinished."""
    if run.delivery and run.is_finished:
        return run.delivery.branch, run.delivery.commit
    return f"partial/{slugify(run.start_event.spec.title)}", run.trunk_head


async def _require_base_history(clone: Path, store: CommitStore, base: str) -> None:
    """Raise InvalidInputError if `base` has parents and `clone` lacks it. `store` does not contain the parents."""
    commit_headers = (await store.run_git("cat-file", "commit", base)).partition(b"\n\n")[0]
    if b"\nparent " in commit_headers and not await repository.resolve_commit(clone, base):
        raise InvalidInputError(f"{clone} lacks the commit {base[:10]}, the run's base: `git fetch` it first")
