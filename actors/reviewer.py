"""The reviewer role: reviews the work of other agents and reports findings."""

from shipfold.actors.review.judge import run_judge_stage
from shipfold.actors.runtime.task_context import TaskContext
from shipfold.events.results import TaskResult


async def execute_task(context: TaskContext) -> TaskResult:
    return await run_judge_stage(context)
