"""The tests that a slice must provide: declared tests, a test before its code, and a live test for each mock."""

import json
import re
from pathlib import Path

import pytest

from shipfold.actors.analysis.plan_validation import validate_slices
from tests.support.decider import make_item
from tests.support.mock_llm import call_tool
from tests.support.scripted_model import (
    build_finish_call,
    build_module_source,
    build_test_source,
    build_write_calls,
)
from tests.support.workflow_model import WorkflowModel

STRICT_WORKFLOW = """
[stage.plan]
kind = "plan"
contract = true
[stage.slice]
each = "plan.items"
[stage.slice.build]
kind = "build"
test_first = true
[stage.slice.gate]
kind = "check"
[stage.slice.verify]
kind = "judge"
role = "verifier"
criteria = true
contract = true
live_tests = true
[stage.deliver]
kind = "deliver"
"""
MOCKED_TEST_SOURCE = """
    def test_mocked(self):
        with unittest.mock.patch("time.time"):
            self.assertTrue(one.name())
"""


@pytest.mark.parametrize(
    ("fields", "expected_error"),
    [
        ({"tests": ("**UT-1**: adds", "SEC-1 - refuses")}, ""),
        ({"tests": (), "tags": ("docs",)}, ""),
        ({"tests": ()}, "lists no `tests`"),
        ({"tests": ("adds",)}, "with a unique id"),
        ({"tests": ("UT-1 adds", "UT-1 takes")}, "with a unique id"),
        ({"out_of_scope": " "}, "out_of_scope"),
        ({"paths": ("tests/", "test_b.py")}, "is only tests"),
    ],
)
def test_slice_must_declare_scope_and_test_ids(fields, expected_error):
    valid_fields = {"tests": ("UT-1 adds",), "out_of_scope": "More."}
    errors = validate_slices((make_item("a", **valid_fields), make_item("b", "a", **valid_fields | fields)))
    assert len(errors) == (1 if expected_error else 0)
    assert all(expected_error in error for error in errors)


async def test_test_first_and_required_test_citations_are_enforced(environment):
    environment.commit_files({"old.py": build_module_source("old"), "test_old.py": build_test_source("old")})
    Path("strict.toml").write_text(STRICT_WORKFLOW)
    script = WorkflowModel("one")
    write_code, _ = build_write_calls("one")
    write_unrelated_test = call_tool("write", path="test_one.py", content=build_test_source("old"))
    write_test = call_tool(
        "write",
        path="test_one.py",
        content=f"import unittest.mock\n{build_test_source('one')}{MOCKED_TEST_SOURCE}",
    )

    def reply_as_verifier(request):
        criterion, required_test = json.loads(script.build_verdict(request)["arguments"])["evidence"]
        live_test = criterion | {"criterion": "live/test_one.py"}
        if request.turn == 1:
            required_test |= {"tests": [], "by_reading": True}
            live_test |= {"tests": ["test_one.T::test_mocked"]}
        return build_finish_call(findings=[], evidence=[criterion, required_test, live_test])

    write_code_with_shell = call_tool("run", command="echo 'x = 1' > one.py")
    script.overrides = {
        "plan#1": [build_finish_call(items=[script.build_plan_items()[0] | {"tests": []}]), None],
        "build/one#1": [
            write_code,
            [write_code_with_shell, build_finish_call()],
            [write_unrelated_test, build_finish_call()],
            [write_test, write_code, build_finish_call()],
        ],
        "verify/one#1": reply_as_verifier,
    }
    run = await environment.execute_run(script, "--workflow", "strict.toml")
    assert run.state == "delivered", run.stop_event.reason
    assert "one lists no `tests`" in environment.model.get_task_requests("plan#1")[1].last_message
    tool_results = [request.last_message for request in environment.model.get_task_requests("build/one#1")[1:]]
    assert re.search("is test-first.*code but no test.*pass without your change", "".join(tool_results), re.DOTALL)
    rejection = environment.model.get_task_requests("verify/one#1")[1].last_message
    assert "one/UT-1: a planned test is met only if" in rejection
    assert "none is a live test" in rejection
