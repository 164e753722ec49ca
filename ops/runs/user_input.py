"""Records user input in a run's log: answers, approvals, steering messages and cancellation.

Recording input does not resume a stopped run; `processes.resume` does that.
"""

import re
from collections.abc import Callable, Sequence

from shipfold.actors.runtime.run_cache import RunLog, append_pending_events
from shipfold.events.errors import InvalidInputError
from shipfold.events.limits import MAX_USER_TEXT_CHARACTERS
from shipfold.events.results import AnswerResult
from shipfold.events.run import RunCancelled, RunEvent, RunSteered, UserInputReceived, UserInputRequested
from shipfold.events.value_objects import Question
from shipfold.ops.runs.input_secrets import redact_input
from shipfold.projections.formatting import format_count
from shipfold.projections.scheduler.cap_requests import list_pending_input_requests
from shipfold.projections.scheduler.decide import build_stop_event
from shipfold.projections.state.run import RunState

CANCELLATION_REASON = "cancelled by the user"


def list_question_requests(run: RunState, task_id: str = "") -> list[UserInputRequested]:
    """Return the pending requests that have questions, in answering order, limited to `task_id` if it is set."""
    return [request for request in _list_pending_requests(run, task_id) if request.questions]


def list_choices(question: Question) -> list[str]:
    """Return the options of `question`, followed by the recommendation if it is not one of them."""
    if question.recommended and question.recommended not in question.options:
        return [*question.options, question.recommended]
    return list(question.options)


def get_numbered_options(question: Question) -> dict[str, str]:
    """Return the options by number, or nothing if one begins with a number and a typed `2` would be ambiguous."""
    if any(re.match(r"\W*\d", choice) for choice in list_choices(question)):
        return {}
    return {str(number): option for number, option in enumerate(question.options, 1)}


def parse_answer(question: Question, text: str) -> str:
    """Return the recommendation if `text` is blank, the option that it names or numbers, or else `text`."""
    text = text.strip()
    if not text:
        return question.recommended
    if text in question.options:
        return text
    matches = [option for option in question.options if option.casefold() == text.casefold()]
    return matches[0] if len(matches) == 1 else get_numbered_options(question).get(text, text)


def validate_answer(run: RunState, request: UserInputRequested, question: Question, text: str) -> None:
    """Raise InvalidInputError if `text` is blank, or if `question` accepts only its options and `text` is none."""
    if text in question.options:
        return
    # An agent can interpret free text. Code reads all other answers, and requires one of the options.
    task = run.tasks.get(request.task_id)
    accepts_free_text = task is not None and task.stage.kind == "ask" and "/_" not in request.task_id
    if accepts_free_text and text.strip():
        return
    expected = "a non-empty answer" if accepts_free_text else f"one of {', '.join(question.options)}"
    raise InvalidInputError(f"invalid answer to {question.text!r}: expected {expected}, got {text!r}")


async def submit_answers(run_log: RunLog, answers: Sequence[str], message: str = "", task_id: str = "") -> None:
    """Record one answer for each pending question, each interpreted by `parse_answer`, with `message` attached."""
    await _record_answers(run_log, answers, parse_answer, message, task_id)


async def submit_selections(
    run_log: RunLog, selections: Sequence[int | str], message: str = "", task_id: str = ""
) -> None:
    """Record one selection for each pending question: an index into `list_choices`, or literal text."""
    await _record_answers(run_log, selections, _resolve_selection, message, task_id)


async def submit_approval(run_log: RunLog, is_approved: bool = True, message: str = "", task_id: str = "") -> None:
    """Approve or reject the pending approval request, with `message` as feedback.

    Raises InvalidInputError unless exactly one request matches `task_id`.
    """
    _validate_length(message)
    requests = [request for request in _list_pending_requests(run_log.state, task_id) if not request.questions]
    if not requests:
        raise InvalidInputError(_describe_missing_request(run_log.state, "approval", task_id))
    if len(requests) > 1:
        task_ids = ", ".join(request.task_id for request in requests)
        raise InvalidInputError(f"several approvals are pending; select one with --task: {task_ids}")
    await _append_answer(run_log, requests[0], AnswerResult(is_approved, summary=message.strip()))
    await append_pending_events(run_log)


