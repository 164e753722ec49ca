"""The evidence report, which gives a reviewer the information needed to approve or reject the work."""

from collections.abc import Callable, Iterable

from shipfold.events.results import AnswerResult, BuildResult, GateRun, JudgeResult, PublicationResult
from shipfold.events.run import UserInputRequested
from shipfold.events.value_objects import Decision, Spend
from shipfold.projections.formatting import format_count, format_duration
from shipfold.projections.markup import (
    escape_markdown,
    format_bullet_list,
    format_code_block,
    format_inline_code,
    format_prose,
    format_table,
)
from shipfold.projections.reports import evidence
from shipfold.projections.reports.deferred_issues import list_deferred_issues
from shipfold.projections.reports.evidence import CriterionResult
from shipfold.projections.reports.evidence_manifest import build_evidence_manifest
from shipfold.projections.reports.publication import combine_publications
from shipfold.projections.state.findings import FindingRecord, FindingStatus
from shipfold.projections.state.run import RunState

FINDING_STATUS_HEADINGS: dict[FindingStatus, str] = {
    "open": "Open",
    "accepted": "Accepted unfixed by the user",
    "filed": "Filed for later",
    "fixed": "Fixed",
    "dismissed": "Dismissed by a second judge",
}
type ScreenshotFormatter = Callable[[str], str]  # Converts a blob name to Markdown.


def _format_short_hash(digest: str) -> str:
    return format_inline_code(digest[:10])


def render_markdown_report(
    run: RunState,
    *,
    max_characters: int | None = None,
    include_title: bool = True,
    format_screenshot: ScreenshotFormatter = _format_short_hash,
) -> str:
    """Return the report as Markdown. Sections are in order of importance, so truncation removes only details."""
    gaps = map(escape_markdown, evidence.list_verification_gaps(run))
    criterion_results = evidence.list_criterion_results(run)
    sections = {
        "Not verified": format_bullet_list(gaps) or "Nothing.",
        "Changes": _format_changes(run),
        "Gates": _format_gates(run),
        "Criteria": "\n".join(_format_criterion(run, result, format_screenshot) for result in criterion_results),
        "Scenario evidence": _format_scenarios(run),
        "Mutants": _format_mutants(run),
        "Changes to tests and their configuration": _format_check_changes(run),
        "Findings": _format_findings(run),
        "Other verdicts": _format_judge_choices(run),
        "Decided without the user": "\n".join(map(_format_decision, run.decisions)),
        "User input": _format_user_input(run),
        "Time and cost": _format_time_and_cost(run),
    }
    blocks = [f"# {escape_markdown(run.start_event.spec.title)}"] if include_title else []
    blocks.append(_format_summary(run))
    blocks += [f"## {heading}\n\n{body}" for heading, body in sections.items() if body]
    report = "\n\n".join(blocks) + "\n"
    if max_characters is None or len(report) <= max_characters:
        return report
    command = format_inline_code(f"shipfold report {run.id}")
    notice = f"\n\nThis report is truncated. {command} prints all of it.\n"
    return report[: max_characters - len(notice)].rpartition("\n")[0] + notice


def build_report_data(run: RunState) -> dict[str, object]:
    """Return the content of the report for `--json`. All keys are part of the documented output."""
    review = run.review
    check_changes = []
    for change_id, change in review.check_changes.items():
        allowed_by = review.allowed_changes.get(change_id)
        check_changes.append(
            {
                "path": change.path,
                "what": change.description,
                "why": change.reason,
                "by": change.declared_by,
                "lane": change.work_branch,
                "allowed_by": str(allowed_by) if allowed_by else None,
            }
        )
    findings = [
        {
            "finding": record.finding,
            "step": str(record.step),
            "commit": record.commit,
            "fate": record.status,
            "closed_by": str(record.closed_by),
        }
        for record in review.findings.values()
    ]
    return {
        "run": run.id,
        "state": run.state,
        "not_verified": evidence.list_verification_gaps(run),
        "gates": evidence.get_final_gate_runs(run),
        "criteria": evidence.list_criterion_results(run),
        "scenarios": build_evidence_manifest(run),
        "mutants": list(review.mutant_results.values()),
        "check_changes": check_changes,
        "findings": findings,
        "filed": list_deferred_issues(run),
        "decisions": run.decisions,
        "shipped": combine_publications(run),
        "seconds": run.get_elapsed_seconds(run.update_time),
        "spend": run.spend,
        "roles": evidence.sum_spend_by_role(run),
        "models": evidence.sum_spend_by_model(run),
    }


