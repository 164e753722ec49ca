"""Loads a workflow file: resolves `extends`, inlines the prompts and validates the result."""

from collections.abc import Iterable
from difflib import get_close_matches
from os.path import isfile
from pathlib import Path
from typing import Any, TypeGuard

import msgspec

import shipfold.actors
from shipfold.events.errors import InvalidInputError
from shipfold.events.limits import MAX_WORKFLOW_DEPTH
from shipfold.events.workflow import STAGE_RECORD_TYPE, StageRecord, Workflow
from shipfold.ops.settings.config import merge_layers
from shipfold.ops.text_files import read_text, read_toml
from shipfold.ops.workflows.inheritance import StageTables, apply_overrides, get_child_tables, get_stage_keys
from shipfold.ops.workflows.validation import validate_workflow

DEFAULT_WORKFLOW = "slices"
BUILTIN_DIRECTORY = Path(__file__).parent
PROMPTS_DIRECTORY = Path(shipfold.actors.__file__).parent / "prompts/stages"
FILE_KEYS = ("name", "about", "extends", "drop", "options", "allowed", "stage")
STAGE_KEYS = (
    *(key for key in STAGE_RECORD_TYPE.__struct_encode_fields__ if key not in ("name", "stages")),
    "also",
    "after",
    "before",
)
_PROMPT_KEYS = ("prompt", "also", "text")


def list_builtin_workflows() -> list[str]:
    return sorted(path.stem for path in BUILTIN_DIRECTORY.glob("*.toml"))


def load_workflow(name: str, base_directory: Path | None = None) -> Workflow:
    """Load the built-in workflow `name`, or the file `name` relative to `base_directory` if that is given.

    Raises InvalidInputError if the workflow does not exist or is invalid.
    """
    path = _resolve_workflow_path(name, base_directory)
    table = _load_table(path, ())
    stage_tables = table.pop("stage")
    table["stages"] = tuple(_convert_stage(key, stage_table, path) for key, stage_table in stage_tables.items())
    workflow = _convert_table(table, Workflow, str(path))
    validate_workflow(workflow, str(path))
    return workflow


def _resolve_workflow_path(name: str, base_directory: Path | None, error_prefix: str = "") -> Path:
    builtin_names = list_builtin_workflows()
    if name in builtin_names:
        return BUILTIN_DIRECTORY / f"{name}.toml"
    if base_directory and isfile(base_directory / name):
        return base_directory / name
    raise InvalidInputError(
        f"{error_prefix}unknown workflow {name}; expected a file or one of {', '.join(builtin_names)}"
    )


def _load_table(path: Path, extending_paths: tuple[Path, ...]) -> dict[str, Any]:
    """Return the TOML table of `path`, with its prompts inlined, merged into the workflow that it extends."""
    if path.resolve() in extending_paths:
        raise InvalidInputError(f"{path}: `extends` forms a cycle; make one file extend a built-in workflow")
    table = {"name": path.stem} | read_toml(path)
    _reject_unknown_keys(table, FILE_KEYS, str(path))
    parent_name = table.pop("extends", "")
    dropped_names = table.pop("drop", [])
    stage_tables = table.pop("stage", {})
    if not isinstance(parent_name, str):
        raise InvalidInputError(f'{path}: `extends` must be a string, such as "slices", got {parent_name!r}')
    if not _is_string_list(dropped_names):
        raise InvalidInputError(
            f'{path}: `drop` must be a list of strings, such as ["review"], got {dropped_names!r}'
        )
    if not isinstance(stage_tables, dict) or not all(isinstance(value, dict) for value in stage_tables.values()):
        raise InvalidInputError(f"{path}: each stage must be a table, such as [stage.plan]")
    _preprocess_stages(stage_tables, path, 1)

    if not parent_name:
        if dropped_names:
            raise InvalidInputError(f'{path}: `drop` requires `extends`; add a line such as extends = "slices"')
        return table | {"stage": stage_tables}
    parent_path = _resolve_workflow_path(parent_name, path.parent, f"{path}: ")
    parent_table = _load_table(parent_path, (*extending_paths, path.resolve()))
    apply_overrides(parent_table["stage"], stage_tables, dropped_names, str(path))
    return merge_layers(parent_table, table)


