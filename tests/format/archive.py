"""Reads the archives in `releases/`, each of which holds one run as a release stored it.

An archive is xz-compressed JSON:

    messages     the log, in order: `subject` and `data`
    blobs        `name`, base64 `data` and `stored_at`
    host_id      the target of the link SHIPFOLD_HOME/host
    host_files   the JSON files in SHIPFOLD_HOME/runs/RUN, by name
    bundle       the user's repository after delivery, as a base64 git bundle
    statuses     the release's status after each run event
    evaluations  the release's value for each stored template and expression
    attributes   the release's text for each attribute that a template could read

This module does not import shipfold, because `record_release` uses it with the release's API.
"""

import json
import lzma
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import msgspec

ARCHIVE_DIRECTORY = Path(__file__).with_name("releases")
RELEASE = "d2984ab"

# These replace the values of the machine that made the recording.
NEUTRAL_DIRECTORY = "/recording"
NEUTRAL_MODEL_URL = "http://model.invalid/v1"
NEUTRAL_SITE_URL = "http://site.invalid"

TEMPLATE_KEYS = ("prompt", "text", "keep", "adopt", "announce", "files")
EXPRESSION_KEYS = ("when", "each", "passes", "questions", "rounds", "browser")
TEMPLATE_ARGUMENTS = {"before": "# Earlier\n\n- one\n- [ ] `old`: AD-007\n", "id": "home"}


def get_archive_path(scenario_name):
    return ARCHIVE_DIRECTORY / f"{RELEASE}-{scenario_name}.json.xz"


def load_archive(scenario_name, replacements=None):
    """Return the parsed archive, with each key of `replacements` replaced by its value."""
    text = lzma.decompress(get_archive_path(scenario_name).read_bytes()).decode()
    for old, new in (replacements or {}).items():
        text = text.replace(old, new)
    return json.loads(text)


def select_run_messages(messages):
    return [message for message in messages if message["subject"].startswith("shipfold.run.")]


def list_sources(stored_stages):
    """Yield (stage name, key, source) for each template and expression in the JSON of `run.started`."""
    for stage in stored_stages:
        for key in (*TEMPLATE_KEYS, *EXPRESSION_KEYS):
            value = stage.get(key)
            for source in value if isinstance(value, list) else [value]:
                if isinstance(source, str):
                    yield stage["name"], key, source
        yield from list_sources(stage.get("stages", ()))


@dataclass(frozen=True)
class TemplateEngine:
    """The functions with which one version of shipfold evaluates templates and expressions."""

    render_template: Callable
    evaluate_expression: Callable
    evaluate_collection: Callable
    convert_to_items: Callable
    halt_error: type[Exception]


def evaluate_source(engine, run, stage_name, item_ids, key, source):
    """Return the JSON value that `engine` derives from `source`, or {"halt": True} if it halts the run."""
    arguments = (run, stage_name, tuple(item_ids), source)
    try:
        if key in TEMPLATE_KEYS:
            return engine.render_template(*arguments, **TEMPLATE_ARGUMENTS)
        if key == "each":
            value = engine.convert_to_items(engine.evaluate_collection(*arguments))
        elif key == "questions":
            value = engine.evaluate_collection(*arguments)
        elif key == "rounds":
            value = engine.evaluate_expression(*arguments)
        else:
            task = run.steps.get("/".join([stage_name, *item_ids]))
            value = bool(engine.evaluate_expression(*arguments, result=task.result if task else None))
    except engine.halt_error:
        return {"halt": True}
    return json.loads(msgspec.json.encode(value))
