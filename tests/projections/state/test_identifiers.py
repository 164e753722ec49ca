"""Parsing and encoding of step and task ids."""

import pytest

from shipfold.events.codec import encode_event, encode_json
from shipfold.events.run import StepSkipped
from shipfold.projections.state.identifiers import StepId, TaskId, build_step_id, build_task_id


@pytest.mark.parametrize(
    ("text", "stage_name", "item_ids", "round_number"),
    [("plan#1", "plan", (), 1), ("build/a#2", "build", ("a",), 2), ("gate/a/b-c#12", "gate", ("a", "b-c"), 12)],
)
def test_task_id_round_trips_through_its_components(text, stage_name, item_ids, round_number):
    task_id = TaskId(text)
    assert (task_id.step.stage_name, task_id.step.item_ids, task_id.round) == (stage_name, item_ids, round_number)
    assert build_task_id(build_step_id(stage_name, item_ids), round_number) == text


def test_cap_step_is_child_of_its_loop():
    loop_id = StepId("gate/a")
    assert loop_id.cap_step == "gate/a/_cap"
    assert loop_id.cap_step.parent == loop_id
    assert loop_id.cap_step.is_cap_step
    assert not StepId("gate_cap").is_cap_step


def test_item_prefix_matches_whole_item_ids():
    step = StepId("build/ab/c")
    assert step.has_item_prefix(())
    assert step.has_item_prefix(("ab",))
    assert not step.has_item_prefix(("a",))


def test_step_id_is_encoded_with_its_stored_spelling():
    assert encode_event(StepSkipped(StepId("build/a"))) == b'{"type":"step.skipped","step":"build/a"}'
    with pytest.raises(TypeError, match="type object"):
        encode_json(object())