async def steer_run(run_log: RunLog, text: str) -> None:
    """Record `text` for every agent's next turn. Raises InvalidInputError if it is blank or the run has ended."""
    _validate_length(text)
    if not text.strip():
        raise InvalidInputError("the steering message is empty")
    start_event = run_log.state.start_event
    event = await redact_input(RunSteered(text.strip()), start_event.run_id, start_event.repo, start_event.base)

    def decide_event(run: RunState) -> RunSteered:
        if run.is_finished:
            raise InvalidInputError(
                f"the run {run.id} has ended; start a follow-up with: shipfold run --from {run.id} -m TEXT"
            )
        return event

    await run_log.append_with_retry(decide_event)


async def cancel_run(run_log: RunLog) -> None:
    """Append `run.cancelled` if the run is active."""

    def decide_event(run: RunState) -> RunCancelled | None:
        return build_stop_event(run, RunCancelled, CANCELLATION_REASON) if run.is_active else None

    await run_log.append_with_retry(decide_event)


def _list_pending_requests(run: RunState, task_id: str) -> list[UserInputRequested]:
    return [request for request in list_pending_input_requests(run) if task_id in ("", request.task_id)]


def _resolve_selection(question: Question, selection: int | str) -> str:
    if isinstance(selection, str):
        return selection
    choices = list_choices(question)
    if not 0 <= selection < len(choices):
        raise InvalidInputError(
            f"invalid choice index {selection} for {question.text!r}, which has {len(choices)} choices"
        )
    return choices[selection]


async def _record_answers[T](
    run_log: RunLog,
    answers: Sequence[T],
    resolve_answer: Callable[[Question, T], str],
    message: str,
    task_id: str,
) -> None:
    """Resolve and validate all `answers`, then append them. Nothing is appended if one is invalid."""
    _validate_length(message, *map(str, answers))
    run = run_log.state
    requests = list_question_requests(run, task_id)
    if not requests:
        raise InvalidInputError(_describe_missing_request(run, "question", task_id))
    question_count = sum(len(request.questions) for request in requests)
    if len(answers) != question_count:
        raise InvalidInputError(
            f"got {format_count(len(answers), 'answer')} for {format_count(question_count, 'question')}: "
            f"pass one quoted answer for each. `shipfold answer {run.id}` lists the questions."
        )
    remaining_answers = iter(answers)
    results = []
    for request in requests:
        texts = tuple(resolve_answer(question, next(remaining_answers)) for question in request.questions)
        for question, text in zip(request.questions, texts, strict=True):
            validate_answer(run, request, question, text)
        results.append(AnswerResult(answers=texts, summary=message.strip()))
    for request, result in zip(requests, results, strict=True):
        await _append_answer(run_log, request, result)
    await append_pending_events(run_log)


async def _append_answer(run_log: RunLog, request: UserInputRequested, answer: AnswerResult) -> None:
    """Redact and append `answer`. Raises InvalidInputError if `request` is no longer pending."""
    start_event = run_log.state.start_event
    answer = await redact_input(answer, start_event.run_id, start_event.repo, start_event.base)

    def decide_event(run: RunState) -> RunEvent:
        if request.task_id in run.open_tasks:
            return UserInputReceived(request.task_id, answer)
        if request not in list_pending_input_requests(run):
            raise InvalidInputError(f"{request.task_id} is no longer open: see `shipfold status {run.id}`")
        return request  # A request that a halt offers is appended only when the user answers it.

    while not isinstance(await run_log.append_with_retry(decide_event), UserInputReceived):
        pass


def _describe_missing_request(run: RunState, request_kind: str, task_id: str) -> str:
    """Return the error message for a run with no pending request of `request_kind`."""
    if task_id:
        return f"{run.id} has no pending {request_kind} for task {task_id}: see `shipfold status {run.id}`"
    if other_requests := list_pending_input_requests(run):
        command_name = "answer" if other_requests[0].questions else "approve"
        return f"{run.id} has no pending {request_kind}; use: shipfold {command_name} {run.id}"
    return f"{run.id} is {run.state}, and has no pending {request_kind}"


def _validate_length(*texts: str) -> None:
    """Raise InvalidInputError if the total length of `texts` exceeds MAX_USER_TEXT_CHARACTERS."""
    length = sum(map(len, texts))
    if length > MAX_USER_TEXT_CHARACTERS:
        raise InvalidInputError(
            f"the input has {length:,} characters, which is over the limit of {MAX_USER_TEXT_CHARACTERS:,}"
        )
