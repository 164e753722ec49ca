"""The evidence report."""

import json
import re

from markdown_it import MarkdownIt
from msgspec.structs import replace

from shipfold.events.codec import encode_json
from shipfold.events.results import (
    BuildResult,
    CheckResult,
    DeliveryResult,
    GateRun,
    JudgeResult,
    PublicationResult,
)
from shipfold.events.run import ChecksChanged
from shipfold.events.value_objects import (
    CheckChange,
    Criterion,
    Decision,
    Evidence,
    Finding,
    Mutant,
    MutantResult,
    Spend,
)
from shipfold.events.workflow import PUBLISH_STAGE
from shipfold.projections.reports.markdown import build_report_data, render_markdown_report
from shipfold.projections.reports.status import get_status
from shipfold.projections.scheduler.task_requests import build_task_request
from shipfold.projections.state.fold import fold_run_events
from tests.support.decider import FIX_VERDICT, MAJOR_FINDING, DeciderHarness
from tests.support.environment import PLAIN_WORKFLOW

MARKDOWN_PARSER = MarkdownIt("commonmark").enable(["table", "strikethrough"])
PASSED_GATE = GateRun("k", "test", "pytest -q | cat", "c0ffee", "7ree", True, 0, 1.5, "o", "t", {"passed": 7})
FAILED_GATE = GateRun("k", "test", "pytest", "c", "t", False, 1, 1, "o", "t", {"failed": 1}, ("test_a::test_it",))
MET_EVIDENCE = Evidence("C1", True, "It is tested.", ("a.py",), ("test_a::test_it",))
MINOR_FINDING = Finding("minor", "A long name", "Shorten it.", "a.py", 3)


def build_delivered_run():
    """Return a delivered run with a decision, a fixed major finding and a deferred minor finding."""
    harness = DeciderHarness(PLAIN_WORKFLOW.read_text()).run_until("build/a#1")
    decision = Decision("Use UTC", "The spec names no zone.", "Local time", "One line", "None")
    build_result = BuildResult(head="h", summary="Adds a.", decisions=(decision,))
    harness.finish_task("build/a#1", build_result, Spend(1.25, 900, 100, call_count=3))
    harness.run_until("verify/a#1").finish_task("verify/a#1", JudgeResult("ship", "h", evidence=(MET_EVIDENCE,)))
    harness.finish_task("review/a#1", FIX_VERDICT).run_until("review/a#2")
    review_result = JudgeResult("ship", "h", (MINOR_FINDING,), closed_finding_ids=(MAJOR_FINDING.id,))
    harness.finish_task("review/a#2", review_result).run_until("deliver#1")
    harness.finish_task("deliver#1", DeliveryResult(harness.run.trunk_head, "feat/title", gates=(PASSED_GATE,)))
    return harness.run


def get_section(report, heading):
    return re.split(r"\n##+ ", report.partition(f"# {heading}\n")[2])[0].strip()


def get_table_rows(report, heading):
    return get_section(report, heading).splitlines()[2:]


def test_delivered_run_report_includes_evidence():
    report = render_markdown_report(build_delivered_run())
    assert "**Delivered.** 1 of 1 criteria met, 7 tests passed" in report
    assert "$1.25" in report
    assert get_section(report, "Not verified") == "Nothing."
    assert "`test_a::test_it`" in get_section(report, "Criteria")
    assert "`a.py`" in get_section(report, "Criteria")
    assert "<code>pytest -q | cat</code></td>\n<td>pass: 7 passed</td>" in MARKDOWN_PARSER.render(report)
    assert "Wrong" in get_section(report, "Fixed")
    assert "A long name" in get_section(report, "Filed for later")
    assert "Use UTC" in get_section(report, "Decided without the user")
    assert "| implementer | 3 | 900 | 0 | 100 | $1.25 |" in report


def test_report_data_uses_documented_json_keys():
    data = json.loads(encode_json(build_report_data(build_delivered_run())))
    fixed_finding = data["findings"][0]
    assert list(fixed_finding) == ["finding", "step", "commit", "fate", "closed_by"]
    assert (fixed_finding["fate"], fixed_finding["closed_by"]) == ("fixed", "review/a#2")
    assert (data["criteria"][0]["standing"], data["criteria"][0]["task"]) == ("met", "verify/a#1")


