"""Logs that a release wrote fold to the same status, and their stored templates render to the same text."""

import json
from functools import cache

import msgspec
import pytest

from shipfold.events.codec import decode_event
from shipfold.events.errors import HaltError
from shipfold.events.run import RunEvent
from shipfold.projections.reports.status import get_status
from shipfold.projections.scheduler.expressions import (
    convert_to_items,
    evaluate_collection,
    evaluate_expression,
    render_template,
)
from shipfold.projections.state import fold
from tests.format import archive
from tests.format.scenarios import build_scenarios

pytestmark = pytest.mark.parametrize("scenario_name", list(build_scenarios(archive.NEUTRAL_SITE_URL)))

ENGINE = archive.TemplateEngine(
    render_template, evaluate_expression, evaluate_collection, convert_to_items, HaltError
)


@cache
def fold_each_prefix(scenario_name):
    """Return the run's state after each event. A crash can leave any of them."""
    messages = archive.select_run_messages(archive.load_archive(scenario_name)["messages"])
    events = [decode_event(message["data"].encode(), RunEvent) for message in messages]
    return [fold.fold_run_events(events[:event_count]) for event_count in range(1, len(events) + 1)]


def test_each_prefix_folds_to_the_status_of_the_release(scenario_name):
    expected_statuses = archive.load_archive(scenario_name)["statuses"]
    assert expected_statuses[-1]["state"] == "delivered"
    for index, (run, expected) in enumerate(zip(fold_each_prefix(scenario_name), expected_statuses, strict=True)):
        actual = json.loads(msgspec.json.encode(get_status(run)))
        assert {key: actual[key] for key in expected} == expected, f"after event {index + 1}"


def test_stored_templates_and_expressions_give_the_values_of_the_release(scenario_name):
    contents = archive.load_archive(scenario_name)
    started = json.loads(archive.select_run_messages(contents["messages"])[0]["data"])
    sources = list(archive.list_sources(started["workflow"]["stages"]))
    runs = fold_each_prefix(scenario_name)
    evaluated_indexes = set()
    for event_count, item_ids, source_index, expected in contents["evaluations"]:
        stage_name, key, source = sources[source_index]
        actual = archive.evaluate_source(ENGINE, runs[event_count - 1], stage_name, item_ids, key, source)
        assert actual == expected, f"{stage_name}.{key} for {item_ids} after event {event_count}"
        evaluated_indexes.add(source_index)
    assert evaluated_indexes == set(range(len(sources)))


def test_typed_stages_convert_back_to_the_stored_json(scenario_name):
    start_message = archive.select_run_messages(archive.load_archive(scenario_name)["messages"])[0]
    workflow = decode_event(start_message["data"].encode(), RunEvent).workflow
    rebuilt_workflow = workflow.replace_stages(workflow.stages)
    assert json.loads(msgspec.json.encode(rebuilt_workflow)) == json.loads(start_message["data"])["workflow"]


def test_each_attribute_that_a_template_could_read_renders_as_in_the_release(scenario_name):
    run = fold_each_prefix(scenario_name)[-1]
    attributes = archive.load_archive(scenario_name)["attributes"]
    assert attributes
    for stage_name, item_ids, source, expected in attributes:
        assert render_template(run, stage_name, tuple(item_ids), source) == expected, source
