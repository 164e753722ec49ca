"""The verification evidence of a run, shared by the report, the dashboard and the terminal."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

from msgspec import Struct, field

from shipfold.events.results import (
    CANARY_GATE_KIND,
    HIDDEN_TESTS_GATE_KIND,
    MUTATION_GATE_KINDS,
    BuildResult,
    CheckResult,
    DiagnosisResult,
    GateRun,
    TaskResult,
)
from shipfold.events.value_objects import Evidence, Spend
from shipfold.projections.formatting import format_count
from shipfold.projections.state.outcomes import is_reported_as_failed
from shipfold.projections.state.run import RunState

MAX_RECENT_ATTEMPTS = 6
MAX_EARLIER_POSTMORTEMS = 2
MAX_ATTEMPT_CHARACTERS = 140


class CriterionResult(Struct):
    """One criterion with its latest verdict."""

    id: str
    text: str
    status: Literal["met", "not met", "not judged"] = field(name="standing")
    evidence: Evidence | None = None
    commit: str = ""  # The commit on which it was judged.
    task_id: str = field(default="", name="task")  # The task that judged it.


def list_criterion_results(run: RunState) -> list[CriterionResult]:
    results = []
    for criterion in run.criteria.values():
        result = CriterionResult(criterion.id, criterion.text, "not judged")
        if verdict := run.review.verdicts.get(criterion.id):
            result.status = "met" if verdict.evidence.met else "not met"
            result.evidence = verdict.evidence
            result.commit = verdict.commit
            result.task_id = str(verdict.task_id)
        results.append(result)
    return results


def get_final_gate_runs(run: RunState) -> list[GateRun]:
    """Return the gate runs of the delivery, or else of the latest check that has any, without mutation checks."""
    if run.delivery:
        gate_runs = run.delivery.gates
    else:
        checks = [
            (task.end_time or 0, task.result.gates)
            for task in run.tasks.values()
            if isinstance(task.result, CheckResult) and task.result.gates
        ]
        gate_runs = max(checks, key=lambda check: check[0])[1] if checks else ()
    return [gate_run for gate_run in gate_runs if gate_run.kind not in MUTATION_GATE_KINDS]


def format_gate_verdict(gate_run: GateRun) -> str:
    """Return "passed" or "failed"; for a mutation check, whether the tests detected the injected defect."""
    if gate_run.kind in MUTATION_GATE_KINDS:
        return "detected" if gate_run.passed else "undetected"
    return "passed" if gate_run.passed else "failed"


def summarize_failed_attempts(run: RunState) -> list[str]:
    """Return one line for each recent attempt at the unresolved failures, and for the latest postmortems."""
    attempts = _list_attempts_at_unresolved_failures(run)
    earlier_attempts = attempts[:-MAX_RECENT_ATTEMPTS]
    postmortems = [
        (task_id, result) for task_id, result in earlier_attempts if isinstance(result, DiagnosisResult)
    ]
    lines = []
    for task_id, result in (*postmortems[-MAX_EARLIER_POSTMORTEMS:], *attempts[-MAX_RECENT_ATTEMPTS:]):
        first_line = f"{task_id}: {result.summary.strip()}".partition("\n")[0]
        lines.append(first_line[:MAX_ATTEMPT_CHARACTERS])
    if omitted_count := len(attempts) - len(lines):
        lines.append(f"and {omitted_count} earlier steps")
    return lines


def _list_attempts_at_unresolved_failures(run: RunState) -> list[tuple[str, TaskResult]]:
    """Return the id and result of each build, postmortem and failed task in an item that has a failed step."""
    # A failed merge or push after delivery is not an attempt at the work.
    failed_steps = [
        step
        for step, task in run.steps.items()
        if step not in run.waived_steps and task.stage.destination != "out" and is_reported_as_failed(task)
    ]
    attempts: list[tuple[str, TaskResult]] = []
    for task in run.tasks.values():
        if task.result is None or task.stage.destination == "out":
            continue
        is_attempt = isinstance(task.result, BuildResult | DiagnosisResult) or is_reported_as_failed(task)
        if is_attempt and any(step.has_item_prefix(task.item_ids) for step in failed_steps):
            attempts.append((task.id, task.result))
    return attempts


def list_verification_gaps(run: RunState) -> list[str]:
    """Return one sentence for each thing that a reader could assume is verified, but that is not."""
    gaps = []
    if not run.delivery:
        gaps.append("The final gates and the final evidence check have not passed.")
    criterion_results = list_criterion_results(run)
    gaps += _list_criterion_gaps(criterion_results)
    gaps += _list_unobserved_evidence(run, criterion_results)
    for record in run.review.findings.values():
        if record.status in ("open", "accepted") or (record.status == "filed" and record.finding.is_blocking):
            gaps.append(f"The finding {record.finding.id} is not fixed: {record.finding.title}")
    gaps += [f"Known issues that the user accepted: {event.issues}" for event in run.accepted_issues]
    for gate_run in get_final_gate_runs(run):
        gaps += _list_gate_gaps(gate_run)
    if flaky_tests := dict.fromkeys(test_id for gate_run in run.gate_runs.values() for test_id in gate_run.flaky):
        gaps.append(f"Flaky tests, which failed and then passed: {', '.join(flaky_tests)}.")
    for result in run.review.mutant_results.values():
        if result.status == "survived":
            gaps.append(f"No test detected a mutant in {result.mutant.file}: {result.mutant.broken_behavior}")
    for change_id, change in run.review.check_changes.items():
        if change_id not in run.review.allowed_changes:
            gaps.append(f"No judge has allowed the change to {change.path}: {change.description}")
    return gaps


def is_test_observed(run: RunState, test_id: str) -> bool:
    """Return whether a runner reported the cited test as passed, as opposed to the test merely existing."""
    if run.delivery and test_id in run.delivery.unobserved_tests:
        return False
    gate_runs = get_final_gate_runs(run) if run.delivery else run.gate_runs.values()
    return any(gate_run.test_results_blob for gate_run in gate_runs)


def count_passed_tests(gate_runs: Sequence[GateRun]) -> int:
    """Count the passed tests. The run with hidden tests repeats the visible tests, so the two are not added."""
    visible_count = 0
    count_with_hidden = 0
    for gate_run in gate_runs:
        if gate_run.kind == HIDDEN_TESTS_GATE_KIND:
            count_with_hidden += gate_run.counts.get("passed", 0)
        else:
            visible_count += gate_run.counts.get("passed", 0)
    return max(visible_count, count_with_hidden)


def _list_criterion_gaps(results: list[CriterionResult]) -> Iterator[str]:
    for status in ("not met", "not judged"):
        if criterion_ids := [result.id for result in results if result.status == status]:
            yield f"Criteria {status}: {', '.join(criterion_ids)}."
    if untested_ids := [result.id for result in results if _is_met_without_tests(result.evidence)]:
        yield f"Judged met, with no test cited: {', '.join(untested_ids)}."


def _is_met_without_tests(evidence: Evidence | None) -> bool:
    return evidence is not None and evidence.met and not evidence.tests


def _list_unobserved_evidence(run: RunState, results: list[CriterionResult]) -> Iterator[str]:
    """Yield a gap for each kind of test that counts as evidence although no runner reported it as passed."""
    unobserved_ids = [
        result.id
        for result in results
        if result.evidence
        and result.evidence.met
        and not all(is_test_observed(run, test_id) for test_id in result.evidence.tests)
    ]
    if unobserved_ids:
        yield f"Criteria whose cited tests exist but were not seen to run: {', '.join(unobserved_ids)}."
    # Verdicts on tests that a plan lists, or that a mock requires, are not among the run's criteria.
    uncited_ids = [
        criterion_id
        for criterion_id, verdict in run.review.verdicts.items()
        if re.search(r"^live/|/E2E-\d+$", criterion_id) and _is_met_without_tests(verdict.evidence)
    ]
    if uncited_ids:
        yield f"Required tests that were accepted with no passing test cited: {', '.join(uncited_ids)}."
    final_trees = {gate_run.tree for gate_run in get_final_gate_runs(run)}
    passed_canaries = [
        gate_run
        for gate_run in run.gate_runs.values()
        if gate_run.kind == CANARY_GATE_KIND and gate_run.passed and gate_run.tree in final_trees
    ]
    if loaded_paths := dict.fromkeys(path for canary in passed_canaries for path in canary.failing):
        yield (
            "A passing command loads these acceptance files, but their tests were not seen to run: "
            f"{', '.join(loaded_paths)}."
        )
    if variables := run.settings.allow_skips_without:
        yield f"The user accepts that tests are skipped without these variables or hosts: {', '.join(variables)}."


def _list_gate_gaps(gate_run: GateRun) -> Iterator[str]:
    kind = gate_run.kind
    if not gate_run.passed:
        failing_tests = f": {', '.join(gate_run.failing)}" if gate_run.failing else ""
        yield f"The {kind} gate failed{failing_tests}."
    if gate_run.tolerated:
        yield f"Tests that fail, and were tolerated: {', '.join(gate_run.tolerated)}."
    if skipped_count := gate_run.counts.get("skipped"):
        yield f"The {kind} gate skipped {format_count(skipped_count, 'test')}."
    if kind in ("test", "scoped", "browser", HIDDEN_TESTS_GATE_KIND) and not gate_run.test_results_blob:
        yield f"The {kind} gate gave only an exit status, so no individual test result was observed."


def sum_spend_by_role(run: RunState) -> dict[str, Spend]:
    return _sum_by_key(
        (task.stage.assigned_role, task.spend) for task in run.tasks.values() if task.spend.call_count
    )


def sum_spend_by_model(run: RunState) -> dict[str, Spend]:
    return _sum_by_key(entry for task in run.tasks.values() for entry in task.models.items())


def sum_spend(amounts: Iterable[Spend]) -> Spend:
    return sum(amounts, Spend())


def _sum_by_key(entries: Iterable[tuple[str, Spend]]) -> dict[str, Spend]:
    """Sum the spend for each key. The result is sorted by cost and then by tokens, in descending order."""
    totals: dict[str, Spend] = {}
    for key, spend in entries:
        totals[key] = totals.get(key, Spend()) + spend
    return dict(sorted(totals.items(), key=lambda entry: (-entry[1].usd, -entry[1].tokens)))
