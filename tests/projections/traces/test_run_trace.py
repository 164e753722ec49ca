"""The attribute values that a run's spans export."""

import pytest
from msgspec.structs import replace

from shipfold.events.codec import decode_event
from shipfold.events.run import GateRan, RunEvent
from shipfold.projections.traces.run_trace import RunTrace
from tests.format import archive


@pytest.mark.parametrize(
    ("kind", "passed", "expected_name", "expected_verdict"),
    [
        ("test", True, "gate test", "green"),
        ("test", False, "gate test", "red"),
        ("mutant", True, "probe mutant", "noticed"),
        ("mutant", False, "probe mutant", "unnoticed"),
    ],
)
def test_gate_span_has_the_name_and_verdict_of_the_release(kind, passed, expected_name, expected_verdict):
    trace = RunTrace()
    for message in archive.select_run_messages(archive.load_archive("slices-short")["messages"]):
        event = decode_event(message["data"].encode(), RunEvent)
        if isinstance(event, GateRan):
            break
        trace.apply_event(event)

    [span] = trace.apply_event(replace(event, gate=replace(event.gate, kind=kind, passed=passed)))

    assert (span.name, span.attributes["shipfold.verdict"]) == (expected_name, expected_verdict)
