"""Follow-up runs (`run --from`), which start from a previous run's work and inherit its criteria."""

import re
from pathlib import Path

from msgspec.structs import replace

from shipfold.actors.delivery.delivered_branch import find_modified_tip
from shipfold.actors.git import repository
from shipfold.bus.connection import Bus
from shipfold.events.errors import HaltError, InvalidInputError
from shipfold.events.project import ProjectRequested
from shipfold.events.value_objects import Criterion, Spec, SpecFile
from shipfold.ops.queries import run_lookup
from shipfold.projections.state.run import RunState


async def load_previous_run(bus: Bus, id_prefix: str) -> RunState:
    """Return the run that matches `id_prefix`. Raises InvalidInputError if it is not finished."""
    run = (await run_lookup.load_run(bus, id_prefix)).state
    if not run.is_finished:
        raise InvalidInputError(
            f"--from requires a finished run, but {run.id} is {run.state}: see `shipfold status {run.id}`"
        )
    return run


async def resolve_follow_up_base(previous_run: RunState, request: ProjectRequested) -> ProjectRequested:
    """Return `request` with `base` set, unless it is set already.

    The base is the branch that `previous_run` was merged into, or else its delivered branch, including any
    commits that the user added to it.
    """
    if request.base:
        return request
    if repository.is_url(request.repo):
        raise InvalidInputError(
            f"--from requires a local repository: import {previous_run.id} into a clone with `shipfold fetch`, "
            "and pass that clone as --repo"
        )
    assert previous_run.delivery
    repo = await repository.find_repository_root(Path(request.repo))
    try:
        modified_tip = await find_modified_tip(repo, previous_run.delivery) if repo else ""
    except HaltError as error:
        raise InvalidInputError(f"{error}; or specify the base commit with --base") from error
    for publication in reversed(previous_run.publications):
        if not publication.merge_commit:
            continue
        includes_tip = modified_tip in ("", publication.modified_tip)
        if repo and not includes_tip:
            target_ref = f"refs/heads/{publication.target_branch}"
            includes_tip = await repository.contains_commit(repo, target_ref, modified_tip)
        if includes_tip:
            return replace(request, base=publication.target_branch)
    return replace(request, base=modified_tip or previous_run.delivery.branch_commit)


def build_follow_up_spec(previous_run: RunState, spec: Spec) -> Spec:
    """Return `spec` with the criteria of `previous_run` inherited and its spec files attached."""
    inherited_criteria = _list_inherited_criteria(previous_run, spec)
    previous_spec = previous_run.start_event.spec
    lines = [
        f"This request builds on finished work, which is in the project's files: {previous_spec.title}.",
        "Do not build that again. Its criteria must still hold, and are judged again before delivery:",
        "",
        *(f"- {criterion.id}: {criterion.text}" for criterion in inherited_criteria),
    ]
    previous_files = [
        replace(file, name=f"{previous_run.id}/{file.name}")
        for file in (*previous_spec.files, *previous_spec.attachments)
    ]
    return replace(
        spec,
        files=(*spec.files, SpecFile("earlier work", "\n".join(lines))),
        attachments=(*spec.attachments, *previous_files),
        inherited=tuple(inherited_criteria),
    )


def _list_inherited_criteria(previous_run: RunState, spec: Spec) -> list[Criterion]:
    """Return the criteria of `previous_run` that `spec` does not repeat, with ids that cannot collide."""
    new_texts = {criterion.id: criterion.text for criterion in (*spec.criteria, *spec.scenarios)}
    inherited_criteria = []
    for criterion_id, criterion in previous_run.criteria.items():
        if criterion.text in new_texts.values():
            continue
        # If `spec` has no criteria, the planner numbers the ones that it writes from C1.
        if criterion_id in new_texts or re.fullmatch(r"C\d+", criterion_id):
            criterion = Criterion(f"{previous_run.id}-{criterion_id}", criterion.text)
        inherited_criteria.append(criterion)
    return inherited_criteria
