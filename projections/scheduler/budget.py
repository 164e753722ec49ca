"""Allocates a run's budget to its tasks, so that concurrent model calls cannot exceed it."""

from shipfold.events.errors import HaltError
from shipfold.events.run import BudgetAllocated
from shipfold.events.value_objects import Spend
from shipfold.projections.state.run import RunState, TaskState

# Each allocation adds this fraction of an equal share of the unallocated budget, so most calls need no event.
ALLOCATIONS_PER_SHARE = 8


def is_within_allocation(task: TaskState, total: Spend) -> bool:
    return total.usd <= task.allocated_usd and total.tokens <= task.allocated_tokens


def release_unused_budget(task: TaskState, spent: Spend) -> BudgetAllocated | None:
    """Return the event that reduces the allocation of `task` to `spent`, or None if that changes nothing."""
    if task.allocated_usd == spent.usd and task.allocated_tokens == spent.tokens and task.spend == spent:
        return None
    return BudgetAllocated(task.id, spent.usd, spent.tokens, spent)


def allocate_budget(run: RunState, task: TaskState, spent: Spend, call_cost: Spend) -> BudgetAllocated | None:
    """Return the allocation change that `task` needs for a call of at most `call_cost`, or None.

    If the budget is allocated to other tasks, `task` releases its unused part, and the caller must wait for the
    others to release theirs. Raises HaltError if the call would exceed the budget even then.
    """
    total = spent + call_cost
    if is_within_allocation(task, total):
        return None
    settings = run.settings
    other_tasks = [other for other in run.open_tasks.values() if other is not task]
    remaining_usd = settings.budget - run.finished_task_spend.usd
    remaining_tokens = settings.tokens - run.finished_task_spend.tokens
    available_usd = remaining_usd - sum(other.allocated_usd for other in other_tasks)
    available_tokens = remaining_tokens - sum(other.allocated_tokens for other in other_tasks)
    if total.usd <= available_usd and total.tokens <= available_tokens:
        divisor = ALLOCATIONS_PER_SHARE * settings.jobs
        allocated_usd = total.usd + (available_usd - total.usd) / divisor
        allocated_tokens = total.tokens + (available_tokens - total.tokens) // divisor
        return BudgetAllocated(task.id, allocated_usd, allocated_tokens, spent)

    run_spend = sum((other.spend for other in other_tasks), run.finished_task_spend + spent)
    # This equals `available_usd` after the other tasks release their unused budget. With another order of float
    # operations, rounding could make the task wait indefinitely.
    if total.usd > remaining_usd - sum(other.spend.usd for other in other_tasks):
        suggested_budget = max(settings.budget * 2, round(run_spend.usd + call_cost.usd * 4 + 1))
        raise HaltError(
            f"the budget of ${settings.budget:g} is exhausted: ${run_spend.usd:.2f} is spent, "
            f"and the next call could cost ${call_cost.usd:.2f}",
            f"--budget {suggested_budget:g}",
        )
    if run_spend.tokens + call_cost.tokens > settings.tokens:
        suggested_tokens = max(settings.tokens * 2, run_spend.tokens + call_cost.tokens * 4)
        raise HaltError(
            f"the budget of {settings.tokens:,} tokens is exhausted: {run_spend.tokens:,} are spent, "
            f"and the next call could use {call_cost.tokens:,}",
            f"--set tokens={suggested_tokens}",
        )
    return release_unused_budget(task, spent)
