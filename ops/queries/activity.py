"""Describes what an agent is doing, from the transcript of its task."""

from datetime import datetime

import msgspec

from shipfold.events.codec import encode_json
from shipfold.events.journal import ToolCall
from shipfold.ops.terminal import get_first_line
from shipfold.projections.state.transcript import Transcript


def describe_transcript(transcript: Transcript) -> str:
    """Return a one-line description of the agent's current activity, or "" between turns."""
    if transcript.claim is None:
        return "waiting for a worker"
    if retry_description := describe_pending_retry(transcript):
        return f"waiting for {retry_description}"
    if model_call := transcript.in_flight_call:
        return f"turn {model_call.turn}: calling {model_call.model}"
    if transcript.pending_tool_calls:
        return f"turn {transcript.turn_count}: {summarize_tool_call(transcript.pending_tool_calls[0])}"
    return ""


def describe_pending_retry(transcript: Transcript) -> str:
    """Return the time and cause of the next retry if the last model call failed, or else ""."""
    failure = transcript.last_failure
    if not failure:
        return ""
    time_suffix = f" at {format_timestamp(failure.retry_time)}" if failure.retry_time else ""
    return f"a retry{time_suffix}: {get_first_line(failure.reason)}"


def format_timestamp(timestamp: float) -> str:
    """Format the Unix time `timestamp` in the local time zone, as in `Jan 08, 13:05`."""
    return f"{datetime.fromtimestamp(timestamp):%b %d, %H:%M}"


def format_indented_json(value: object) -> str:
    """Return `value` as indented JSON."""
    return msgspec.json.format(encode_json(value)).decode()


def format_tool_arguments(call: ToolCall) -> dict[str, str]:
    """Return the arguments of `call` by name: strings unchanged, and other values as indented JSON."""
    try:
        arguments = msgspec.json.decode(call.arguments, type=dict[str, object])
    except ValueError:
        return {"arguments": call.arguments}
    return {
        name: value if isinstance(value, str) else format_indented_json(value) for name, value in arguments.items()
    }


def summarize_tool_call(call: ToolCall) -> str:
    """Return the tool name and the first argument of `call`, as one line."""
    first_argument = next(iter(format_tool_arguments(call).values()), "")
    return get_first_line(f"{call.name} {first_argument}")
