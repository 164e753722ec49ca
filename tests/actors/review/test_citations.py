"""A criterion needs a cited test that passed. The status and the report list any citation that is unverified."""

from shipfold.events.value_objects import Evidence
from shipfold.projections.reports.evidence_manifest import build_evidence_manifest
from shipfold.projections.reports.markdown import render_markdown_report
from shipfold.projections.reports.status import get_status
from shipfold.projections.state.findings import CriterionVerdict
from tests.support.gate_fixtures import EXIT_STATUS_GATE, PASSING_BASE_FILES
from tests.support.scripted_model import (
    GATE,
    ScriptedModel,
    build_finish_call,
    build_test_source,
)


async def test_behavioural_criterion_requires_an_existing_test(environment):
    def build_citing_call(*tests):
        evidence = {"criterion": "C1", "met": True, "reason": "x", "files": ["one.py"], "tests": tests}
        return build_finish_call(findings=[], evidence=[evidence])

    script = ScriptedModel(
        "one", overrides={"verify/*": [build_citing_call(), build_citing_call("test_absent"), None]}
    )
    run = await environment.execute_run(script, gate="python -I -m unittest discover")
    _, uncited_reply, unknown_test_reply = environment.model.get_task_requests("verify/one#1")
    assert (
        "no passing test" in uncited_reply.last_message
        and "has a test called test_absent" in unknown_test_reply.last_message
    )
    assert (run.state, run.delivery.gates[-1].test_results_blob) == ("delivered", "")


async def test_scenario_artifacts_are_listed_in_the_manifest(environment):
    spec_text = "# Names\n\n## Scenarios\n\n| ID | Scenario |\n|---|---|\n| IT-1 | one.name() returns one |\n"
    script = ScriptedModel("one")
    script.overrides = {
        "plan#1": [build_finish_call(items=[script.build_plan_items()[0] | {"criteria": ["IT-1"]}])]
    }
    evidence = {"criterion": "IT-1", "met": True, "reason": "x", "files": ["one.py"], "by_reading": True}
    script.overrides["verify/one#1"] = [build_finish_call(findings=[], evidence=[evidence]), None]
    gate = f'{GATE} && echo seen | tee "$SHIPFOLD_EVIDENCE"/IT-1{{,0}}.log'
    (entry,) = build_evidence_manifest(await environment.execute_run(script, gate=gate, spec_text=spec_text))
    assert "a scenario has to be run" in environment.model.get_task_requests("verify/one#1")[1].last_message
    assert (entry.id, entry.met) == ("IT-1", True)
    assert [(artifact.kind, artifact.name, bool(artifact.blob)) for artifact in entry.artifacts] == [
        ("output", "IT-1.log", True),
        ("test", "test_one.T::test_name", True),
        ("file", "one.py", False),
    ]


async def test_exit_status_gate_delivers_and_reports_verification_gaps(environment):
    environment.commit_files(PASSING_BASE_FILES)
    (environment.directory / "test_hidden.py").write_text(build_test_source("one") + "# held out\n")
    arguments = ["--acceptance", "test_hidden.py", "--hide-acceptance"]
    run = await environment.execute_run(ScriptedModel("one"), *arguments, gate=EXIT_STATUS_GATE)
    assert run.state == "delivered"
    gap_text = "\n".join(get_status(run).verification_gaps)
    assert "Criteria whose cited tests exist but were not seen to run: C1." in gap_text
    assert "loads these acceptance files" in gap_text and "test_hidden.py" in gap_text
    assert "Tests, not seen to run: `test_one.T::test_name`" in render_markdown_report(run)


async def test_per_test_results_leave_nothing_unverified(environment):
    run = await environment.execute_run(ScriptedModel("one"))
    assert (run.state, get_status(run).verification_gaps) == ("delivered", [])


async def test_required_test_without_a_citation_is_reported(environment):
    run = await environment.execute_run(ScriptedModel("one"))
    for name in ("one/E2E-1", "live/test_one.py"):
        evidence = Evidence(name, True, "not run", ("one.py",), verified_by_inspection=True)
        run.review.verdicts[name] = CriterionVerdict(evidence, run.delivery.commit, "verify/one#1")
    assert get_status(run).verification_gaps == [
        "Required tests that were accepted with no passing test cited: one/E2E-1, live/test_one.py."
    ]


async def test_marked_test_cannot_be_cited_under_an_exit_status_gate(environment):
    marked_test = "    @unittest.expectedFailure\n    def test_marked(self):\n        self.fail()\n"
    environment.commit_files(PASSING_BASE_FILES | {"test_old.py": f"{build_test_source('old')}\n{marked_test}"})
    citation = {"criterion": "C1", "met": True, "reason": "x", "files": ["one.py"], "tests": ["test_marked"]}
    script = ScriptedModel(
        "one", overrides={"verify/one#1": [build_finish_call(findings=[], evidence=[citation]), None]}
    )
    await environment.execute_run(script, gate=EXIT_STATUS_GATE)
    assert (
        "test_marked, or it has a skip or expected-failure mark"
        in environment.model.get_task_requests("verify/one#1")[1].last_message
    )
