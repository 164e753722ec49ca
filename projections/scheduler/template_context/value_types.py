"""The attribute names under which templates read items, findings and the other values in a result."""

from shipfold.events.results import GateRun
from shipfold.events.value_objects import (
    CheckChange,
    Criterion,
    Decision,
    Evidence,
    Finding,
    Item,
    Mutant,
    MutantResult,
    Question,
    Spend,
)
from shipfold.projections.scheduler.template_context.schema import TemplateType

VALUE_TYPES = (
    TemplateType(
        Item,
        "Item",
        {
            "id": lambda item: item.id,
            "title": lambda item: item.title,
            "goal": lambda item: item.goal,
            "out_of_scope": lambda item: item.out_of_scope,
            "needs": lambda item: item.dependencies,
            "paths": lambda item: item.paths,
            "resources": lambda item: item.resources,
            "criteria": lambda item: item.criteria,
            "tests": lambda item: item.tests,
            "changes_checks": lambda item: item.declared_check_changes,
            "tags": lambda item: item.tags,
            "size": lambda item: item.size,
            "wishes": lambda item: item.todo_lines,
        },
    ),
    TemplateType(
        Criterion, "Criterion", {"id": lambda criterion: criterion.id, "text": lambda criterion: criterion.text}
    ),
    TemplateType(
        Finding,
        "Finding",
        {
            "severity": lambda finding: finding.severity,
            "title": lambda finding: finding.title,
            "detail": lambda finding: finding.detail,
            "file": lambda finding: finding.file,
            "line": lambda finding: finding.line,
            "criterion": lambda finding: finding.criterion,
        },
        computed={
            "blocks": lambda finding: finding.is_blocking,
            "id": lambda finding: finding.id,
            "place": lambda finding: finding.location,
        },
    ),
    TemplateType(
        Evidence,
        "Evidence",
        {
            "criterion": lambda evidence: evidence.criterion,
            "met": lambda evidence: evidence.met,
            "reason": lambda evidence: evidence.reason,
            "files": lambda evidence: evidence.files,
            "tests": lambda evidence: evidence.tests,
            "screenshots": lambda evidence: evidence.screenshots,
            "by_reading": lambda evidence: evidence.verified_by_inspection,
        },
    ),
    TemplateType(
        Mutant,
        "Mutant",
        {
            "file": lambda mutant: mutant.file,
            "old": lambda mutant: mutant.original_text,
            "new": lambda mutant: mutant.replacement_text,
            "breaks": lambda mutant: mutant.broken_behavior,
        },
    ),
    TemplateType(
        MutantResult,
        "Trial",
        {
            "mutant": lambda trial: trial.mutant,
            "fate": lambda trial: trial.status,
            "killed_by": lambda trial: trial.killed_by,
        },
        computed={"finding": lambda trial: trial.finding},
    ),
    TemplateType(
        CheckChange,
        "CheckChange",
        {
            "path": lambda change: change.path,
            "what": lambda change: change.description,
            "why": lambda change: change.reason,
            "by": lambda change: change.declared_by,
            "lane": lambda change: change.work_branch,
        },
        computed={"id": lambda change: change.id},
    ),
    TemplateType(
        Question,
        "Question",
        {
            "text": lambda question: question.text,
            "options": lambda question: question.options,
            "recommended": lambda question: question.recommended,
        },
    ),
    TemplateType(
        Decision,
        "Decision",
        {
            "choice": lambda decision: decision.choice,
            "why": lambda decision: decision.reason,
            "rejected": lambda decision: decision.rejected_alternative,
            "cost_to_change": lambda decision: decision.cost_to_change,
            "cost_to_users": lambda decision: decision.cost_to_users,
        },
    ),
    TemplateType(
        Spend,
        "Spend",
        {
            "usd": lambda spend: spend.usd,
            "input": lambda spend: spend.input_tokens,
            "output": lambda spend: spend.output_tokens,
            "cached": lambda spend: spend.cached_tokens,
            "calls": lambda spend: spend.call_count,
            "unpriced": lambda spend: spend.unpriced_call_count,
            "seconds": lambda spend: spend.seconds,
        },
        computed={"cost": lambda spend: spend.formatted_cost, "tokens": lambda spend: spend.tokens},
    ),
    TemplateType(
        GateRun,
        "GateRun",
        {
            "key": lambda gate: gate.key,
            "link": lambda gate: gate.kind,
            "command": lambda gate: gate.command,
            "commit": lambda gate: gate.commit,
            "tree": lambda gate: gate.tree,
            "passed": lambda gate: gate.passed,
            "status": lambda gate: gate.exit_status,
            "seconds": lambda gate: gate.seconds,
            "output": lambda gate: gate.output_blob,
            "tests": lambda gate: gate.test_results_blob,
            "counts": lambda gate: gate.counts,
            "failing": lambda gate: gate.failing,
            "flaky": lambda gate: gate.flaky,
            "tolerated": lambda gate: gate.tolerated,
            "rewrote": lambda gate: gate.rewritten_paths,
            "artifacts": lambda gate: gate.artifacts,
            "tries": lambda gate: gate.attempt_count,
            "epoch": lambda gate: gate.epoch,
        },
    ),
)
