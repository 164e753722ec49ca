"""Evaluates a workflow's Jinja expressions and templates against the results that are visible to a step."""

from collections.abc import Callable, Iterable, Mapping
from functools import cache, lru_cache
from typing import Any

# Lazy, because commands that only read a run do not evaluate expressions.
lazy from jinja2 import ChainableUndefined, Environment, Template
lazy from jinja2.sandbox import ImmutableSandboxedEnvironment

from shipfold.events.errors import HaltError
from shipfold.events.limits import MAX_PLAN_ITEMS
from shipfold.events.value_objects import Criterion, Finding, Item, Question, slugify
from shipfold.events.workflow import Workflow
from shipfold.projections.formatting import format_duration
from shipfold.projections.scheduler.template_context.conversion import unwrap_value, wrap_filter, wrap_value
from shipfold.projections.scheduler.template_filters import TEMPLATE_FILTERS
from shipfold.projections.state.identifiers import StepId, build_step_id
from shipfold.projections.state.run import RunState

MODEL_ITEMS = (Item("first", "first opinion"), Item("second", "second opinion", tags=("second",)))
CONTEXT_VARIABLE_NAMES = (
    *("item", "items", "options", "settings", "gates", "criteria", "models", "findings"),
    *("questions", "empty", "url", "result", "title", "batch", "rounds", "history", "merged", "decisions"),
    *("took", "before", "id", "detected_gates"),
)
BATCH_TAG = "batch"


@cache
def get_jinja_environment() -> Environment:
    """Return the sandboxed, deterministic environment for workflow expressions and templates."""
    # A skipped stage has no result. With ChainableUndefined, each attribute of that result is falsy.
    environment = ImmutableSandboxedEnvironment(undefined=ChainableUndefined, trim_blocks=True, lstrip_blocks=True)
    del environment.filters["random"]
    environment.filters |= {name: wrap_filter(function) for name, function in TEMPLATE_FILTERS.items()}
    environment.globals.clear()
    return environment


@lru_cache(maxsize=1024)
def compile_expression(source: str) -> Callable[..., Any]:
    return get_jinja_environment().compile_expression(source)


@lru_cache(maxsize=256)
def compile_template(source: str) -> Template:
    return get_jinja_environment().from_string(source)


def build_template_context(run: RunState, stage_name: str, item_ids: tuple[str, ...]) -> dict[str, Any]:
    """Return the variables for the step `stage_name`, `item_ids`.

    Each stage's result is stored under the stage name. It is a list of results if that stage iterates over items
    that this step does not share.
    """
    items = run.get_step_items(stage_name, item_ids)
    index = run.workflow_index
    shared_levels = {
        name: min(index.count_shared_item_levels(name, stage_name), len(item_ids)) for name in index.stages
    }

    def is_visible(step: StepId) -> bool:
        return step.has_item_prefix(item_ids[: shared_levels[step.stage_name]])

    results: dict[str, Any] = {}
    questions: list[Question] = []
    for step, task in run.steps.items():
        if task.result is None or task.is_cap_request or not is_visible(step):
            continue
        questions += task.result.questions
        if shared_levels[step.stage_name] == len(index.list_iterating_stages(step.stage_name)):
            results[step.stage_name] = task.result
        else:
            results.setdefault(step.stage_name, []).append(task.result)
    open_findings = run.review.list_open_findings()
    return results | {
        "item": items[-1] if items else None,
        "items": items,
        "options": merge_options(run.start_event.workflow, run.settings.options),
        "settings": run.settings,
        "gates": run.gates,
        "criteria": run.get_item_criteria(items),
        "models": MODEL_ITEMS,
        "findings": [record.finding for record in open_findings if record.step.has_item_prefix(item_ids)],
        "questions": questions,
        "empty": not run.settings.gates.test,
        "detected_gates": run.detected_gate_kinds,
        "url": run.deployment_url,
        "title": run.start_event.spec.title,
        "batch": get_batch_member_ids(items[-1]) if items else (),
        "rounds": {step.stage_name: loop.retry_count for step, loop in run.loops.items() if is_visible(step)},
        "history": [task for task in run.tasks.values() if task.result and is_visible(task.step)],
        "merged": [task.items[-1].id for task in run.merge_tasks if task.items],
        "decisions": run.decisions,
        "took": format_duration(run.update_time - run.start_event.time),
    }


