"""Allocation of a run's budget to concurrent tasks."""

import pytest

from shipfold.events.errors import HaltError
from shipfold.events.value_objects import Spend
from shipfold.projections.scheduler.budget import allocate_budget, is_within_allocation, release_unused_budget
from tests.support.decider import DeciderHarness, make_item
from tests.support.environment import PLAIN_WORKFLOW


def start_two_tasks(**settings):
    """Return a harness and its two open build tasks."""
    harness = DeciderHarness(PLAIN_WORKFLOW.read_text(), make_item("a"), make_item("b"), **settings)
    harness.run_until("build/b#1")
    return harness, *harness.run.open_tasks.values()


def test_concurrent_calls_cannot_exceed_budget():
    harness, first_task, second_task = start_two_tasks(budget=1.0)
    call_cost = Spend(usd=0.6)
    harness.append_event(allocate_budget(harness.run, first_task, Spend(), call_cost))
    assert is_within_allocation(first_task, call_cost)
    assert allocate_budget(harness.run, second_task, Spend(), call_cost) is None
    assert not is_within_allocation(second_task, call_cost)

    harness.append_event(release_unused_budget(first_task, Spend(usd=0.1)))
    harness.append_event(allocate_budget(harness.run, second_task, Spend(), call_cost))
    assert is_within_allocation(second_task, call_cost)


@pytest.mark.parametrize(("spent", "flag"), [(Spend(usd=0.9), "--budget"), (Spend(input_tokens=900), "tokens=")])
def test_call_above_remaining_budget_halts_with_resume_flag(spent, flag):
    harness, task, _ = start_two_tasks(budget=1.0, tokens=1000)
    with pytest.raises(HaltError) as error_info:
        allocate_budget(harness.run, task, spent, Spend(usd=0.2, input_tokens=200))
    assert flag in error_info.value.resume_flags


def test_float_rounding_at_budget_limit_halts_instead_of_waiting():
    harness = DeciderHarness(PLAIN_WORKFLOW.read_text(), budget=0.5)
    harness.finish_task("baseline#1", spend=Spend(usd=0.4))
    with pytest.raises(HaltError, match="is exhausted"):  # As floats, 0.4 + 0.1 <= 0.5 but 0.1 > 0.5 - 0.4.
        allocate_budget(harness.run, harness.run.open_tasks["plan#1"], Spend(), Spend(usd=0.1))
