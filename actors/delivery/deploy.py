"""Runs the user's deploy command in the sandbox with its credentials, then checks that the URL responds."""

import os
import re
import urllib.error
import urllib.request
from dataclasses import replace
from http.client import HTTPException
from pathlib import Path

import anyio

from shipfold.actors.delivery.delivered_branch import find_modified_tip
from shipfold.actors.delivery.deploy_scripts import request_script_approval
from shipfold.actors.delivery_config import DeployTarget
from shipfold.actors.gates.gate_results import format_gate_failure
from shipfold.actors.gates.runner import open_gate_runner
from shipfold.actors.runtime.task_context import TaskContext
from shipfold.actors.sandbox.command import CommandResult, truncate_middle
from shipfold.actors.secrets.detection import Secret
from shipfold.actors.secrets.redactor import Redactor, build_patterns
from shipfold.actors.workspace.workspace import Workspace
from shipfold.events.errors import HaltError
from shipfold.events.journal import EffectCompleted, EffectIntended
from shipfold.events.results import AnswerResult, BlockedResult, CheckResult, DeliveryResult, GateRun
from shipfold.events.value_objects import Question
from shipfold.projections.state.identifiers import build_task_id
from shipfold.projections.state.run import RunState, TaskState

_COMPLETED_ANSWER = "done"
_RETRY_ANSWER = "again"
_PRINTED_URL = re.compile(r"https?://[^\s\"'<>\x1b]*[^\s\"'<>\x1b.,;)\]]")
_REQUEST_TIMEOUT_SECONDS = 10
_INITIAL_RETRY_DELAY_SECONDS = 0.1
_MAX_RETRY_DELAY_SECONDS = 5
_MAX_OUTPUT_CHARACTERS = 8000


async def deploy_commit(context: TaskContext) -> DeliveryResult | CheckResult | BlockedResult:
    """Deploy the requested commit at most once, and wait until its URL responds.

    Return a CheckResult on failure, and a BlockedResult if the user must answer a question first. Raise HaltError
    if the settings lack a command or a URL.
    """
    destination = context.stage.deliver_options.destination
    commit = context.request.head
    target: DeployTarget = getattr(context.host_settings.deploy, destination)
    if not target.command:
        raise HaltError(f"no command deploys to {destination}", f'--set deploy.{destination}.command="COMMAND"')
    if "deploy" not in context.transcript.completed_effects:
        result = await _run_deployment(context, destination, target)
        if not isinstance(result, str):
            return result
        await context.append_journal_event(EffectCompleted("deploy", result))
    url = target.url or context.transcript.completed_effects["deploy"]
    if not url:
        raise HaltError(
            f"the deploy to {destination} printed no URL to check", f"--set deploy.{destination}.url=URL"
        )
    if error_message := await _wait_for_url(url, target.url_timeout_seconds):
        summary = f"Deployed to {destination}, but {url} {error_message}."
        return CheckResult(False, commit, passed_gate_count=2, failure_count=1, summary=summary)
    return DeliveryResult(commit, url=url, summary=f"{url} responds")


async def _run_deployment(
    context: TaskContext, destination: str, target: DeployTarget
) -> str | CheckResult | BlockedResult:
    """Build and deploy the requested commit. On success, return the last URL in the output, or "" if none."""
    run = context.run
    commit = context.request.head
    was_interrupted = "deploy" in context.transcript.intended_effects
    if _is_completion_confirmed(run, context.task):
        return ""
    if was_interrupted and not target.status_command:
        return _build_status_question(commit, destination)
    if not was_interrupted:
        await _check_branch_unmodified(run, commit)
    if missing_names := [name for name in target.env if name not in os.environ]:
        raise HaltError(
            f"the deploy to {destination} needs {', '.join(missing_names)}: set that in this shell, and resume"
        )
    if approval_request := await request_script_approval(context.store, run, context.task.step, commit, target):
        return approval_request

    variables = _build_deploy_variables(run, commit, destination)
    async with open_gate_runner(context, commit) as runner:
        # The project's setup and build run first, and without the credentials.
        workspace = await runner.prepare_workspace()
        if isinstance(workspace, GateRun):
            return await _build_gate_failure(context, workspace)
        for command in run.gates.build:
            gate_run = await runner.run_gate("build", command)
            if not gate_run.passed:
                return await _build_gate_failure(context, gate_run)
        if was_interrupted:
            status_result = await _run_with_credentials(workspace, target, target.status_command, variables)
            if status_result.exit_status == 0:
                return _find_last_url(status_result.output)
            if status_result.exit_status != 1:
                return _build_status_question(commit, destination)
        await context.append_journal_event(EffectIntended("deploy", commit))
        result = await _run_with_credentials(workspace, target, target.command, variables)
        if result.exit_status == 0:
            return _find_last_url(result.output)
    output = truncate_middle(result.output, _MAX_OUTPUT_CHARACTERS)
    summary = f"The deploy to {destination} failed ({result.exit_description}).\n{output}"
    return CheckResult(False, commit, passed_gate_count=1, failure_count=1, summary=summary)


