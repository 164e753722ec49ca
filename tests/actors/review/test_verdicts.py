"""Merging of duplicate findings and of conflicting verdicts."""

from shipfold.actors.review.verdicts import deduplicate_findings
from shipfold.events.results import JudgeResult
from shipfold.events.value_objects import Evidence, Finding
from shipfold.projections.state.findings import ReviewState
from shipfold.projections.state.identifiers import TaskId


def test_reworded_open_finding_is_deduplicated():
    original, reworded, other = (
        Finding("major", title, "It fails.", "one.py", line)
        for title, line in (("It is wrong", 1), ("It is not right", 1), ("It is slow", 2))
    )
    findings_by_id = {finding.id: finding for finding in deduplicate_findings([original], [reworded, other])}
    assert (
        findings_by_id.keys() == {original.id, other.id}
        and "It is not right" in findings_by_id[original.id].detail
    )


def test_unmet_verdict_overrides_other_judges_on_the_same_commit():
    review = ReviewState()

    def record_verdict(task, commit, met):
        review.record_judge_result(
            TaskId(task), JudgeResult("ship", commit, evidence=(Evidence("C1", met, ""),)), is_second_review=False
        )
        return review.verdicts["C1"].evidence.met

    assert not record_verdict("review/first#1", "a", False)
    assert not record_verdict("review/second#1", "a", True)
    assert record_verdict("review/second#2", "b", True)