def merge_options(workflow: Workflow, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Apply `overrides` to the workflow's options. Tables are merged by key; an empty value removes its key."""
    options = workflow.options | dict(overrides)
    for name, default in workflow.options.items():
        if isinstance(default, dict) and isinstance(options[name], dict):
            options[name] = {key: value for key, value in (default | options[name]).items() if value}
    return options


def get_batch_member_ids(item: Item) -> tuple[str, ...]:
    """Return the ids of the members of the batch `item`, or only `item.id` if it is not a batch."""
    return item.tags[1:] if item.tags[:1] == (BATCH_TAG,) else (item.id,)


def evaluate_expression(
    run: RunState, stage_name: str, item_ids: tuple[str, ...], source: str, **variables: Any
) -> Any:
    """Evaluate `source` for a step, with `variables` added to its context. Raises HaltError on any failure."""
    try:
        context = wrap_value(build_template_context(run, stage_name, item_ids) | variables)
        return unwrap_value(compile_expression(source)(context))
    except Exception as error:  # A user-written expression can raise any exception.
        step = build_step_id(stage_name, item_ids)
        raise HaltError(f"cannot evaluate `{source}` in workflow stage {step}: {error}") from error


def evaluate_collection(
    run: RunState, stage_name: str, item_ids: tuple[str, ...], source: str
) -> list[Any] | Mapping[Any, Any]:
    """Evaluate `source` as a list or a mapping. A string is one element. Raises HaltError on failure."""
    values = evaluate_expression(run, stage_name, item_ids, source) or []
    if isinstance(values, Mapping):
        return values
    if isinstance(values, str):
        return [values]
    try:
        return [unwrap_value(value) for value in values]
    except Exception as error:  # Lazy filters such as `map` run during iteration.
        step = build_step_id(stage_name, item_ids)
        raise HaltError(f"expected a list from `{source}` in workflow stage {step}: {error}") from error


def render_template(
    run: RunState, stage_name: str, item_ids: tuple[str, ...], source: str, **variables: Any
) -> str:
    """Render `source` for a step, with `variables` added to its context. Raises HaltError on any failure."""
    if not source:
        return ""
    try:
        context = wrap_value(build_template_context(run, stage_name, item_ids) | variables)
        return compile_template(source).render(context).strip()
    except Exception as error:  # A user-written template can raise any exception.
        step = build_step_id(stage_name, item_ids)
        raise HaltError(f"cannot render a template of workflow stage {step}: {error}") from error


def convert_to_items(values: Iterable[Any] | Mapping[str, str]) -> tuple[Item, ...]:
    """Convert the value of an `each` expression to items. Raises HaltError for duplicate ids or too many items."""
    if isinstance(values, Mapping):
        items = [Item(slugify(str(name)), str(name), str(goal)) for name, goal in values.items()]
    else:
        items = [_convert_to_item(value) for value in values]
    distinct_id_count = len({item.id for item in items})
    if distinct_id_count < len(items) or len(items) > MAX_PLAN_ITEMS:
        raise HaltError(
            f"a stage's `each` must yield at most {MAX_PLAN_ITEMS} items with distinct ids: "
            f"got {len(items)} items with {distinct_id_count} distinct ids"
        )
    return tuple(items)


def _convert_to_item(value: Any) -> Item:
    match value:
        case Item():
            return value
        case Criterion():
            # Long criterion ids differ in their suffixes, so the prefix is truncated.
            return Item(slugify(value.id[-40:]), value.text, criteria=(value.id,))
        case Finding():
            return Item(slugify(value.id), value.title, value.detail)
        case [_, *_]:  # A batch.
            members = [_convert_to_item(member) for member in value]
            goal = "\n".join(f"- {member.id}: {member.title}. {member.goal}" for member in members)
            member_ids = [member.id for member in members]
            return Item(member_ids[0], ", ".join(member_ids), goal, tags=(BATCH_TAG, *member_ids))
        case _:
            return Item(slugify(str(value)), str(value))
