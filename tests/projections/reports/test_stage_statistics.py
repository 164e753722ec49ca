"""Per-stage statistics over several runs."""

from shipfold.events.value_objects import Spend
from shipfold.projections.reports.stage_statistics import accumulate_stage_statistics
from tests.support.decider import FIX_VERDICT, DeciderHarness
from tests.support.environment import PLAIN_WORKFLOW


def test_statistics_accumulate_across_runs():
    rejected_once = DeciderHarness(PLAIN_WORKFLOW.read_text()).run_until("review/a#1")
    rejected_once.finish_task("review/a#1", FIX_VERDICT, Spend(2.0))
    totals = {}
    for harness in (rejected_once, DeciderHarness(PLAIN_WORKFLOW.read_text())):
        accumulate_stage_statistics(totals, harness.run_until().run)
    statistics_by_stage = {statistics.stage: statistics for statistics in totals.values()}
    review = statistics_by_stage["review"]
    assert (review.run_count, review.task_count, review.hit_count, review.finding_count) == (2, 3, 1, 1)
    assert review.spend.usd == 2.0
    assert (review.hit_rate, statistics_by_stage["verify"].hit_rate) == (1 / 3, 0)
