"""Writes the files that are generated from the event structs.

python -m tests.format.regenerate          the JSON Schema, and the tables of docs/events.md
python -m tests.format.regenerate --log    also the stored log of the current format, from a run of the demo
"""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path
from typing import get_args

import anyio
import msgspec

from benchmarks.support.harness import open_temporary_environment
from shipfold.events import codec, subjects
from shipfold.events.base import Event, InvalidMessageSkipped
from shipfold.events.host import HostEvent
from shipfold.events.journal import JournalEvent
from shipfold.events.project import ProjectEvent, ProjectRequested
from shipfold.events.run import RunEvent
from shipfold.ops import bootstrap

DOCS_DIRECTORY = Path(__file__).parents[2] / "docs"
LOG_DIRECTORY = Path(__file__).with_name("logs")
GENERATED_MARKER = "<!-- The rest of this page is generated: python -m tests.format.regenerate -->\n"
EVENT_UNIONS_BY_TITLE = {
    "Run events": RunEvent,
    "Journal events": JournalEvent,
    "Host events": HostEvent,
    "Rejection events": ProjectEvent,
}
# The values that a stored log must always fold to. Other status keys can be added or reworded.
STABLE_STATUS_KEYS = (
    "run",
    "state",
    "reason",
    "repo",
    "branch",
    "commit",
    "base",
    "title",
    "spend",
    "merged",
    "rounds",
)


def build_event_schema():
    """Return a JSON Schema that accepts every stored event, and also defines ProjectRequested."""
    schemas, definitions = msgspec.json.schema_components([*EVENT_UNIONS_BY_TITLE.values(), ProjectRequested])
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": f"shipfold's events, format {codec.FORMAT_VERSION}",
        "anyOf": [{"anyOf": union_schema["anyOf"]} for union_schema in schemas[:-1]],
        "$defs": definitions,
    }


def format_event_row(event_type):
    """Return the Markdown table row of `event_type`, with each field under its stored name."""
    field_names = []
    for field in msgspec.structs.fields(event_type):
        if field.name not in Event.__struct_fields__:
            field_names.append(f"`{field.encode_name}`" if field.required else f"`{field.encode_name}?`")
    description = " ".join((event_type.__doc__ or "").split())
    return f"| `{event_type.__struct_config__.tag}` | {', '.join(field_names)} | {description} |"


def render_event_tables():
    lines = []
    for title, event_union in EVENT_UNIONS_BY_TITLE.items():
        lines += ["", f"### {title}", "", "| type | fields | notes |", "|---|---|---|"]
        for event_type in get_args(event_union):
            if event_type is not InvalidMessageSkipped:
                lines.append(format_event_row(event_type))
    return "\n".join(lines) + "\n"


def build_generated_files():
    """Return the expected text of each generated file, by path."""
    page_path = DOCS_DIRECTORY / "events.md"
    handwritten_text = page_path.read_text().partition(GENERATED_MARKER)[0]
    return {
        DOCS_DIRECTORY / "events.schema.json": json.dumps(build_event_schema(), indent=1, sort_keys=True) + "\n",
        page_path: handwritten_text + GENERATED_MARKER + render_event_tables(),
    }


async def read_all_messages():
    async with bootstrap.open_bus() as bus:
        return await bus.log.read_messages(subjects.ALL_EVENTS_FILTER)


def record_demo_log():
    """Run the demo, and write its log and final status without this machine's paths and host name."""
    with open_temporary_environment() as environment:
        command = [sys.executable, "-m", "shipfold", "demo", "--dir", "repo", "--json"]
        status = json.loads(subprocess.check_output(command, env=os.environ | {"GIT_CONFIG_GLOBAL": os.devnull}))
        messages = anyio.run(read_all_messages)
    records = [{"subject": message.subject, "event": json.loads(message.data)} for message in messages]
    texts_by_suffix = {
        "jsonl": "".join(json.dumps(record) + "\n" for record in records),
        "status.json": json.dumps({key: status[key] for key in STABLE_STATUS_KEYS}, indent=1) + "\n",
    }
    replacements = {
        str(environment.directory): "/demo",
        sys.prefix: "/venv",
        sys.base_prefix: "/python",
        f'"{socket.gethostname()}:': '"demo:',
    }
    LOG_DIRECTORY.mkdir(exist_ok=True)
    for suffix, text in texts_by_suffix.items():
        for local_value, placeholder in replacements.items():
            text = text.replace(local_value, placeholder)
        (LOG_DIRECTORY / f"format-{codec.FORMAT_VERSION}.{suffix}").write_text(text)


if __name__ == "__main__":
    for path, text in build_generated_files().items():
        path.write_text(text)
    if "--log" in sys.argv:
        record_demo_log()
