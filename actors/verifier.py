"""The verifier role: runs the gates, verifies criteria against evidence, merges and delivers."""

from shipfold.actors.delivery.deploy import deploy_commit
from shipfold.actors.delivery.final_branch import deliver_partial_run, deliver_run
from shipfold.actors.delivery.merge_queue import merge_work_branch
from shipfold.actors.delivery.publish import publish_run
from shipfold.actors.gates.pipeline import run_check_stage
from shipfold.actors.review.judge import run_judge_stage
from shipfold.actors.runtime.task_context import TaskContext
from shipfold.events.results import TaskResult


async def execute_task(context: TaskContext) -> TaskResult:
    """Execute a task of a `judge`, `check` or `deliver` stage."""
    match context.stage.kind:
        case "judge":
            return await run_judge_stage(context)
        case "check":
            return await run_check_stage(context)
        case "deliver":
            return await _execute_delivery(context)
    raise NotImplementedError(f"the verifier cannot execute a stage of kind {context.stage.kind}")


async def _execute_delivery(context: TaskContext) -> TaskResult:
    match context.stage.deliver_options.destination:
        case "trunk":
            return await merge_work_branch(context)
        case "branch":
            return await deliver_run(context)
        case "preview" | "production":
            return await deploy_commit(context)
        case "out":
            return await publish_run(context)
        case "partial":
            return await deliver_partial_run(context)
