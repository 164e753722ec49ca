"""The event format: its schema, and the logs that every later version must still read."""

import json
import os
from collections import defaultdict

import jsonschema
import msgspec
import pytest

from shipfold.events import codec
from shipfold.events.journal import JournalEvent
from shipfold.events.run import RunEvent
from shipfold.projections.reports.status import get_status
from shipfold.projections.state import fold, transcript
from tests.format.regenerate import LOG_DIRECTORY, build_event_schema, build_generated_files


def read_stored_log(version):
    return [json.loads(line) for line in (LOG_DIRECTORY / f"format-{version}.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("version", range(1, codec.FORMAT_VERSION + 1))
def test_stored_log_folds_to_its_recorded_status(version):
    events = []
    journals = defaultdict(list)
    for line in read_stored_log(version):
        _, kind, *subject_tokens = line["subject"].split(".")
        if kind == "run":
            events.append(codec.decode_event(json.dumps(line["event"]).encode(), RunEvent))
        elif kind == "journal":
            journals[subject_tokens[1]].append(
                codec.decode_event(json.dumps(line["event"]).encode(), JournalEvent)
            )
    run = fold.fold_run_events(events)
    expected_status = json.loads((LOG_DIRECTORY / f"format-{version}.status.json").read_text())
    actual_status = json.loads(msgspec.json.encode(get_status(run)))
    assert {key: actual_status[key] for key in expected_status} == expected_status
    assert expected_status["state"] == "delivered"
    assert all(criterion["met"] for criterion in actual_status["criteria"])
    results = {task: transcript.fold_journal_events(journal).result for task, journal in journals.items()}
    assert results == {name: task.result for name, task in run.tasks.items()}


def test_schema_accepts_stored_events_and_rejects_invalid_ones():
    validator = jsonschema.Draft202012Validator(build_event_schema())
    events = [line["event"] for line in read_stored_log(codec.FORMAT_VERSION)]
    for event in {event["type"]: event for event in events}.values():
        validator.validate(event)
    assert not validator.is_valid({"type": "run.steered"})
    assert not validator.is_valid({"type": "no.such"})


def test_published_schema_and_tables_are_current():
    stale_names = [path.name for path, text in build_generated_files().items() if path.read_text() != text]
    message = f"{' and '.join(stale_names)}: run `python -m tests.format.regenerate`"
    if stale_names and not os.environ.get("CI"):
        pytest.skip(message)
    assert not stale_names, message
