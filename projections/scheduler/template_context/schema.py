"""The declaration of one Python class's attributes as templates see them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

type Getters[T] = Mapping[str, Callable[[T], object]]


@dataclass(frozen=True)
class TemplateType[T]:
    """The attributes of `python_type`. A rendered value shows `display_name` and `fields`, not `computed`."""

    python_type: type[T]
    display_name: str
    fields: Getters[T]
    computed: Getters[T] = field(default_factory=dict)