def test_halted_run_report_lists_unverified_criteria_and_failed_gate():
    failed_check = CheckResult(False, "c", (FAILED_GATE,), summary="tests failed")
    report = render_markdown_report(DeciderHarness(PLAIN_WORKFLOW.read_text()).run_until(gate=failed_check).run)
    assert "**Halted.** 0 of 1 criteria met" in report
    gaps = get_section(report, "Not verified")
    assert "not judged: C1" in gaps
    assert "The test gate failed: test_a::test_it" in gaps


def test_surviving_mutant_and_unjudged_check_change_are_verification_gaps():
    killed = MutantResult(Mutant("a.py", "<", "<=", "The limit is off by one"), "killed", ("test_a::test_it",))
    survived = MutantResult(Mutant("b.py", "+", "-", "Refunds are added"), "survived")
    allowed = CheckChange("test_a.py", "a test is removed", "The spec drops it.", "plan", "trunk")
    unjudged = CheckChange("pytest.ini", "it is edited", "A new marker.", "implementer", "trunk")
    harness = DeciderHarness(PLAIN_WORKFLOW.read_text()).run_until("verify/a#1")
    harness.append_event(ChecksChanged("gate/a#1", (allowed, unjudged)))
    judge_result = JudgeResult("ship", "h", mutant_results=(killed, survived), allowed_change_ids=(allowed.id,))
    harness.finish_task("verify/a#1", judge_result)

    report = render_markdown_report(harness.run)
    assert get_table_rows(report, "Mutants") == [
        "| The limit is off by one | `a.py` | killed | `test_a::test_it` |",
        "| Refunds are added | `b.py` | survived |  |",
    ]
    assert get_table_rows(report, "Changes to tests and their configuration") == [
        "| `test_a.py` | a test is removed | The spec drops it. | `verify/a#1` |",
        "| `pytest.ini` | it is edited | A new marker. | **nobody** |",
    ]
    check_changes = build_report_data(harness.run)["check_changes"]
    assert [change["allowed_by"] for change in check_changes] == ["verify/a#1", None]
    assert list(check_changes[0]) == ["path", "what", "why", "by", "lane", "allowed_by"]
    gaps = get_section(report, "Not verified")
    assert "Refunds are added" in gaps and "pytest.ini" in gaps
    assert "off by one" not in gaps and "test_a.py" not in gaps


def test_scenario_lists_only_matching_artifacts():
    gate_run = replace(PASSED_GATE, artifacts={"S1.txt": "blob", "S10.txt": "other"})
    judge_result = JudgeResult("ship", "h", evidence=(replace(MET_EVIDENCE, criterion="S1"),))
    harness = DeciderHarness(PLAIN_WORKFLOW.read_text())
    harness.run_until(verify=judge_result, deliver=DeliveryResult("h", "b", gates=(gate_run,)))
    start_event, *later_events = harness.events
    scenarios = (Criterion("S1", "A user pays."), Criterion("S2", "A user leaves."))
    start_event = replace(start_event, spec=replace(start_event.spec, scenarios=scenarios))
    report = render_markdown_report(fold_run_events([start_event, *later_events]))
    assert get_table_rows(report, "Scenario evidence") == [
        "| S1 | met | output `S1.txt`, test `test_a::test_it`, file `a.py` |",
        "| S2 | **not verified** |  |",
    ]


def test_repeated_publications_accumulate():
    harness = DeciderHarness(PLAIN_WORKFLOW.read_text()).run_until()

    def publish_and_render(**fields):
        request = build_task_request(harness.run, PUBLISH_STAGE, ())
        harness.append_event(request).finish_task(request.task_id, PublicationResult(**fields))
        return render_markdown_report(harness.run)

    report = publish_and_render(
        auto_merge_blockers=("a finding is open",), pushed_ref="origin/feat", error="gh is not logged in"
    )
    assert "Not merged: a finding is open" in report
    assert "Not shipped: gh is not logged in" in report
    publish_and_render(pull_request="https://example.com/pull/1", issues={"F-1": "https://example.com/issues/2"})
    report = publish_and_render(merge_commit="abc", target_branch="main")
    for expected in ("Merged into `main` as `abc`", "Pushed to `origin/feat`", "/pull/1`", "/issues/2`"):
        assert expected in report
    assert "Not merged" not in report and "Not shipped" not in report
    summary = get_status(harness.run).publication.summary
    assert summary.startswith("merged into main as abc; pushed to origin/feat; pull request")


def test_truncated_report_fits_limit_and_names_full_command():
    report = render_markdown_report(build_delivered_run(), max_characters=500, include_title=False)
    assert len(report) <= 500
    assert report.startswith("**Delivered.**")
    assert "shipfold report r" in report
