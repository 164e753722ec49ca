"""Converts values to and from the proxies that templates receive instead of structs and dataclasses."""

from collections.abc import Callable, Iterator
from dataclasses import is_dataclass
from functools import wraps
from typing import Any

from msgspec import Struct

from shipfold.projections.scheduler.template_context.result_types import RESULT_TYPES
from shipfold.projections.scheduler.template_context.run_types import RUN_TYPES
from shipfold.projections.scheduler.template_context.schema import TemplateType
from shipfold.projections.scheduler.template_context.value_types import VALUE_TYPES

_ALL_TYPES: tuple[TemplateType[Any], ...] = (*VALUE_TYPES, *RESULT_TYPES, *RUN_TYPES)
TEMPLATE_TYPES = {template_type.python_type: template_type for template_type in _ALL_TYPES}


class TemplateProxy:
    """Exposes only the attributes that a TemplateType declares.

    It is not a dict, because `plan.items` would then be the method. Its own attributes begin with an
    underscore, which Jinja's sandbox refuses.
    """

    __slots__ = ("_template_type", "_value")

    def __init__(self, value: object, template_type: TemplateType[Any]) -> None:
        self._value = value
        self._template_type = template_type

    def __getattr__(self, name: str) -> Any:
        getter = self._template_type.fields.get(name) or self._template_type.computed.get(name)
        if getter is None:
            raise AttributeError(name)
        try:
            return wrap_value(getter(self._value))
        except AttributeError as error:  # Jinja would render it as empty text
            raise TypeError(f"the getter for {self._template_type.display_name}.{name} failed: {error}") from error

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TemplateProxy) and self._value == other._value

    def __hash__(self) -> int:
        return hash(self._value)

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={getattr(self, name)!r}" for name in self._template_type.fields)
        return f"{self._template_type.display_name}({fields})"


def wrap_value(value: Any) -> Any:
    """Return `value` with a proxy for each struct in it. Raises TypeError for one that has no TemplateType."""
    if template_type := TEMPLATE_TYPES.get(type(value)):
        return TemplateProxy(value, template_type)
    if isinstance(value, Struct) or is_dataclass(value):
        raise TypeError(f"{type(value).__name__} has no TemplateType, so a template cannot read it")
    return _map_members(wrap_value, value)


def unwrap_value(value: Any) -> Any:
    """Return `value` with each proxy in it replaced by the Python value."""
    return value._value if isinstance(value, TemplateProxy) else _map_members(unwrap_value, value)


def wrap_filter(function: Callable[..., Any]) -> Callable[..., Any]:
    """Adapt a filter that takes and returns Python values to a template's proxies."""

    @wraps(function)
    def call_filter(*arguments: Any, **keywords: Any) -> Any:
        return wrap_value(function(*unwrap_value(arguments), **unwrap_value(keywords)))

    return call_filter


def _map_members(convert: Callable[[Any], Any], value: Any) -> Any:
    match value:
        case dict():
            return {key: convert(member) for key, member in value.items()}
        case list():
            return [convert(member) for member in value]
        case tuple():
            return tuple(convert(member) for member in value)
        case Iterator():  # from a lazy filter such as `selectattr`
            return map(convert, value)
        case _:
            return value
