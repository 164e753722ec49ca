"""The implementer role: an agent edits files, and shipfold validates and commits them."""

from contextlib import nullcontext
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Annotated

from msgspec import Meta, Struct, field

from shipfold.actors.agent.implementer_prompt import collect_implementer_variables
from shipfold.actors.agent.loop import FinishTool, run_agent
from shipfold.actors.agent.tools.base import Tool
from shipfold.actors.analysis import file_types
from shipfold.actors.browser.app_server import locate_app
from shipfold.actors.browser.chromium import find_chromium
from shipfold.actors.browser.tools import open_browser_session
from shipfold.actors.delivery.commit_messages import check_commit_message
from shipfold.actors.gates.encoding_loss import find_encoding_loss
from shipfold.actors.gates.test_first import validate_test_first
from shipfold.actors.git.filter_validation import find_filter_violations
from shipfold.actors.project_docs.knowledge_base import validate_knowledge_changes
from shipfold.actors.project_docs.qa_scenarios import validate_scenario_coverage
from shipfold.actors.runtime.task_context import TaskContext
from shipfold.actors.workspace.workspace import Workspace
from shipfold.events.results import BuildResult, TaskResult
from shipfold.events.value_objects import Decision

_EXECUTABLE_SIGNATURES = (b"\x7fELF", b"\xcf\xfa\xed\xfe")  # ELF and Mach-O.
_MAX_MESSAGE_REJECTIONS = 3  # Per task. A hook that cannot run in the sandbox rejects every message.


class BuildReport(Struct, frozen=True):
    """Call this when the work is complete and its tests pass. shipfold then commits it and runs the gates."""

    summary: Annotated[str, Meta(description="What changed and why, for the body of the commit message.")]
    subject: Annotated[str, Meta(description="The commit's subject line, in the project's convention.")] = ""
    notes: Annotated[str, Meta(description="Information for an agent that has to repair this work.")] = ""
    memory: Annotated[str, Meta(description="Facts about this project that later tasks will need.")] = ""
    decisions: tuple[Decision, ...] = ()
    declared_check_changes: Annotated[
        tuple[str, ...],
        Meta(description="Tests or test config that the spec made you change, skip or remove, as 'path: reason'."),
    ] = field(default=(), name="changes_checks")


async def execute_task(context: TaskContext) -> TaskResult:
    """Run the agent of a `build` stage."""
    uses_browser = _can_use_browser(context)
    prompt_variables = await collect_implementer_variables(context) | {"browser": uses_browser}
    async with open_browser_session(context.host_settings, context.bus.blobs) as browser:

        def build_browser_tools(workspace: Workspace) -> list[Tool]:
            if not uses_browser:
                return []
            return browser.build_tools(lambda _: nullcontext(locate_app(workspace, context.ports[0])))

        return await run_agent(
            context,
            FinishTool(BuildReport, partial(_commit_changes, context, [])),
            prompt_variables=prompt_variables,
            build_extra_tools=build_browser_tools,
        )


def _can_use_browser(context: TaskContext) -> bool:
    """Return whether the work has a web UI, and this host has a browser in which to open it."""
    has_web_ui = "screen" in context.item.tags if context.item else bool(context.run.gates.serve)
    return has_web_ui and bool(find_chromium(context.host_settings.chromium))


async def _commit_changes(
    context: TaskContext, hook_errors: list[str], report: BuildReport
) -> BuildResult | list[str]:
    """Commit the agent's latest snapshot and return the result, or return the errors that the agent must fix.

    `hook_errors` accumulates the errors of the commit-msg hook during the task.
    """
    request = context.request
    start_event = context.run.start_event
    snapshot = context.transcript.snapshot or request.head
    changed_paths = await context.store.list_changed_paths(request.head, snapshot)
    if not changed_paths and request.head == request.base:
        return ["No file has changed. Implement the task, or call `blocked` with the reason why you cannot."]
    if errors := await _validate_changes(context, snapshot, changed_paths):
        return errors
    if conflicts := await context.reserve_paths(changed_paths):
        return [
            f"{path} is reserved by {holder}, which is being built concurrently. Revert your change to it."
            for path, holder in conflicts.items()
        ]

    commit = ""
    subject = " ".join(report.subject.split())
    if changed_paths:
        title = context.item.title if context.item else start_event.spec.title
        tree_id = await context.store.get_tree_id(snapshot)
        message = f"{subject or title}\n\n{report.summary}"
        if len(hook_errors) < _MAX_MESSAGE_REJECTIONS and (error := await check_commit_message(context, message)):
            hook_errors.append(error)
            return [
                f"The project's commit-msg hook rejected the message. Correct `subject` or `summary`.\n{error}"
            ]
        commit = await context.store.create_commit(tree_id, request.head, message, start_event.author)
    return BuildResult(
        report.notes,
        report.memory,
        report.declared_check_changes,
        subject=subject,
        summary=report.summary,
        head=commit,
        decisions=report.decisions,
    )


async def _validate_changes(context: TaskContext, snapshot: str, changed_paths: list[str]) -> list[str]:
    """Return the errors of the first check that `snapshot` fails."""
    errors = await validate_knowledge_changes(context.store, context.run, context.stage, snapshot, changed_paths)
    errors += await validate_scenario_coverage(
        context.store, context.run, context.item, context.request.base, snapshot
    )
    return (
        errors
        or await validate_test_first(context, snapshot, changed_paths)
        or await _find_new_executables(context, snapshot, changed_paths)
        or await find_encoding_loss(context.store, context.request.head, snapshot)
        or await _validate_git_filters(context, snapshot)
    )


async def _validate_git_filters(context: TaskContext, snapshot: str) -> list[str]:
    """Return the filter violations that delivery would reject, while the agent can still revert them.

    Only the repository's host has the filter configuration.
    """
    start_event = context.run.start_event
    repository = Path(start_event.repo)
    if start_event.host != context.host.id or not repository.is_dir():
        return []
    return await find_filter_violations(repository, context.store, start_event.base, snapshot)


async def _find_new_executables(context: TaskContext, snapshot: str, changed_paths: list[str]) -> list[str]:
    """Return an error for each new binary without a suffix. `go build` creates one, and few projects ignore it."""
    planned_paths = context.item.paths if context.item else ()
    errors = []
    for path in changed_paths:
        if PurePosixPath(path).suffix or file_types.is_test(path) or path in planned_paths:
            continue
        data = await context.store.read_file(snapshot, path) or b""
        if not data.startswith(_EXECUTABLE_SIGNATURES):
            continue
        if await context.store.read_file(context.request.base, path) is None:
            errors.append(f"{path} is a compiled program, and would be committed. Remove it.")
    return errors
