"""Builds user input requests: for a workflow's `ask` stages, and for the mandatory approval of deployments."""

from shipfold.events.errors import HaltError
from shipfold.events.results import AnswerResult, BaseResult, BlockedResult, DocumentResult, PlanResult, TaskResult
from shipfold.events.run import StepSkipped, TaskRequested, UserInputRequested
from shipfold.events.value_objects import Item, Question
from shipfold.events.workflow import Stage
from shipfold.projections.scheduler.expressions import build_template_context, evaluate_collection, render_template
from shipfold.projections.state.identifiers import TaskId, build_step_id
from shipfold.projections.state.run import RunState


def start_ask_stage(run: RunState, stage: Stage, item_ids: tuple[str, ...]) -> UserInputRequested | StepSkipped:
    """Return the input request for an `ask` stage, or StepSkipped if its `questions` yields no new question."""
    step = build_step_id(stage.name, item_ids)
    questions: tuple[Question, ...] = ()
    default_prompt = f"Approve {step}?"
    if stage.ask_options.questions:
        questions = _list_unanswered_questions(run, stage, item_ids)
        if not questions:
            return StepSkipped(step)
        default_prompt = "There are questions that only you can answer."

    paragraphs = [render_template(run, stage.name, item_ids, stage.prompt) or default_prompt]
    template_context = build_template_context(run, stage.name, item_ids)
    for stage_name in stage.reads or ():
        value = template_context.get(stage_name)
        results = value if isinstance(value, list) else [value]
        paragraphs += [_format_for_approval(run, result) for result in results]
    return UserInputRequested(run.get_next_task_id(step), "\n\n".join(filter(None, paragraphs)), questions)


def _list_unanswered_questions(run: RunState, stage: Stage, item_ids: tuple[str, ...]) -> tuple[Question, ...]:
    """Evaluate the stage's `questions`, and remove duplicates and questions that the user has answered."""
    answered_texts = {
        question.text
        for task in run.tasks.values()
        if isinstance(task.request, UserInputRequested) and task.result
        for question in task.request.questions
    }
    questions_by_text = {}
    for value in evaluate_collection(run, stage.name, item_ids, stage.ask_options.questions):
        question = value if isinstance(value, Question) else Question(str(value))
        if question.text not in answered_texts:
            questions_by_text[question.text] = question
    return tuple(questions_by_text.values())


def build_deploy_approval_request(
    run: RunState, stage: Stage, request: TaskRequested
) -> UserInputRequested | None:
    """Return the input request that must precede the deployment `request`, or None if it can start.

    Each production deployment requires a separate approval of its exact commit. A deployment whose previous
    task was blocked also requires an answer. Raises HaltError if a production commit has not been delivered.
    """
    previous_task = run.steps.get(TaskId(request.task_id).step)
    if previous_task and isinstance(previous_task.result, BlockedResult):
        blocked = previous_task.result
        return UserInputRequested(request.task_id, blocked.summary, blocked.questions, request.head)
    if stage.destination != "production":
        return None
    if run.delivery is None or run.delivery.commit != request.head:
        raise HaltError(
            f"stage {stage.name} would deploy commit {request.head[:10]} to production, "
            "but it has not been verified and delivered"
        )
    previous_request = previous_task.request if previous_task else None
    if isinstance(previous_request, UserInputRequested) and previous_request.commit == request.head:
        return None

    lines = [f"Deploy {run.delivery.branch_commit[:10]} ({run.delivery.branch}) to production?"]
    if run.accepted_issues:
        lines.append("It has known issues, which you chose to ship.")
    if run.deployment_url:
        lines.append(f"The last deploy is at {run.deployment_url}")
    if prompt := render_template(run, stage.name, (), stage.prompt):
        lines.append(prompt)
    return UserInputRequested(request.task_id, "\n".join(lines), commit=request.head)


def is_deploy_pending(result: TaskResult | None) -> bool:
    """Return whether a deployment step whose latest result is `result` needs another task."""
    match result:
        case AnswerResult():
            return result.approved
        case BlockedResult():
            return bool(result.questions)
        case _:
            return False


def _format_for_approval(run: RunState, result: object) -> str:
    """Return the text that shows `result` to the user, or "" if it is not a task result."""
    match result:
        case DocumentResult():
            lines = [result.text]
        case PlanResult():
            lines = [result.summary, "", *map(_format_plan_item, result.items)]
        case BaseResult():
            return result.summary
        case _:
            return ""
    sections = {
        "Criteria that the planner wrote": [f"{criterion.id}: {criterion.text}" for criterion in result.criteria],
        "Gates that it proposes": [*run.gates.setup, *run.gates.build, *run.gates.test] if result.gates else [],
        "Decided without you": [f"{decision.choice} ({decision.reason})" for decision in result.decisions],
    }
    for title, entries in sections.items():
        if entries:
            lines += ["", f"{title}:", *(f"- {entry}" for entry in entries)]
    return "\n".join(lines)


def _format_plan_item(item: Item) -> str:
    text_by_label = {
        "": item.goal,
        "after: ": ", ".join(item.dependencies),
        "paths: ": ", ".join(item.paths),
        "criteria: ": ", ".join(item.criteria),
        "tests: ": "; ".join(item.tests),
        "changes existing checks: ": "; ".join(item.declared_check_changes),
        "out of scope: ": item.out_of_scope,
    }
    detail_lines = [f"    {label}{text}" for label, text in text_by_label.items() if text]
    return "\n".join([f"- {item.id}: {item.title}", *detail_lines])
