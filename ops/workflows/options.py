"""Validates the values that a user sets for a workflow's options."""

from typing import Any

import msgspec

from shipfold.events.errors import InvalidInputError
from shipfold.events.workflow import Workflow

_TYPE_DESCRIPTIONS = {
    bool: "true or false",
    int: "an integer",
    float: "a number",
    str: "a string",
    list: "a list",
    dict: "a table",
}


def format_option_value(value: Any) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def validate_options(workflow: Workflow, values: dict[str, Any]) -> None:
    """Raise InvalidInputError unless each of `values` is valid for its option.

    An option accepts its allowed values if the workflow lists any, and otherwise any value of its default's type.
    """
    for name, value in values.items():
        if name not in workflow.options:
            option_names = ", ".join(workflow.options) or "none"
            raise InvalidInputError(f"workflow {workflow.name} has no option {name}; its options: {option_names}")
        if allowed_values := workflow.allowed_values.get(name):
            # The types are compared too, because True == 1.
            is_valid = any(type(value) is type(allowed) and value == allowed for allowed in allowed_values)
            expected = f"one of {', '.join(map(format_option_value, allowed_values))}"
        else:
            expected_type = type(workflow.options[name])
            is_valid = type(value) is expected_type or (expected_type is float and type(value) is int)
            expected = _TYPE_DESCRIPTIONS.get(expected_type, "")
        if not is_valid:
            raise InvalidInputError(
                f"invalid value for options.{name} in workflow {workflow.name}: "
                f"expected {expected}, got {format_option_value(value)}"
            )