def describe_modified_tip(commit: str) -> str:
    """Return the notice that the user changed the branch to `commit` after delivery."""
    return (
        f"The branch was changed after delivery, to {_format_short_hash(commit)}. "
        "The gates pass with those changes. The criteria were judged on the delivered commit."
    )


def _format_summary(run: RunState) -> str:
    """Return the opening paragraphs: outcome, commits, publication and stop reason."""
    paragraphs = [_format_outcome(run), _format_commit_range(run)]
    if run.deployment_url:
        paragraphs.append(f"Deployed at {format_inline_code(run.deployment_url)}.")
    if publication := combine_publications(run):
        paragraphs += _format_publication(publication)
    if run.stop_event and run.stop_event.reason:
        paragraphs.append(format_code_block(run.stop_event.reason))
    return "\n\n".join(paragraphs)


def _format_outcome(run: RunState) -> str:
    state = run.state.capitalize()
    if run.delivery and run.state == "running":  # The report for a pull request is rendered before the run stops.
        state = "Unverified" if run.accepted_issues else "Verified"
    criterion_results = evidence.list_criterion_results(run)
    met_count = sum(result.status == "met" for result in criterion_results)
    metrics = [f"{met_count} of {len(criterion_results)} criteria met"]
    passed_test_count = evidence.count_passed_tests(evidence.get_final_gate_runs(run))
    if run.delivery and passed_test_count:
        metrics.append(f"{format_count(passed_test_count, 'test')} passed")
    metrics += [format_duration(run.get_elapsed_seconds(run.update_time)), run.spend.formatted_cost]
    return f"**{state}.** {', '.join(metrics)}."


def _format_commit_range(run: RunState) -> str:
    workflow_name = format_inline_code(run.start_event.workflow.name)
    base = _format_short_hash(run.start_event.base)
    text = f"Run {format_inline_code(run.id)} of the {workflow_name} workflow, from {base}"
    if delivery := run.delivery or run.partial_delivery:
        text += f" to {_format_short_hash(delivery.branch_commit)}"
        if delivery.branch:
            text += f" on {format_inline_code(delivery.branch)}"
    return f"{text}."


def _format_publication(publication: PublicationResult) -> list[str]:
    lines = []
    if publication.merge_commit:
        target_branch = format_inline_code(publication.target_branch)
        lines.append(f"Merged into {target_branch} as {_format_short_hash(publication.merge_commit)}.")
    if publication.pushed_ref:
        lines.append(f"Pushed to {format_inline_code(publication.pushed_ref)}.")
    if publication.issues:
        lines.append(f"Issues filed: {_format_code_list(publication.issues.values())}.")
    if publication.pull_request:
        lines.append(f"Pull request: {format_inline_code(publication.pull_request)}.")
    if publication.modified_tip:
        lines.append(describe_modified_tip(publication.modified_tip))
    lines += [f"Not merged: {escape_markdown(blocker)}" for blocker in publication.auto_merge_blockers]
    if publication.error:
        lines.append(f"Not shipped: {escape_markdown(publication.error)}")
    return lines


def _format_code_list(values: Iterable[str]) -> str:
    return ", ".join(map(format_inline_code, values))


def _format_bold_sentence(text: str) -> str:
    return f"**{escape_markdown(text).rstrip('.')}.**"


