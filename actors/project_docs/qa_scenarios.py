"""Finds the project's QA scenarios that a change affects, and those that a judge has yet to execute.

A judge receives a scenario as a criterion whose id is the file path, so its verdict is stored like any other.
"""

from collections.abc import Iterable

from shipfold.actors.analysis.markdown import MarkdownDocument
from shipfold.actors.analysis.path_patterns import matches_patterns
from shipfold.actors.git.commit_store import CommitStore
from shipfold.events.value_objects import Criterion, Item
from shipfold.projections.state.run import RunState

_SCENARIO_INSTRUCTIONS = (
    "Execute this QA scenario as a user would. It is met if every step gives its expected result, "
    "or if the spec makes the scenario obsolete."
)


def get_scenario_directory(run: RunState) -> str:
    """Return the QA scenario directory of the workflow of `run`, or "" if it has none."""
    directories = (stage.judge_options.scenario_directory for stage in run.workflow_index.stages.values())
    return next(filter(None, directories), "").strip("/")


def matches_any_path(patterns: tuple[str, ...], paths: Iterable[str]) -> bool:
    """Return whether the gitignore `patterns` match any of `paths`. An invalid pattern counts as a match."""
    try:
        return matches_patterns(patterns, paths)
    except ValueError:
        return True


async def list_pending_scenarios(store: CommitStore, run: RunState, base: str, commit: str) -> list[Criterion]:
    """Return a criterion for each affected scenario that has not passed since its files last changed."""
    criteria = []
    for path, scenario in (
        await _find_affected_scenarios(store, get_scenario_directory(run), base, commit)
    ).items():
        verdict = run.review.verdicts.get(path)
        if verdict and verdict.evidence.met:
            changed_paths = await store.list_changed_paths(verdict.commit, commit)
            if not _is_affected(path, scenario, changed_paths):
                continue
        quoted_steps = "\n".join(f"  > {line}" for line in scenario.text.strip().splitlines())
        criteria.append(Criterion(path, f"{_SCENARIO_INSTRUCTIONS}\n{quoted_steps}"))
    return criteria


async def validate_scenario_coverage(
    store: CommitStore, run: RunState, item: Item | None, base: str, commit: str
) -> list[str]:
    """Return an error if `item` is tagged `screen` and no scenario covers the change from `base` to `commit`."""
    directory = get_scenario_directory(run)
    if not (directory and item and "screen" in item.tags):
        return []
    if await _find_affected_scenarios(store, directory, base, commit):
        return []
    return [f"No scenario covers this screen. Write {directory}/{item.id}.md, with a `Paths:` line and its steps."]


async def _find_affected_scenarios(
    store: CommitStore, directory: str, base: str, commit: str
) -> dict[str, MarkdownDocument]:
    """Return the scenarios that the change affects, by path. A deleted or emptied one has its text from `base`."""
    if not directory:
        return {}
    scenarios = await _read_scenarios(store, directory, base) | await _read_scenarios(store, directory, commit)
    changed_paths = await store.list_changed_paths(base, commit) if scenarios else []
    return {path: scenario for path, scenario in scenarios.items() if _is_affected(path, scenario, changed_paths)}


async def _read_scenarios(store: CommitStore, directory: str, commit: str) -> dict[str, MarkdownDocument]:
    """Return the Markdown files below `directory` that have a `Paths:` header, by path."""
    scenarios = {}
    for path in await store.list_files(commit):
        if path.startswith(f"{directory}/") and path.endswith(".md"):
            document = MarkdownDocument.from_bytes(await store.read_file(commit, path))
            if document.get_header_values("Paths"):
                scenarios[path] = document
    return scenarios


def _is_affected(path: str, scenario: MarkdownDocument, changed_paths: list[str]) -> bool:
    return path in changed_paths or matches_any_path(scenario.get_header_values("Paths"), changed_paths)
