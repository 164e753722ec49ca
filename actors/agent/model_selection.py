"""Resolves the models and the reasoning effort of a task from the settings `models` and `effort`."""

from shipfold.events.settings import Settings
from shipfold.events.workflow import Stage
from shipfold.projections.state.run import TaskState


def get_task_models(settings: Settings, task: TaskState) -> tuple[str, ...]:
    """Return the model of `task`, followed by its fallbacks."""
    return _select_models(settings, task.stage, _list_task_keys(task))


def get_stage_models(settings: Settings, stage: Stage) -> tuple[str, ...]:
    """Return the model and fallbacks of the tasks of `stage`, except those whose item is tagged `second`."""
    return _select_models(settings, stage, _list_stage_keys(stage))


def get_task_effort(settings: Settings, task: TaskState) -> str:
    """Return the reasoning effort of `task`, or an empty string for the model's default."""
    efforts = {task.stage.name: task.stage.effort} | settings.effort
    return next((efforts[key] for key in _list_task_keys(task) if efforts.get(key)), "")


def _list_task_keys(task: TaskState) -> list[str]:
    """Return the keys of `models` and `effort` that apply to `task`, highest precedence first."""
    keys = _list_stage_keys(task.stage)
    if any("second" in item.tags for item in task.items):
        return ["second", *keys]
    return keys


def _list_stage_keys(stage: Stage) -> list[str]:
    return [stage.name, stage.model, stage.assigned_role, "default"]


def _select_models(settings: Settings, stage: Stage, keys: list[str]) -> tuple[str, ...]:
    """Return the models of the first of `keys` that has any. `stage.model` is either a key or a model id."""
    models_by_key = dict(settings.models)
    if "/" in stage.model or ":" in stage.model:
        models_by_key.setdefault(stage.model, (stage.model,))
    return next(models_by_key[key] for key in keys if models_by_key.get(key))
