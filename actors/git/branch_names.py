"""Expands the setting `branch` into the name of a run's branch."""

from pathlib import Path

from shipfold.actors.git.cli import run_git
from shipfold.events.errors import InvalidInputError
from shipfold.events.run import RunStarted
from shipfold.events.value_objects import slugify


def format_branch_name(template: str, start_event: RunStarted) -> str:
    """Return `template` with the placeholders `{slug}` and `{run}` replaced."""
    return template.replace("{slug}", slugify(start_event.spec.title)).replace("{run}", start_event.run_id)


async def validate_branch_template(template: str, start_event: RunStarted) -> None:
    """Raise InvalidInputError if `template` does not expand to a valid name for a new branch."""
    name = format_branch_name(template, start_event)
    if "{" in name or "}" in name:
        raise InvalidInputError(f"branch={template!r} has an unknown placeholder: use {{slug}} or {{run}}")
    is_reserved = name in ("HEAD", "@") or name.startswith(("-", "refs/")) or not name.isprintable()
    arguments = ("check-ref-format", "--normalize", f"refs/heads/{name}")
    if is_reserved or await run_git(Path("/"), *arguments, allowed_statuses=(0, 1)) != (
        f"refs/heads/{name}\n".encode()
    ):
        raise InvalidInputError(f"branch={template!r} is not a valid branch name: see `git check-ref-format`")
    if name == start_event.base_branch and not start_event.previous_run_id:
        raise InvalidInputError(f"branch={template!r} names the base branch: to merge into it, pass --ship merge")
