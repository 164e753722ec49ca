"""Runs the publication steps that the user requests after delivery: merge, push, pull request and issues.

Each step first checks whether its effect already exists, so a retry after a crash is idempotent.
"""

from collections.abc import AsyncIterator
from pathlib import Path
from traceback import format_exc

from msgspec.structs import replace

from shipfold.actors.delivery import forge
from shipfold.actors.delivery.base_branch_merge import merge_into_base_branch
from shipfold.actors.delivery.delivered_branch import get_branch_tip, run_gates_on_user_commit
from shipfold.actors.delivery.push import get_remote_url, push_branch
from shipfold.actors.host_config import HostSettings
from shipfold.actors.runtime.task_context import TaskContext
from shipfold.events.errors import BusUnavailableError, ClaimLostError, HaltError, InvalidInputError, ShipfoldError
from shipfold.events.results import PublicationResult
from shipfold.events.workflow import Workflow
from shipfold.projections.reports.publication import describe_publication


async def validate_publish_settings(
    host_settings: HostSettings, workflow: Workflow, repo: Path | None, base_branch: str
) -> None:
    """Raise InvalidInputError if a run with these settings would certainly fail to deploy or publish."""
    for stage in workflow.stages:
        if not stage.is_deployment or stage.when:
            continue
        destination = stage.deliver_options.destination
        if not getattr(host_settings.deploy, destination).command:
            raise InvalidInputError(
                f"the workflow {workflow.name} deploys to {destination}: set deploy.{destination}.command in "
                "your settings, and start the run with a shipfold command on this host"
            )
    settings = host_settings.ship
    steps = set(settings.steps)
    if not steps:
        return
    if repo is None:
        raise InvalidInputError("publishing requires a repository on this host: clone it, or pass --ship branch")
    if steps & {"merge", "squash"} and not (settings.target_branch or base_branch):
        raise InvalidInputError(
            "the base is not a branch: pass --set ship.into=BRANCH to merge, or else --ship branch"
        )
    try:
        if steps & {"pr", "issues"}:
            client = await forge.create_forge_client(repo, settings.remote, settings.forge)
            await client.check_access()
        elif "push" in steps:
            await get_remote_url(repo, settings.remote)
    except HaltError as error:
        raise InvalidInputError(str(error)) from error


async def publish_run(context: TaskContext) -> PublicationResult:
    """Run the steps in the setting `ship.ways`. On failure, the result has the error and the earlier steps."""
    result = PublicationResult()
    try:
        async for partial_result in _run_steps(context):
            result = partial_result
    except ClaimLostError, BusUnavailableError:
        raise
    except (ShipfoldError, OSError) as error:
        result = replace(result, error=str(error))
    except Exception:
        if context.run.state == "running":
            raise
        # A finished run cannot halt, so the result reports the exception.
        result = replace(result, error=f"shipfold has a bug; please report it:\n{format_exc()}")
    return replace(result, summary="; ".join(describe_publication(result)))


async def _run_steps(context: TaskContext) -> AsyncIterator[PublicationResult]:
    """Yield the cumulative result after each effect."""
    settings = context.host_settings.ship
    start_event = context.run.start_event
    steps = set(settings.steps)
    repo = Path(start_event.repo)
    if steps and not (start_event.host and repo.is_dir()):
        raise HaltError(f"the repository {start_event.repo} is not on this host: use `shipfold fetch`, then git")

    result = PublicationResult()
    if steps - {"issues"}:
        tip = await get_branch_tip(context, repo)
        if steps & {"merge", "squash"}:
            result = await merge_into_base_branch(context, repo, tip, squash="squash" in steps)
            result = replace(result, modified_tip=tip.modified_tip if result.merge_commit else "")
            yield result
        if steps & {"push", "pr"}:
            if tip.is_modified:
                gate_runs = await run_gates_on_user_commit(context, repo, tip.commit, "pushed")
                result = replace(result, gates=result.gates + gate_runs)
                yield result
            branch = await push_branch(context, repo, tip)
            result = replace(result, pushed_ref=f"{settings.remote}/{branch}", modified_tip=tip.modified_tip)
            yield result
            if "pr" in steps:
                result = replace(result, pull_request=await forge.open_pull_request(context, repo, branch, tip))
                yield result
    if "issues" in steps:
        async for issue_id, url in forge.file_issues(context, repo):
            result = replace(result, issues=result.issues | {issue_id: url})
            yield result
