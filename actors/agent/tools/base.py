"""The types that define a tool and its output."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Literal

from shipfold.actors.llm.protocol import ToolSchema


@dataclass(frozen=True)
class ToolOutput:
    """The result of a tool call. `images` are the blob names of PNG files."""

    text: str
    images: tuple[str, ...] = ()


@dataclass(frozen=True)
class Tool:
    """A tool that a model can call. `handler` raises InvalidInputError for an error that the model can correct.

    `effect` is `reads` for a tool without side effects, `edits` for one that changes only workspace files, and
    `acts` for one that may have other side effects, and so must not be repeated after a crash.
    """

    name: str
    argument_type: type[Any]  # A struct, whose docstring is the tool's description.
    handler: Callable[[Any], Awaitable[str | ToolOutput]]
    effect: Literal["reads", "edits", "acts"]
    schema: ToolSchema | None = None  # Replaces the definition that is derived from `argument_type`.
    is_repeatable: bool = True  # If false, a call that a crash interrupted returns an error instead of rerunning.
