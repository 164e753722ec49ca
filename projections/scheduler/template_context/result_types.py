"""The attribute names under which templates read the result of a stage."""

from shipfold.events.results import (
    AnswerResult,
    BaseResult,
    BlockedResult,
    BuildResult,
    CheckResult,
    DeliveryResult,
    DiagnosisResult,
    DocumentResult,
    JudgeResult,
    MergeResult,
    PlannerResult,
    PlanResult,
    PublicationResult,
)
from shipfold.projections.scheduler.template_context.schema import Getters, TemplateType

_OUTCOME_FIELDS: Getters[BaseResult] = {
    "summary": lambda result: result.summary,
    "head": lambda result: result.head,
    "base": lambda result: result.base,
    "questions": lambda result: result.questions,
    "decisions": lambda result: result.decisions,
}
_PROPOSAL_FIELDS: Getters[PlannerResult] = {
    "criteria": lambda result: result.criteria,
    "gates": lambda result: result.gates,
    "choices": lambda result: result.choices,
}

RESULT_TYPES = (
    TemplateType(
        DocumentResult, "Document", {"text": lambda result: result.text, **_OUTCOME_FIELDS, **_PROPOSAL_FIELDS}
    ),
    TemplateType(
        PlanResult, "Plan", {"items": lambda result: result.items, **_OUTCOME_FIELDS, **_PROPOSAL_FIELDS}
    ),
    TemplateType(
        BuildResult,
        "Built",
        {
            "notes": lambda result: result.notes,
            "memory": lambda result: result.memory,
            "changes_checks": lambda result: result.declared_check_changes,
            **_OUTCOME_FIELDS,
        },
    ),
    TemplateType(
        CheckResult,
        "Checked",
        {
            "passed": lambda result: result.passed,
            "commit": lambda result: result.commit,
            "gates": lambda result: result.gates,
            "reached": lambda result: result.passed_gate_count,
            "failures": lambda result: result.failure_count,
            "failing": lambda result: result.failing,
            "changes": lambda result: result.check_changes,
            "cohorts": lambda result: result.diff_partitions,
            **_OUTCOME_FIELDS,
        },
    ),
    TemplateType(
        JudgeResult,
        "Judged",
        {
            "verdict": lambda result: result.verdict,
            "commit": lambda result: result.commit,
            "findings": lambda result: result.findings,
            "closed": lambda result: result.closed_finding_ids,
            "evidence": lambda result: result.evidence,
            "choices": lambda result: result.choices,
            "trials": lambda result: result.mutant_results,
            "allowed": lambda result: result.allowed_change_ids,
            "refused": lambda result: result.rejected_change_ids,
            **_OUTCOME_FIELDS,
        },
    ),
    TemplateType(
        DiagnosisResult,
        "Diagnosis",
        {
            "route": lambda result: result.route,
            "causes": lambda result: result.causes,
            "keep": lambda result: result.retained_work,
            "changes": lambda result: result.changes,
            "read": lambda result: result.examined_evidence,
            **_OUTCOME_FIELDS,
        },
    ),
    TemplateType(
        AnswerResult,
        "Answer",
        {"approved": lambda result: result.approved, "answers": lambda result: result.answers, **_OUTCOME_FIELDS},
    ),
    TemplateType(MergeResult, "Merged", {"commit": lambda result: result.commit, **_OUTCOME_FIELDS}),
    TemplateType(
        DeliveryResult,
        "Delivered",
        {
            "commit": lambda result: result.commit,
            "branch": lambda result: result.branch,
            "url": lambda result: result.url,
            "gates": lambda result: result.gates,
            "judged": lambda result: result.judge_result,
            **_OUTCOME_FIELDS,
        },
    ),
    TemplateType(
        PublicationResult,
        "Shipped",
        {
            "merged": lambda result: result.merge_commit,
            "into": lambda result: result.target_branch,
            "gates": lambda result: result.gates,
            "held": lambda result: result.auto_merge_blockers,
            "pushed": lambda result: result.pushed_ref,
            "pull_request": lambda result: result.pull_request,
            "issues": lambda result: result.issues,
            "failed": lambda result: result.error,
            **_OUTCOME_FIELDS,
        },
    ),
    TemplateType(BlockedResult, "Blocked", {**_OUTCOME_FIELDS}),
)
RESULT_FIELDS = sorted({name for result_type in RESULT_TYPES for name in result_type.fields})
