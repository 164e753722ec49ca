"""Renders a task's system prompt and task prompt from the templates in `actors/prompts`."""

from collections import Counter
from functools import cache
from typing import Any

import msgspec
from jinja2 import Environment, PackageLoader, StrictUndefined

from shipfold.actors.project_docs.instructions import load_project_instructions
from shipfold.actors.project_docs.qa_scenarios import get_scenario_directory
from shipfold.actors.runtime.task_context import TaskContext
from shipfold.events.journal import ConversationOpened
from shipfold.events.results import AnswerResult, BuildResult, DocumentResult, PlanResult, TaskResult
from shipfold.events.run import UserInputRequested
from shipfold.projections.scheduler.expressions import render_template
from shipfold.projections.scheduler.failures import format_finding, format_result
from shipfold.projections.state.identifiers import StepId
from shipfold.projections.state.run import RunState, TaskState

_MAX_LISTING_LINES = 150
_MAX_LISTING_DEPTH = 4


@cache
def _get_template_environment() -> Environment:
    loader = PackageLoader("shipfold.actors", "prompts")
    environment = Environment(loader=loader, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"format_finding": format_finding, "format_result": format_result}
    return environment


async def build_initial_prompt(
    context: TaskContext, commit: str, extra_variables: dict[str, Any]
) -> ConversationOpened:
    """Return the prompts of a task that works on `commit`. `extra_variables` override the common variables."""
    run = context.run
    task = context.task
    stage = context.stage
    base = context.request.base
    changed_paths = await context.store.list_changed_paths(base, commit)
    variables = {
        "run": run,
        "task": task,
        "item": context.item,
        "request": context.request,
        "spec": run.start_event.spec,
        "criteria": run.get_task_criteria(task),
        "project_instructions": await load_project_instructions(
            context.store, run, stage, context.item, commit, changed_paths
        ),
        "memory_entries": _list_memory_entries(run),
        "scenario_directory": get_scenario_directory(run),
        "file_listing": _format_file_listing(await context.store.list_files(commit)),
        "documents": _collect_documents(run, task),
        "answers": _list_user_answers(run),
        "earlier_builds": _list_earlier_builds(run, task),
        "diff_summary": await context.store.format_diff(base, commit, "--stat=160") if commit != base else "",
        "instructions": render_template(run, stage.name, task.item_ids, stage.prompt),
    }
    environment = _get_template_environment()
    system_prompt = environment.get_template(f"{stage.assigned_role}.system.md").render(stage=stage)
    task_prompt = environment.get_template(f"{stage.assigned_role}.task.md").render(variables | extra_variables)
    return ConversationOpened(system_prompt, task_prompt)


def _list_memory_entries(run: RunState) -> list[str]:
    """Return the distinct `memory` values of the run's build results."""
    entries = [task.result.memory for task in run.tasks.values() if isinstance(task.result, BuildResult)]
    return list(dict.fromkeys(filter(None, entries)))


def _list_earlier_builds(run: RunState, task: TaskState) -> list[TaskState]:
    """Return the tasks that have a build result for the items of `task`, or for no item if it has none."""
    depth = run.workflow_index.get_item_depth(task.stage.name)
    builds = [build for build in run.tasks.values() if isinstance(build.result, BuildResult)]
    if not depth:
        return [build for build in builds if not build.item_ids]
    return [build for build in builds if build.item_ids[:depth] == task.item_ids[:depth]]


def _format_file_listing(paths: list[str]) -> str:
    """List `paths`, collapsing directories at the greatest depth that fits in `_MAX_LISTING_LINES` lines."""
    lines = paths
    for depth in range(_MAX_LISTING_DEPTH, 0, -1):
        if len(lines) <= _MAX_LISTING_LINES:
            break
        file_counts = Counter(_truncate_path(path, depth) for path in paths)
        lines = [f"{name} ({count} files)" if name.endswith("/") else name for name, count in file_counts.items()]
    if len(lines) > _MAX_LISTING_LINES:
        lines = [*lines[:_MAX_LISTING_LINES], f"... and {len(lines) - _MAX_LISTING_LINES} more"]
    return "\n".join(lines)


def _truncate_path(path: str, depth: int) -> str:
    """Return `path`, or its ancestor at `depth` with a trailing slash if it is deeper."""
    components = path.split("/")
    return path if len(components) <= depth else "/".join(components[:depth]) + "/"


def _collect_documents(run: RunState, task: TaskState) -> dict[str, str]:
    """Return, by step id, the results for the same items that the stage reads, and the step's previous result."""
    stage = task.stage
    workflow_index = run.workflow_index
    input_stage_names = {stage.judge_options.subject_stage}
    if stage.reads is not None:
        input_stage_names.update(stage.reads)
    else:
        for name in workflow_index.list_earlier_stage_names(stage.name):
            earlier_stage = workflow_index.stages[name]
            options = earlier_stage.write_options
            if earlier_stage.kind == "write" and not (options.template or options.repairs_gates):
                input_stage_names.add(earlier_stage.name)

    results = dict[StepId, TaskResult](run.documents)
    for step_id, step_task in run.steps.items():
        if step_task.result and not step_task.is_cap_request:
            results[step_id] = step_task.result

    documents: dict[str, str] = {}
    for step_id, result in results.items():
        level_count = workflow_index.count_shared_item_levels(step_id.stage_name, stage.name)
        has_same_items = step_id.item_ids[:level_count] == task.item_ids[:level_count]
        is_input = step_id.stage_name in input_stage_names and not isinstance(result, BuildResult)
        if (is_input and has_same_items) or step_id == task.step:
            documents[step_id] = _format_document(result)
    return documents


def _format_document(result: TaskResult) -> str:
    if isinstance(result, DocumentResult):
        lines = [result.text, ""]
    elif isinstance(result, PlanResult):
        lines = [result.summary, *(msgspec.json.encode(item).decode() for item in result.items)]
    else:
        return format_result(result)
    lines += [f"Criterion {criterion.id}: {criterion.text}" for criterion in result.criteria]
    lines += [f"Decision: {decision.choice} Reason: {decision.reason}" for decision in result.decisions]
    lines += [f"Question for the user: {question.text}" for question in result.questions]
    return "\n".join(lines).strip()


def _list_user_answers(run: RunState) -> list[str]:
    """Return the user's answers, each with its question, and their comments. Answers about a cap are omitted."""
    lines = []
    for task in run.tasks.values():
        if not isinstance(task.request, UserInputRequested) or not isinstance(task.result, AnswerResult):
            continue
        if not task.is_cap_request:
            for question, answer in zip(task.request.questions, task.result.answers, strict=False):
                lines.append(f"{question.text} Answer: {answer}")
        if task.result.summary:
            lines.append(task.result.summary)
    return lines
