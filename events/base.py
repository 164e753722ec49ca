"""The base classes of events and value objects, and the placeholder for an undecodable message."""

from msgspec import Struct, field


class ValueObject(Struct, frozen=True, omit_defaults=True):
    """Base class of the immutable values that events contain."""


class Event(Struct, frozen=True, kw_only=True, omit_defaults=True, tag_field="type"):
    """Base class of all events. The log sets these fields when it appends the event."""

    id: str = ""
    time: float = 0.0  # Unix time in seconds.
    cause_id: str = field(default="", name="cause")  # The id of the event that triggered this event.
    position: int = field(default=0, name="n")  # One-based index in the history, used to detect gaps.
    format_version: int = field(default=0, name="v")

    @property
    def type(self) -> str:
        """The stored type tag, such as `run.started`."""
        return str(self.__struct_config__.tag)


class InvalidMessageSkipped(Event, frozen=True, tag="message.set_aside"):
    """The placeholder for a stored message that does not decode as an event of its history."""

    sequence: int
    reason: str