def _format_changes(run: RunState) -> str:
    """List each merged item with the summary of its first build; without merges, list only the summaries."""
    summaries: dict[tuple[str, ...], str] = {}
    for task in run.tasks.values():
        if isinstance(task.result, BuildResult):
            summaries.setdefault(task.item_ids, task.result.summary)
    if not run.merge_tasks:
        return format_bullet_list(escape_markdown(summary) for summary in summaries.values() if summary)
    lines = []
    for task in run.merge_tasks:
        title = task.items[-1].title if task.items else task.stage.description or task.stage.name
        lines.append(f"{_format_bold_sentence(title)} {format_prose(summaries.get(task.item_ids, ''))}".strip())
    return format_bullet_list(lines)


def _format_gates(run: RunState) -> str:
    gate_runs = evidence.get_final_gate_runs(run)
    if not gate_runs:
        return "No gate has run."
    tree_description = "the delivered tree" if run.delivery else "the last tree that was checked"
    tree = _format_short_hash(gate_runs[-1].tree)
    introduction = f"shipfold ran these itself, on a clean checkout of {tree_description}, {tree}."
    if run.delivery and any(gate_run.commit != run.delivery.commit for gate_run in gate_runs):
        introduction += " A gate runs once for each tree, so it may name an earlier commit with the same files."
    rows = [
        (
            gate_run.kind,
            format_inline_code(gate_run.command),
            _format_gate_result(gate_run),
            _format_short_hash(gate_run.commit),
            format_duration(gate_run.seconds),
        )
        for gate_run in gate_runs
    ]
    return f"{introduction}\n\n" + format_table(("Gate", "Command", "Result", "Commit", "Time:"), rows)


def _format_gate_result(gate_run: GateRun) -> str:
    verdict = "pass" if gate_run.passed else "**fail**"
    counts = ", ".join(f"{count:,} {outcome}" for outcome, count in gate_run.counts.items() if count)
    return f"{verdict}: {counts}" if counts else verdict


def _format_criterion(run: RunState, result: CriterionResult, format_screenshot: ScreenshotFormatter) -> str:
    heading = f"- **{escape_markdown(result.id)}, {result.status}.** {format_prose(result.text)}"
    if result.evidence is None:
        return heading
    observed_tests = [test_id for test_id in result.evidence.tests if evidence.is_test_observed(run, test_id)]
    unobserved_tests = [test_id for test_id in result.evidence.tests if test_id not in observed_tests]
    citations = {
        "Tests": _format_code_list(observed_tests),
        "Tests, not seen to run": _format_code_list(unobserved_tests),
        "Files": _format_code_list(result.evidence.files),
        "Screenshots": " ".join(map(format_screenshot, result.evidence.screenshots)),
    }
    source = f"{format_inline_code(result.task_id)}, on {_format_short_hash(result.commit)}"
    lines = [f"{format_prose(result.evidence.reason)} ({source})"]
    lines += [f"{label}: {text}" for label, text in citations.items() if text]
    return f"{heading}\n" + format_bullet_list(lines, "  ")


def _format_scenarios(run: RunState) -> str:
    rows = [
        (
            escape_markdown(entry.id),
            "met" if entry.met else "**not verified**",
            ", ".join(f"{artifact.kind} {format_inline_code(artifact.name)}" for artifact in entry.artifacts),
        )
        for entry in build_evidence_manifest(run)
    ]
    return format_table(("Scenario", "Verdict", "Artifacts"), rows)


def _format_mutants(run: RunState) -> str:
    rows = [
        (
            escape_markdown(result.mutant.broken_behavior),
            format_inline_code(result.mutant.file),
            result.status,
            _format_code_list(result.killed_by[:3]),
        )
        for result in run.review.mutant_results.values()
    ]
    return format_table(("Injected defect", "File", "Status", "Killed by"), rows) or "No mutant was tested."


