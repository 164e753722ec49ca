"""Mutants and diff partitions in judge stages."""

import re

from shipfold.projections.reports.deferred_issues import list_deferred_issues
from tests.support.environment import PLAIN_WORKFLOW
from tests.support.gate_fixtures import write_workflow
from tests.support.mock_llm import call_tool
from tests.support.scripted_model import (
    ScriptedModel,
    build_finding,
    build_finish_call,
    build_module_source,
    build_test_source,
    build_write_calls,
)


def build_mutant(original, new):
    return {"file": "one.py", "old": original, "new": new, "breaks": f"{original} becomes {new}"}


async def test_surviving_mutant_is_a_finding_until_a_test_kills_it(environment):
    code = build_module_source("one") + "\n\ndef size():\n    return 3\n"
    mutants = [
        build_mutant("'one'", "'two'"),
        build_mutant("3", "4"),
        build_mutant("def size():", "import absent\ndef size():"),
    ]
    stronger_test_source = build_test_source("one") + "        self.assertEqual(one.size(), 3)\n"
    script = ScriptedModel("one")
    script.overrides = {
        "build/one#1": [
            [*build_write_calls("one"), call_tool("write", path="one.py", content=code)],
            build_finish_call(),
        ],
        "build/one#2": [
            call_tool("write", path="one.py", content=code + "# Comment only.\n"),
            build_finish_call(),
        ],
        "build/one#3": [call_tool("write", path="test_one.py", content=stronger_test_source), build_finish_call()],
        "verify/one#1": lambda request: script.build_verdict(
            request, mutants=[build_mutant("e", "x")] if request.turn == 1 else mutants
        ),
        "verify/one#3": lambda request: script.build_verdict(request, closed=[]),
    }
    workflow_source = PLAIN_WORKFLOW.read_text().replace('role = "verifier"', 'role = "verifier"\nmutants = 3')
    run = await environment.execute_run(script, *write_workflow(environment, workflow_source))
    first, second, third = (run.tasks[f"verify/one#{number}"].result for number in (1, 2, 3))
    assert "exactly once" in environment.model.get_task_requests("verify/one#1")[1].last_message
    assert [mutant_result.status for mutant_result in first.mutant_results] == ["killed", "survived", "broken"]
    assert "`3` replaced by `4`" in environment.model.get_task_requests("build/one#2")[0].prompt
    assert "+    return 3" in environment.model.get_task_requests("build/one#2")[0].prompt
    third_request = environment.model.get_task_requests("verify/one#3")[0]
    assert (
        "mutants" not in third_request.finish_fields
        and "These files have changed: test_one.py." in third_request.prompt
    )
    assert (second.verdict, third.verdict) == ("fix", "ship"), (
        "the mutant's result must override the judge's `closed` in both rounds"
    )
    assert third.mutant_results[0].killed_by == ("test_one.T::test_name",)
    assert run.state == "delivered"


async def test_surviving_mutant_is_closed_if_marked_harmless(environment):
    script = ScriptedModel("one")
    equivalent_mutant = build_mutant("def name():", "def name(unused=0):")
    script.overrides = {
        "verify/one#1": lambda request: script.build_verdict(request, mutants=[equivalent_mutant]),
        "verify/one#2": lambda request: script.build_verdict(
            request, harmless=re.findall(r"\[(F-\w+)\]", request.prompt)
        ),
    }
    workflow_source = PLAIN_WORKFLOW.read_text().replace('role = "verifier"', 'role = "verifier"\nmutants = 1')
    run = await environment.execute_run(script, *write_workflow(environment, workflow_source))
    assert (run.state, [mutant_result.status for mutant_result in run.review.mutant_results.values()]) == (
        "delivered",
        ["harmless"],
    )


async def test_large_diff_is_reviewed_in_partitions_and_minor_findings_are_deferred(environment):
    large_file_calls = [
        call_tool("write", path=f"{stem}.txt", content=f"{stem} line\n" * 4000) for stem in ("alpha", "omega")
    ]
    script = ScriptedModel("one")
    script.overrides = {
        "build/one#1": [[*build_write_calls("one"), *large_file_calls], build_finish_call()],
        "build/one#2": [call_tool("run", command="rm omega.txt"), build_finish_call()],
        "review/one/part-1#1": [
            build_finish_call(findings=[build_finding("alpha.txt", "It repeats itself", "minor")])
        ],
        "review/one/part-2#1": [build_finish_call(findings=[build_finding("omega.txt")])],
    }
    workflow_source = PLAIN_WORKFLOW.read_text().replace('model = "second"', 'each = "gate.cohorts"')
    run = await environment.execute_run(script, *write_workflow(environment, workflow_source))
    first, second = (
        environment.model.get_task_requests(f"review/one/part-{number}#1")[0].prompt for number in (1, 2)
    )
    assert ("+alpha" in first, "+omega" in first, "+alpha" in second, "+omega" in second) == (1, 0, 0, 1)
    assert run.state == "delivered"
    assert [record.closed_by for record in run.review.findings.values() if record.finding.is_blocking] == [
        "review/one/part-1#2"
    ]
    (issue,) = list_deferred_issues(run)
    assert issue.title == "It repeats itself" and "alpha.txt:1" in issue.body and "Closed when" in issue.body
