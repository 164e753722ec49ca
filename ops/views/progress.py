"""Formats a run's settings and events as progress lines."""

from msgspec import to_builtins

from shipfold.events.results import (
    BlockedResult,
    CheckResult,
    DiagnosisResult,
    DocumentResult,
    JudgeResult,
    MergeResult,
    PlanResult,
    TaskResult,
)
from shipfold.events.run import (
    FindingsDeferred,
    HaltRequested,
    RoundStarted,
    RunEvent,
    RunSteered,
    StepAnnounced,
    TaskEvaluated,
    TaskFinished,
    TaskRequested,
    UserInputRequested,
)
from shipfold.events.settings import Gates
from shipfold.ops.terminal import get_first_line
from shipfold.projections.state.outcomes import is_rejected_by_expression
from shipfold.projections.state.run import RunState


def format_run_header(run: RunState) -> list[str]:
    """Return lines that list the repository, attachments, models, gates and limits of `run`."""
    start_event = run.start_event
    settings = run.settings
    models = "; ".join(f"{role}: {', '.join(model_ids)}" for role, model_ids in settings.models.items())
    capped_stages = [stage for stage in run.workflow_index.stages.values() if isinstance(stage.rounds, int)]
    round_caps = ", ".join(f"{stage.name} {stage.rounds}" for stage in capped_stages)
    return [
        f"run {run.id}: {start_event.spec.title}",
        f"  repo     {start_event.repo} at {start_event.base[:10]}",
        *(f"  attached {get_first_line(file.name)}" for file in start_event.spec.attachments),
        *(f"  omitted  {get_first_line(description)}" for description in start_event.spec.omitted_attachments),
        f"  models   {models}",
        f"  gates    {_format_gates(run.gates) or 'none yet: the plan will propose them'}",
        f"  caps     ${settings.budget:g}, {settings.tokens:,} tokens, {settings.hours:g} h of work, "
        f"{settings.turns} turns per task, {settings.jobs} jobs",
        f"  rounds   {start_event.workflow.name}: {round_caps}",
        *(f"  note     {notice}" for notice in start_event.notices),
    ]


def format_progress_line(run: RunState, event: RunEvent) -> str | None:
    """Return the description of `event`, prefixed with the elapsed time, or None if it has no description."""
    description = describe_event(run, event)
    if not description:
        return None
    minutes, seconds = divmod(int(event.time - run.start_event.time), 60)
    return f"{minutes:3}:{seconds:02}  {description}"


def describe_event(run: RunState, event: RunEvent) -> str:
    """Return a one-line description of `event`, or "" for an event that progress output omits."""
    match event:
        case TaskRequested() if run.tasks[event.task_id].stage.kind not in ("check", "deliver"):
            text = f"{event.task_id}: started"
        case TaskFinished(result=DocumentResult(gates=Gates() as gates)) if _is_gate_repair(run, event.task_id):
            return f"{event.task_id}: repaired the gates: {' '.join(_format_gates(gates).splitlines())}"
        case TaskFinished():
            text = f"{event.task_id}: {_describe_result(event.result)}"
        case TaskEvaluated() if not event.passed and is_rejected_by_expression(run.tasks[event.task_id]):
            reason = event.error or f"`{run.tasks[event.task_id].stage.passes}` is false"
            text = f"{event.task_id}: FAILED: {reason}"
        case RoundStarted():
            text = f"{event.loop}: back to {event.target_step}, round {event.round} of {event.cap}"
        case UserInputRequested():
            text = f"{event.task_id}: input required: {event.text}"
        case StepAnnounced():
            text = event.text
        case FindingsDeferred():
            text = f"{event.step}: deferred findings: {', '.join(event.finding_ids)}"
        case RunSteered():
            text = f"steered: {event.text}"
        case HaltRequested():
            text = f"halting: {event.reason}"
        case _:
            text = ""
    return get_first_line(text)


def _is_gate_repair(run: RunState, task_id: str) -> bool:
    return run.tasks[task_id].stage.write_options.repairs_gates


def _format_gates(gates: Gates) -> str:
    """Return the configured commands of each gate kind, as one line."""
    descriptions = []
    for kind, commands in to_builtins(gates).items():
        if commands:
            command_line = commands if isinstance(commands, str) else " && ".join(commands)
            descriptions.append(f"{kind}: {command_line}")
    return "; ".join(descriptions)


def _describe_result(result: TaskResult) -> str:
    match result:
        case PlanResult():
            return f"planned {', '.join(item.id for item in result.items)}"
        case CheckResult() if result.passed and result.failing:
            return f"FAILING on the base commit: {', '.join(result.failing)}"
        case CheckResult() if result.passed and not result.failure_count:
            return f"passed: {result.summary}"
        case CheckResult():
            return f"FAILED: {result.summary}"
        case JudgeResult():
            problems = [finding.title for finding in result.findings if finding.is_blocking]
            problems += [f"{evidence.criterion} is not met" for evidence in result.evidence if not evidence.met]
            return f"{result.verdict}: {'; '.join(problems) or result.summary}"
        case MergeResult():
            return f"merged as {result.commit[:10]}"
        case DiagnosisResult():
            return f"back to {result.route}: {result.summary}"
        case BlockedResult():
            return f"BLOCKED: {result.summary}"
        case _:
            return f"done: {result.summary}"
