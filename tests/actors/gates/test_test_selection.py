"""Scoped gates, and the conditions under which the full gates run instead."""

from collections import Counter

import pytest

from shipfold.events.results import MUTATION_GATE_KINDS
from tests.support.gate_fixtures import PASSING_BASE_FILES, SEQUENTIAL_DEPENDENCIES
from tests.support.mock_llm import call_tool
from tests.support.scripted_model import (
    GATE,
    ScriptedModel,
    build_finish_call,
    build_test_source,
    build_write_calls,
)


async def list_gate_runs(environment, run):
    return [event.gate for event in await environment.read_events(run.id) if event.type == "gate.ran"]


async def test_slices_use_the_scoped_gate_and_no_command_runs_twice(environment):
    environment.commit_files(
        PASSING_BASE_FILES
        | {"test_skipped.py": build_test_source("old").replace("class", "@unittest.skip('no')\nclass")}
    )
    scoped_setting = f'gates.scoped={GATE} $(grep ^test_ <<< "$SHIPFOLD_CHANGED")'
    run = await environment.execute_run(
        ScriptedModel("one", "two", needs=SEQUENTIAL_DEPENDENCIES), "--set", scoped_setting
    )
    gate_runs = await list_gate_runs(environment, run)
    assert run.state == "delivered"
    assert run.baseline.summary.endswith("1 skipped, which cannot detect regressions: test_skipped.T::test_name")
    assert [gate.commit for gate in gate_runs if gate.kind == "test"] == [
        run.start_event.base,
        run.delivery.commit,
    ]
    assert [gate.counts["passed"] for gate in gate_runs if gate.kind == "scoped"] == [1, 1]
    assert set(Counter(gate.key for gate in gate_runs).values()) == {1}


@pytest.mark.parametrize(
    ("scoped_command", "path", "expected_kinds"),
    [
        (f"{GATE} -k nothing", "notes.txt", ["scoped", "test"]),
        ("exit 125", "notes.txt", ["scoped", "test"]),
        (GATE, "schema.sql", ["test"]),
    ],
)
async def test_insufficient_scoped_gate_falls_back_to_the_full_gate(
    environment, scoped_command, path, expected_kinds
):
    build_replies = [[*build_write_calls("one"), call_tool("write", path=path, content="x")], build_finish_call()]
    run = await environment.execute_run(
        ScriptedModel("one", overrides={"build/*": build_replies}), "--set", f"gates.scoped={scoped_command}"
    )
    assert run.state == "delivered"
    assert [
        gate.kind for gate in await list_gate_runs(environment, run) if gate.kind not in MUTATION_GATE_KINDS
    ] == expected_kinds