def _format_check_changes(run: RunState) -> str:
    rows = [
        (
            format_inline_code(change.path),
            escape_markdown(change.description),
            format_prose(change.reason),
            format_inline_code(run.review.allowed_changes.get(change_id, "")) or "**nobody**",
        )
        for change_id, change in run.review.check_changes.items()
    ]
    return format_table(("File", "Change", "Declared reason", "Allowed by"), rows)


def _format_judge_choices(run: RunState) -> str:
    """List the latest `choices` of each judge step, such as a grade."""
    results = {task.step: task.result for task in run.tasks.values() if isinstance(task.result, JudgeResult)}
    return format_bullet_list(
        f"{format_inline_code(step)}, {escape_markdown(name)}: **{escape_markdown(value)}**"
        for step, result in results.items()
        for name, value in result.choices.items()
    )


def _format_findings(run: RunState) -> str:
    sections = []
    for status, heading in FINDING_STATUS_HEADINGS.items():
        if records := [record for record in run.review.findings.values() if record.status == status]:
            sections.append(f"### {heading}\n\n{format_bullet_list(map(_format_finding, records))}")
    return "\n\n".join(sections) or "No finding was reported."


def _format_finding(record: FindingRecord) -> str:
    finding = record.finding
    attributes = (
        finding.severity,
        format_inline_code(finding.location),
        escape_markdown(finding.criterion),
        f"by {format_inline_code(record.step)}",
    )
    title = escape_markdown(finding.title).rstrip(".")
    return f"**{title}** ({', '.join(filter(None, attributes))}). {format_prose(finding.detail)}"


def _format_decision(decision: Decision) -> str:
    details = (
        f"Rejected: {escape_markdown(decision.rejected_alternative)}",
        f"Cost to change: {escape_markdown(decision.cost_to_change)}",
        f"Cost to users: {escape_markdown(decision.cost_to_users)}",
    )
    heading = f"- {_format_bold_sentence(decision.choice)} {format_prose(decision.reason)}"
    return f"{heading}\n{format_bullet_list(details, '  ')}"


def _format_user_input(run: RunState) -> str:
    """List the user's answers, approvals, rejections and steers."""
    lines = []
    for task in run.tasks.values():
        if not (isinstance(task.request, UserInputRequested) and isinstance(task.result, AnswerResult)):
            continue
        if answered := list(zip(task.request.questions, task.result.answers, strict=False)):
            for question, answer in answered:
                lines.append(f"{escape_markdown(question.text)} **{escape_markdown(answer)}**")
        else:
            verdict = "Approved" if task.result.approved else "Rejected"
            comment = escape_markdown(task.result.summary)
            lines.append(f"{verdict} at {format_inline_code(task.step)}. {comment}".strip())
    lines += [f"Steered: {escape_markdown(steer)}" for steer in run.steers]
    return format_bullet_list(lines)


def _format_time_and_cost(run: RunState) -> str:
    duration = format_duration(run.get_elapsed_seconds(run.update_time))
    paused_seconds = sum(end - start for start, end in run.pauses if end < run.update_time)
    if paused_seconds:
        duration += f", and was stopped for {format_duration(paused_seconds)} in between"
    spend = run.spend
    totals = (
        f"It ran for {duration}. Spent: {spend.formatted_cost}, on "
        f"{format_count(spend.call_count, 'model call')}; the budget is {run.settings.budget:g} US dollars."
    )
    role_table = _format_spend_table("Role", evidence.sum_spend_by_role(run))
    model_table = _format_spend_table("Model", evidence.sum_spend_by_model(run))
    return "\n\n".join(filter(None, (totals, role_table, model_table)))


def _format_spend_table(key_header: str, spend_by_key: dict[str, Spend]) -> str:
    rows = [
        (
            escape_markdown(key),
            f"{spend.call_count:,}",
            f"{spend.input_tokens:,}",
            f"{spend.cached_tokens:,}",
            f"{spend.output_tokens:,}",
            spend.formatted_cost,
        )
        for key, spend in spend_by_key.items()
    ]
    return format_table((key_header, "Calls:", "Input tokens:", "Cached:", "Output tokens:", "Cost:"), rows)
