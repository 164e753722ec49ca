"""Delivers a run as a branch. The gates and the judge check the final tree here, whatever the workflow did."""

from pathlib import Path

from msgspec.structs import replace

from shipfold.actors.analysis.text_file import TextFile
from shipfold.actors.delivery.commit_messages import find_message_editor
from shipfold.actors.gates.pipeline import check_commit
from shipfold.actors.git import export, repository
from shipfold.actors.git.branch_names import format_branch_name, validate_branch_template
from shipfold.actors.git.signing import MessageEditor
from shipfold.actors.review.citations import list_unobserved_tests
from shipfold.actors.review.judge import run_judge
from shipfold.actors.review.review_scope import build_final_scope
from shipfold.actors.runtime.task_context import TaskContext
from shipfold.actors.workspace.workspace import open_workspace
from shipfold.events.errors import HaltError, InvalidInputError
from shipfold.events.journal import EffectCompleted, EffectIntended
from shipfold.events.results import BlockedResult, CheckResult, DeliveryResult, JudgeResult
from shipfold.projections.reports.autonomy import DECISION_LOG_PATH, extend_decision_log


async def deliver_run(context: TaskContext) -> DeliveryResult | CheckResult | JudgeResult | BlockedResult:
    """Verify the requested commit and create its branch, or return the result of the check that fails.

    Raise HaltError if the run has no changes or no criteria, or if the judge returns no verdict.
    """
    run = context.run
    base = run.start_event.base
    commit = context.request.head
    has_accepted_issues = run.has_accepted_issues(())
    try:
        await validate_branch_template(run.settings.branch, run.start_event)  # `resume` may have changed it.
    except InvalidInputError as error:
        raise HaltError(str(error)) from error
    if not await context.store.list_changed_paths(base, commit):
        raise HaltError("the run changed nothing, so there is nothing to deliver")
    # These commits precede the final gate, so that the gated commit is the delivered one.
    if run.settings.autonomous:
        commit = await _commit_decision_log(context, commit)
    if run.start_event.host:
        commit = await _apply_lossy_filters(context, commit)
    check_result = await check_commit(context, base, commit)
    if not (check_result.passed or has_accepted_issues):
        return check_result
    if not run.criteria:
        raise HaltError("the run has no criteria, so its result cannot be verified")

    judge_result = None
    scope = await build_final_scope(context.store, context.bus.blobs, context.run, commit)
    if scope.has_pending_items and not has_accepted_issues:
        result = await run_judge(context, scope)
        if isinstance(result, BlockedResult):
            raise HaltError(f"the verifier returned no verdict on the final tree: {result.summary}")
        if result.verdict != "ship":
            return result
        judge_result = result
    delivery = await _create_branch(context, run.settings.branch, commit, await find_message_editor(context))
    unobserved_tests = await list_unobserved_tests(
        context.store, context.bus.blobs, context.run, commit, judge_result.evidence if judge_result else ()
    )
    return replace(
        delivery,
        gates=check_result.gates,
        judge_result=judge_result,
        unobserved_tests=unobserved_tests,
        head=commit,
        summary=check_result.summary,
    )


async def deliver_partial_run(context: TaskContext) -> DeliveryResult:
    """Create a `partial/` branch at the requested commit, without verifying it."""
    delivery = await _create_branch(context, "partial/{slug}", context.request.head)
    return replace(delivery, summary="the part that was merged")


async def _commit_decision_log(context: TaskContext, commit: str) -> str:
    """Return a child of `commit` whose decision log has the run's decisions, or `commit` if there are none."""
    content = await context.store.read_file(commit, DECISION_LOG_PATH) or b""
    log_file = TextFile.decode(DECISION_LOG_PATH, content)
    new_text = extend_decision_log(context.run, log_file.normalized_text)
    if new_text == log_file.normalized_text:
        return commit
    # The journal records the commit, so that a worker that resumes the task delivers the same one.
    if DECISION_LOG_PATH not in context.transcript.completed_effects:
        async with open_workspace(context, commit) as workspace:
            workspace.write_file(DECISION_LOG_PATH, log_file.encode_document(new_text))
            await workspace.run_git("add", "--force", "--all", "--", DECISION_LOG_PATH)
            tree_id = await workspace.write_tree()
        author = context.run.start_event.author
        new_commit = await context.store.create_commit(tree_id, commit, "Log the decisions taken", author)
        await context.append_journal_event(EffectCompleted(DECISION_LOG_PATH, new_commit))
    return context.transcript.completed_effects[DECISION_LOG_PATH]


async def _apply_lossy_filters(context: TaskContext, commit: str) -> str:
    """Return a commit with the files that a checkout of the branch will have, for the final gate to test."""
    start_event = context.run.start_event
    store = context.store
    if "filter" not in context.transcript.completed_effects:
        tree_id = await export.compute_checkout_tree(Path(start_event.repo), store, start_event.base, commit)
        if tree_id == await store.get_tree_id(commit):
            return commit
        new_commit = await store.create_commit(tree_id, commit, "Apply filters", start_event.author)
        await context.append_journal_event(EffectCompleted("filter", new_commit))
    return context.transcript.completed_effects["filter"]


async def _create_branch(
    context: TaskContext, name_template: str, commit: str, edit_messages: MessageEditor | None = None
) -> DeliveryResult:
    """Add a branch at `commit` to the user's repository. For a remote one, `shipfold fetch` does that instead."""
    run = context.run
    branch = format_branch_name(name_template, run.start_event)
    if not run.start_event.host:
        return DeliveryResult(commit, branch)
    if "branch" not in context.transcript.completed_effects:
        repo = Path(run.start_event.repo)
        await context.append_journal_event(EffectIntended("branch", branch))
        # The journal records the exported commit, because a filter's or hook's output may differ on a second call.
        branch_commit = context.transcript.completed_effects.get("export")
        if not branch_commit:
            branch_commit = await export.export_run(
                repo, context.store, run.start_event.base, commit, edit_messages
            )
            if branch_commit != commit:
                await context.append_journal_event(EffectCompleted("export", branch_commit))
        branch = await repository.add_branch(repo, branch_commit, branch)
        for delivery in (run.partial_delivery, run.delivery):  # The new branch supersedes these.
            if delivery and delivery.branch != branch:
                await repository.delete_unmodified_branch(repo, delivery.branch, delivery.branch_commit)
        await context.append_journal_event(EffectCompleted("branch", branch))
    effects = context.transcript.completed_effects
    return DeliveryResult(commit, effects["branch"], filtered_commit=effects.get("export", ""))
