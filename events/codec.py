"""JSON encoding and decoding of events, and the version of that format."""

from functools import cache
from typing import Any

import msgspec

from shipfold.events.base import Event
from shipfold.events.errors import UnsupportedFormatError

FORMAT_VERSION = 2


class _VersionHeader(msgspec.Struct):
    """The only field that every format version is guaranteed to have."""

    format_version: int = msgspec.field(default=0, name="v")


def encode_json(value: object) -> bytes:
    """Encode `value` as JSON. Unlike `msgspec.json.encode`, this accepts `str` subclasses such as step ids."""
    return msgspec.json.encode(value, enc_hook=_convert_str_subclass)


def encode_event(event: Event) -> bytes:
    return encode_json(event)


def decode_event(data: bytes, event_union: object) -> Event:
    """Decode `data` as a member of `event_union`.

    Raises UnsupportedFormatError if the format version is newer than FORMAT_VERSION, even if the event fails
    validation. Raises ValueError for any other malformed message.
    """
    try:
        try:
            event = _get_decoder(event_union).decode(data)
        except msgspec.ValidationError:
            _check_format_version(msgspec.json.decode(data, type=_VersionHeader).format_version)
            raise
    except RecursionError as error:
        raise ValueError("the JSON is nested too deeply") from error
    _check_format_version(event.format_version)
    return event


def _convert_str_subclass(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"cannot encode an object of type {type(value).__name__} as JSON")
    return str(value)


@cache
def _get_decoder(event_union: Any) -> msgspec.json.Decoder[Event]:
    return msgspec.json.Decoder(event_union)


def _check_format_version(version: int) -> None:
    if version > FORMAT_VERSION:
        raise UnsupportedFormatError(
            f"the log contains an event in format {version}, but this release reads up to format "
            f"{FORMAT_VERSION}: upgrade shipfold on this host"
        )