async def _build_gate_failure(context: TaskContext, gate_run: GateRun) -> CheckResult:
    summary = await format_gate_failure(context.bus.blobs, gate_run)
    return CheckResult(False, context.request.head, (gate_run,), failure_count=1, summary=summary)


async def _check_branch_unmodified(run: RunState, commit: str) -> None:
    """Raise HaltError if `commit` is the delivered commit and the user has since changed its branch."""
    repo = Path(run.start_event.repo)
    if not (run.delivery and run.delivery.commit == commit and run.start_event.host and repo.is_dir()):
        return
    if tip := await find_modified_tip(repo, run.delivery):
        raise HaltError(
            f"{run.delivery.branch} has changed since delivery, to {tip[:10]}, and the deploy would omit those "
            f"changes. Start a run with `--base {run.delivery.branch}` to verify and deploy them, or reset the "
            f"branch to {run.delivery.branch_commit[:10]} and resume"
        )


def _build_deploy_variables(run: RunState, commit: str, destination: str) -> dict[str, str]:
    """Return the `SHIPFOLD_*` variables. The delivered commit has the id that it has in the user's repository."""
    if run.delivery and run.delivery.commit == commit:
        commit = run.delivery.branch_commit
    return {"SHIPFOLD_RUN": run.id, "SHIPFOLD_COMMIT": commit, "SHIPFOLD_TARGET": destination}


async def _run_with_credentials(
    workspace: Workspace, target: DeployTarget, command: str, variables: dict[str, str]
) -> CommandResult:
    """Run `command` with `variables` and the credentials of `target`, and redact those from its output."""
    credentials = {name: os.environ[name] for name in target.env}
    read_paths = [Path(path).expanduser() for path in target.read_paths]
    write_paths = [Path(path).expanduser() for path in target.write_paths]
    result = await workspace.run_privileged_command(
        command, target.timeout_seconds, credentials | variables, read_paths, write_paths
    )
    # Every variable of `target.env` is a credential here, whatever its name and length.
    secrets = [Secret(name, value) for name, value in credentials.items()]
    redactor = Redactor(pattern for secret in secrets for pattern in build_patterns(secret, min_length=1))
    return replace(result, output=redactor.redact_text(result.output, is_incomplete=result.exit_status is None))


def _find_last_url(output: str) -> str:
    urls: list[str] = _PRINTED_URL.findall(output)
    return urls[-1] if urls else ""


def _is_completion_confirmed(run: RunState, task: TaskState) -> bool:
    """Return whether the user answered, in the previous round of `task`, that the deploy is complete."""
    previous_task = run.tasks.get(build_task_id(task.step, task.round - 1))
    if previous_task is None or not isinstance(previous_task.result, AnswerResult):
        return False
    return previous_task.result.answers == (_COMPLETED_ANSWER,)


def _build_status_question(commit: str, destination: str) -> BlockedResult:
    """Return a result that asks the user whether an interrupted deploy succeeded."""
    summary = (
        f"The deploy of {commit[:10]} to {destination} was interrupted, and may or may not have succeeded. "
        "Check the target."
    )
    question = Question("Is the deploy done, or should it run again?", (_COMPLETED_ANSWER, _RETRY_ANSWER))
    return BlockedResult(summary=summary, questions=(question,))


async def _wait_for_url(url: str, timeout_seconds: float) -> str:
    """Poll `url` with exponential backoff. Return "" once it responds, or the last error at the timeout."""
    deadline = anyio.current_time() + timeout_seconds
    delay_seconds = _INITIAL_RETRY_DELAY_SECONDS
    while error_message := await anyio.to_thread.run_sync(_probe_url, url, abandon_on_cancel=True):
        if anyio.current_time() + delay_seconds > deadline:
            break
        await anyio.sleep(delay_seconds)
        delay_seconds = min(delay_seconds * 2, _MAX_RETRY_DELAY_SECONDS)
    return error_message


def _probe_url(url: str) -> str:
    """Send one GET request to `url`. Return "" on success, and a description of the error otherwise."""
    try:
        with urllib.request.urlopen(url, timeout=_REQUEST_TIMEOUT_SECONDS):
            return ""
    except urllib.error.HTTPError as error:
        return f"responds with status {error.code}"
    except (OSError, HTTPException, ValueError) as error:
        return f"does not respond ({getattr(error, 'reason', error)})"