def _is_string_list(value: object) -> TypeGuard[list[str]]:
    return isinstance(value, list) and all(isinstance(element, str) for element in value)


def _reject_unknown_keys(keys: Iterable[str], valid_keys: tuple[str, ...], location: str) -> None:
    for key in keys:
        if key not in valid_keys:
            matches = get_close_matches(key.lower(), valid_keys, n=1)
            hint = f"did you mean `{matches[0]}`?" if matches else f"expected one of {', '.join(valid_keys)}"
            raise InvalidInputError(f"{location}: unknown key `{key}`; {hint}")


def _preprocess_stages(stage_tables: StageTables, path: Path, depth: int) -> None:
    """Validate the keys that inheritance reads, and replace prompt references with their text, in place."""
    if depth > MAX_WORKFLOW_DEPTH and stage_tables:
        raise InvalidInputError(f"{path}: stage nesting exceeds the maximum depth of {MAX_WORKFLOW_DEPTH}")
    for name, table in stage_tables.items():
        location = f"{path}: stage {name}"
        _reject_unknown_keys(get_stage_keys(table), STAGE_KEYS, location)
        for key in (*_PROMPT_KEYS, "after", "before"):
            if not isinstance(table.get(key, ""), str):
                raise InvalidInputError(f"{location}: `{key}` must be a quoted string, got {table[key]!r}")
        for key in ("needs", "reads"):
            if not _is_string_list(table.get(key, [])):
                raise InvalidInputError(
                    f'{location}: `{key}` must be a list of stage names, such as ["plan"], got {table[key]!r}'
                )
        for key in _PROMPT_KEYS:
            if key in table:
                table[key] = _resolve_prompt(table[key], path.parent, location)
        _preprocess_stages(get_child_tables(table), path, depth + 1)


def _resolve_prompt(value: str, workflow_directory: Path, location: str) -> str:
    """Return the text of a prompt.

    A single word names a file in `workflow_directory` or a built-in prompt. Any other `value` is the text itself.
    """
    if len(value.split()) != 1 or "{" in value:
        return value
    name = value.strip()
    if not value.isascii() and not Path(name).suffix:
        return value  # Text in a language that has no spaces between words.
    for directory, file_name in ((workflow_directory, name), (PROMPTS_DIRECTORY, f"{name}.md")):
        path = directory / file_name
        # A repository's workflow must not send the user's other files to a model.
        if isfile(path) and path.resolve().is_relative_to(directory.resolve()):
            return read_text(path)
    raise InvalidInputError(
        f"{location}: unknown prompt {value}; expected a built-in prompt or a file in the workflow's directory"
    )


def _convert_stage(name: str, table: dict[str, Any], path: Path) -> StageRecord:
    location = f"{path}: stage {name}"
    values = get_stage_keys(table)
    if "after" in values or "before" in values:
        raise InvalidInputError(f"{location}: `after` and `before` are only valid in a file that sets `extends`")
    if prompt_suffix := values.pop("also", ""):
        values["prompt"] = f"{values.get('prompt', '')}\n\n{prompt_suffix}".strip()
    record = _convert_table(values | {"name": name}, STAGE_RECORD_TYPE, location)
    children = tuple(_convert_stage(key, child, path) for key, child in get_child_tables(table).items())
    return msgspec.structs.replace(record, stages=children)


def _convert_table[T](table: dict[str, Any], struct_type: type[T], location: str) -> T:
    try:
        return msgspec.convert(table, struct_type)
    except msgspec.ValidationError as error:
        raise InvalidInputError(f"{location}: {str(error).replace('$.', '')}") from error
