"""Reads the jobs of a repository's GitHub Actions and GitLab CI workflows."""

import re
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import Any

lazy import yaml

from shipfold.events.errors import InvalidInputError
from shipfold.ops.text_files import decode_text

type FileReader = Callable[[str], Awaitable[bytes | None]]

_GITHUB_WORKFLOW = re.compile(r"\.github/workflows/[^/]+\.ya?ml")
_GITLAB_WORKFLOW = ".gitlab-ci.yml"
_CHANGE_TRIGGERS = {"push", "pull_request", "merge_group", "workflow_call"}
_MAX_SCRIPT_DEPTH = 2


@dataclass(frozen=True)
class CiStep:
    """A shell script, or else the use of a GitHub action."""

    script: str = ""
    action: str = ""  # Without its version, such as "actions/checkout".
    directory: str = "."
    ignores_failure: bool = False


@dataclass(frozen=True)
class CiJob:
    """One job of a workflow. `definition` is its YAML mapping, in which every scalar is a string."""

    workflow_path: str
    name: str
    definition: dict[str, Any]
    variables: dict[str, str]  # Those of the workflow and of the job.
    steps: list[CiStep]
    checks_changes: bool  # False if the workflow runs only for releases, on a schedule or on request.


async def load_ci_jobs(paths: Iterable[str], read_file: FileReader) -> list[CiJob]:
    """Return the jobs of the workflows among `paths`. A malformed workflow has none."""
    jobs = []
    for path in sorted(paths):
        if _GITHUB_WORKFLOW.fullmatch(path):
            jobs += _list_github_jobs(path, parse_yaml_mapping(await read_file(path)))
        elif path == _GITLAB_WORKFLOW:
            jobs += _list_gitlab_jobs(parse_yaml_mapping(await read_file(path)))
    return jobs


def parse_yaml_mapping(data: bytes | None) -> dict[str, Any]:
    """Return the mapping in `data`, or an empty one if it is malformed. Every scalar stays a string."""
    try:
        return get_table(yaml.load(decode_text(data or b"", "YAML"), Loader=yaml.BaseLoader))
    except yaml.YAMLError, InvalidInputError, RecursionError:
        return {}


def get_table(table: Any, *keys: str) -> dict[str, Any]:
    """Return the nested table at `keys`, or an empty one if a key is missing or its value is not a table."""
    for key in keys:
        table = table.get(key) if isinstance(table, dict) else None
    return table if isinstance(table, dict) else {}


def get_list(table: Any, key: str) -> list[Any]:
    """Return the list at `key` of `table`. A string becomes a list of one element, and anything else is empty."""
    value = get_table(table).get(key)
    if isinstance(value, str):
        return [value]
    return value if isinstance(value, list) else []


def get_string(table: Any, key: str) -> str:
    """Return the string at `key` of `table`, or "" if the value is missing or has another type."""
    value = get_table(table).get(key)
    return value if isinstance(value, str) else ""


def _list_github_jobs(path: str, workflow: dict[str, Any]) -> list[CiJob]:
    triggers = {name for name in [*get_table(workflow, "on"), *get_list(workflow, "on")] if isinstance(name, str)}
    if get_table(workflow, "on", "push").keys() == {"tags"}:
        triggers.remove("push")
    jobs = []
    for name in get_table(workflow, "jobs"):
        job = get_table(workflow, "jobs", name)
        defaults = get_table(workflow, "defaults", "run") | get_table(job, "defaults", "run")
        steps = [
            CiStep(
                script=get_string(step, "run"),
                action=get_string(step, "uses").partition("@")[0],
                directory=get_string(defaults | get_table(step), "working-directory") or ".",
                ignores_failure=get_string(job | get_table(step), "continue-on-error") == "true",
            )
            for step in get_list(job, "steps")
        ]
        variables = _select_strings(get_table(workflow, "env") | get_table(job, "env"))
        jobs.append(CiJob(path, name, job, variables, steps, bool(triggers & _CHANGE_TRIGGERS)))
    return jobs


def _list_gitlab_jobs(workflow: dict[str, Any]) -> list[CiJob]:
    defaults: dict[str, Any] = {key: workflow[key] for key in ("services", "before_script") if key in workflow}
    defaults |= get_table(workflow, "default")
    jobs = []
    for name in workflow:
        job = defaults | _resolve_gitlab_job(workflow, get_table(workflow, name))
        if name.startswith(".") or "script" not in job:
            continue
        script = "\n".join(_flatten_script([job.get("before_script"), job["script"]], _MAX_SCRIPT_DEPTH))
        step = CiStep(script=script, ignores_failure=job.get("allow_failure") == "true")
        variables = _select_strings(get_table(workflow, "variables") | get_table(job, "variables"))
        jobs.append(CiJob(_GITLAB_WORKFLOW, name, job, variables, [step], job.get("when") != "manual"))
    return jobs


def _resolve_gitlab_job(workflow: dict[str, Any], job: dict[str, Any]) -> dict[str, Any]:
    """Return `job` with the keys of the templates that it names directly, by `extends` or a YAML merge key."""
    resolved_job = dict(get_table(job, "<<"))
    for template_name in get_list(job, "extends"):
        if isinstance(template_name, str):
            resolved_job |= get_table(workflow, template_name)
    return resolved_job | job


def _flatten_script(entries: list[Any], remaining_depth: int) -> list[str]:
    lines = []
    for entry in entries:
        if isinstance(entry, str):
            lines.append(entry)
        elif isinstance(entry, list) and remaining_depth:
            lines += _flatten_script(entry, remaining_depth - 1)
    return lines


def _select_strings(table: dict[str, Any]) -> dict[str, str]:
    return {name: value for name, value in table.items() if isinstance(value, str)}
