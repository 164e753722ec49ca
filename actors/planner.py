"""The planner role: starts requested runs, writes documents, and divides work into items."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Annotated, Any

from msgspec import Meta, Struct
from msgspec.structs import asdict

from shipfold.actors import document_writer, gate_repair
from shipfold.actors.agent import turn_policy
from shipfold.actors.agent.loop import FinishTool, run_agent
from shipfold.actors.agent.tool_schema import ArgumentField, build_choice_fields, define_arguments
from shipfold.actors.analysis.plan_validation import (
    must_propose_criteria,
    must_propose_gates,
    validate_plan,
    validate_proposal,
)
from shipfold.actors.host_config import HostSettings
from shipfold.actors.runtime.actor import REDELIVERY_DELAY_SECONDS
from shipfold.actors.runtime.rejections import find_rejection, reject_request
from shipfold.actors.runtime.run_cache import append_pending_events, open_run_log
from shipfold.actors.runtime.task_context import TaskContext
from shipfold.actors.secrets.free_text import redact_user_input
from shipfold.actors.secrets.inventory import build_redactor
from shipfold.bus.connection import Bus
from shipfold.bus.queues import QueueMessage
from shipfold.events import limits
from shipfold.events.errors import (
    BusUnavailableError,
    InvalidInputError,
    TransientError,
    UnsupportedFormatError,
    WrongHostError,
)
from shipfold.events.project import ProjectRejected, ProjectRequested, decode_request, get_requested_run_id
from shipfold.events.results import BlockedResult, DocumentResult, PlanResult, TaskResult
from shipfold.events.run import RunStarted
from shipfold.events.settings import Gates
from shipfold.events.value_objects import Criterion, Decision, Item, Question
from shipfold.projections.state.run import RunState, TaskState

# Takes a run id, a request and a traceparent, reads the repository and its settings, and returns the run's first
# event. Raises InvalidInputError or WrongHostError.
type RunFactory = Callable[[str, ProjectRequested, str], Awaitable[RunStarted]]

_Commands = tuple[str, ...]


class ProposedGates(Struct, frozen=True):
    test: Annotated[_Commands, Meta(min_length=1, description="Shell commands that run every test.")]
    setup: Annotated[_Commands, Meta(description="Commands that install dependencies into a fresh checkout.")] = ()
    fix_format: Annotated[_Commands, Meta(description="Commands that format the code in place.")] = ()
    format: Annotated[_Commands, Meta(description="Commands that fail on code which is not formatted.")] = ()
    build: _Commands = ()
    browser: Annotated[_Commands, Meta(description="Browser tests, if `test` does not run them.")] = ()
    serve: Annotated[str, Meta(description="For a web app: the command that starts it on $PORT.")] = ""


class _FinishArguments(Struct, frozen=True):
    """All arguments that the `finish` tool can have. Those that a stage does not offer keep their defaults."""

    summary: str
    choices: dict[str, str]
    text: str = ""
    items: tuple[Item, ...] = ()
    answers: tuple[str, ...] = ()
    criteria: tuple[Criterion, ...] = ()
    gates: ProposedGates | None = None
    questions: tuple[Question, ...] = ()
    decisions: tuple[Decision, ...] = ()


async def execute_task(context: TaskContext) -> TaskResult:
    """Execute a task of a `write` or `plan` stage."""
    if context.stage.write_options.repairs_gates:
        return await gate_repair.repair_gates(context)
    if context.stage.write_options.template:
        return await document_writer.write_template_document(context)
    if document := await document_writer.adopt_approved_document(context):
        return document
    argument_type = define_arguments("Submit your result.", _list_finish_fields(context.run, context.task))
    return await run_agent(
        context,
        FinishTool(argument_type, partial(_build_result, context)),
        prompt_variables={"required_files": document_writer.list_required_files(context.run, context.task)},
    )


def _list_finish_fields(run: RunState, task: TaskState) -> list[ArgumentField]:
    """Return the arguments of the `finish` tool for `task`."""
    fields = [ArgumentField("summary", str, "Your conclusion and the main reason for it, in a few sentences.")]
    if task.stage.write_options.required_files:
        fields.append(ArgumentField("text", str, "Brief notes for the users of your files, in Markdown."))
    elif task.stage.kind == "write":
        fields.append(ArgumentField("text", str, "The whole document, in Markdown."))
    else:
        description = f"In implementation order. At most {limits.MAX_PLAN_ITEMS}."
        fields.append(ArgumentField("items", tuple[Item, ...], description))
    if _count_required_answers(run, task):
        description = "For each change that the postmortem lists: how the plan addresses it."
        fields.append(ArgumentField("answers", tuple[str, ...], description))
    if must_propose_criteria(run, task):
        description = "The acceptance criteria, with short ids like C1."
        fields.append(ArgumentField("criteria", tuple[Criterion, ...], description))
    if must_propose_gates(run, task):
        description = "The commands that will check all work. They cannot be changed later."
        fields.append(ArgumentField("gates", ProposedGates, description))
    fields += build_choice_fields(task.stage)
    description = "Only questions that block the work and that only the user can answer."
    fields.append(ArgumentField("questions", tuple[Question, ...], description, ()))
    description = "Ambiguities that you resolved and that the user should know about."
    fields.append(ArgumentField("decisions", tuple[Decision, ...], description, ()))
    return fields


def _count_required_answers(run: RunState, task: TaskState) -> int:
    """Return the number of changes of the latest postmortem that the plan of `task` must address."""
    if task.stage.plan_options.answers_postmortem and run.diagnoses:
        return len(run.diagnoses[-1].changes)
    return 0


async def _build_result(
    context: TaskContext, tool_arguments: Struct
) -> DocumentResult | PlanResult | BlockedResult | list[str]:
    """Return the result for a call of the `finish` tool, or the errors that the agent must fix."""
    run = context.run
    task = context.task
    values = asdict(tool_arguments)
    choices = {name: values.pop(name) for name in task.stage.choices}
    arguments = _FinishArguments(choices=choices, **values)
    common_fields: dict[str, Any] = {
        "summary": "\n- ".join([arguments.summary, *arguments.answers]),
        "criteria": document_writer.prefix_criterion_ids(task.item_ids, arguments.criteria),
        "gates": Gates(**asdict(arguments.gates)) if arguments.gates else None,
        "choices": arguments.choices,
        "questions": arguments.questions,
        "decisions": arguments.decisions,
    }
    if task.stage.kind == "write":
        document = DocumentResult(arguments.text, **common_fields)
        return validate_proposal(run, task, document) or await document_writer.submit_document(context, document)

    if len(arguments.items) > limits.MAX_PLAN_ITEMS:
        return _reject_oversized_plan(context, len(arguments.items))
    plan = PlanResult(arguments.items, **common_fields)
    errors = validate_proposal(run, task, plan) + validate_plan(run, task, plan)
    required_count = _count_required_answers(run, task)
    if sum(1 for answer in arguments.answers if answer.strip()) < required_count:
        errors.append(f"`answers` must have one entry for each of the postmortem's {required_count} changes.")
    return errors or plan


def _reject_oversized_plan(context: TaskContext, item_count: int) -> BlockedResult | list[str]:
    """Allow one retry, since each costs a very long reply. The second oversized plan ends the task."""
    limit_text = f"over the limit of {limits.MAX_PLAN_ITEMS} items in one plan"
    if turn_policy.was_reported(context.transcript, limit_text):
        reason = f"the plan has {item_count} items, {limit_text}. Split the spec into several runs"
        return turn_policy.build_blocked_result(context, reason)
    return [f"The plan has {item_count} items, {limit_text}. Merge items, or call `blocked`."]


async def handle_run_request(bus: Bus, run_factory: RunFactory, message: QueueMessage) -> None:
    """Start the run that a `project.requested` message describes, or store a rejection with the reason."""
    run_id = get_requested_run_id(message.data, message.sequence)

    async def raise_if_rejected() -> None:
        if rejection := await find_rejection(bus.log, run_id, message.sequence):
            raise InvalidInputError(rejection.reason)

    async def build_start_event(run_id: str, request: ProjectRequested, traceparent: str) -> RunStarted:
        await raise_if_rejected()
        start_event = await run_factory(run_id, request, traceparent)
        await raise_if_rejected()  # Reading a repository can take minutes, during which the user can cancel.
        return start_event

    try:
        traceparent = message.headers.get("traceparent", "")
        await start_run(bus, build_start_event, run_id, decode_request(message.data), traceparent)
    except UnsupportedFormatError:
        raise
    except Exception as error:  # No request may stop the planner, whatever it raises.
        await _retry_or_reject_request(bus, message, run_id, error)
    else:
        await message.ack()


async def _retry_or_reject_request(bus: Bus, message: QueueMessage, run_id: str, error: Exception) -> None:
    match error:
        case BusUnavailableError():
            await message.nak(REDELIVERY_DELAY_SECONDS)
        case WrongHostError() if message.delivery_count < limits.MAX_REQUEST_REDELIVERIES:
            await message.nak(0.1)
        case TransientError() if message.delivery_count < limits.MAX_TRANSIENT_ERRORS:
            await message.nak(error.retry_after_seconds or REDELIVERY_DELAY_SECONDS)
        case _:
            rejection = ProjectRejected(run_id, str(error) or repr(error), message.sequence)
            redactor = await build_redactor(HostSettings(), "")
            try:
                await reject_request(bus.log, redact_user_input(redactor, rejection))
            except BusUnavailableError:
                await message.nak(REDELIVERY_DELAY_SECONDS)
            else:
                await message.ack()


async def start_run(
    bus: Bus, run_factory: RunFactory, run_id: str, request: ProjectRequested, traceparent: str = ""
) -> None:
    """Append `run.started`, unless `run_id` already exists, and then the run's pending events."""
    run_log = open_run_log(bus.log, run_id)
    await run_log.apply_new_events()
    if not run_log.state.id:
        start_event = await run_factory(run_id, request, traceparent)
        await run_log.append_with_retry(lambda run: None if run.id else start_event)
    await append_pending_events(run_log, run_log.state.start_event.id)
