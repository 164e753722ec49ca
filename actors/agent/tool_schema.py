"""Defines tool arguments as structs, and converts a struct to a JSON schema that every provider accepts."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Annotated, Any, Literal

import msgspec

from shipfold.actors.llm.protocol import ToolSchema
from shipfold.events.workflow import Stage

_SUPPORTED_KEYWORDS = ("type", "description", "enum", "required")


@dataclass(frozen=True)
class ArgumentField:
    """One argument of a tool. It is required unless it has a `default`."""

    name: str
    type: Any
    description: str
    default: Any = msgspec.NODEFAULT


def define_arguments(description: str, fields: list[ArgumentField]) -> type[Any]:
    """Return a struct type with `fields`, for a tool whose arguments depend on the stage."""
    definitions = [
        (field.name, Annotated[field.type, msgspec.Meta(description=field.description)], field.default)
        for field in fields
    ]
    return msgspec.defstruct(
        "Arguments", definitions, kw_only=True, frozen=True, namespace={"__doc__": description}
    )


def build_enum_type(values: tuple[str, ...]) -> Any:
    """Return the type of an argument that must be one of `values`."""
    return Literal[values]


def build_choice_fields(stage: Stage) -> list[ArgumentField]:
    """Return a required enum argument for each entry of `stage.choices`."""
    return [
        ArgumentField(name, build_enum_type(values), "As described in your task.")
        for name, values in stage.choices.items()
    ]


def get_choices(stage: Stage, arguments: msgspec.Struct) -> dict[str, str]:
    """Return the values that `arguments` has for the fields from `build_choice_fields`."""
    values = msgspec.structs.asdict(arguments)
    return {name: values[name] for name in stage.choices}


@lru_cache(maxsize=256)
def build_tool_schema(name: str, argument_type: type[Any]) -> ToolSchema:
    """Return the definition of the tool `name`. The docstring of `argument_type` is its description."""
    schema = msgspec.json.schema(argument_type)
    parameters = _simplify_schema(schema, schema.get("$defs", {}))
    description = " ".join(parameters.pop("description", "").split())
    return build_function_schema(name, description, parameters)


def build_function_schema(name: str, description: str, parameters: dict[str, Any]) -> ToolSchema:
    """Return a tool definition. Without `strict`, OpenAI may make the optional parameters required."""
    return {
        "type": "function",
        "function": {"name": name, "description": description, "parameters": parameters, "strict": False},
    }


def _simplify_schema(node: dict[str, Any], definitions: dict[str, Any]) -> dict[str, Any]:
    """Inline references, add a type to enums and drop other keywords, which providers corrupt or reject."""
    if "$ref" in node:
        node = definitions[node["$ref"].rpartition("/")[2]] | node
    simplified = {keyword: node[keyword] for keyword in _SUPPORTED_KEYWORDS if node.get(keyword)}
    if "enum" in node:
        simplified["type"] = "string"
    if "items" in node:
        simplified["items"] = _simplify_schema(node["items"], definitions)
    if "properties" in node:
        simplified["properties"] = {
            name: _simplify_schema(child, definitions) for name, child in node["properties"].items()
        }
    return simplified
