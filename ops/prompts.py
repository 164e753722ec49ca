"""Presents a run's pending questions and approvals: interactively at a terminal, and otherwise as text."""

import os
import sys
import termios
from textwrap import indent

import anyio

from shipfold.actors.concurrency import run_until
from shipfold.actors.runtime.run_cache import RunLog
from shipfold.bus.connection import Bus
from shipfold.events.errors import InvalidInputError
from shipfold.events.run import UserInputRequested
from shipfold.events.value_objects import Question
from shipfold.ops.exit_status import EXIT_STATUS_BY_STATE
from shipfold.ops.processes import resume
from shipfold.ops.processes.signals import wait_for_termination_signal
from shipfold.ops.queries import run_lookup
from shipfold.ops.runs import user_input
from shipfold.ops.terminal import print_progress
from shipfold.projections.markup import strip_control_characters
from shipfold.projections.scheduler.cap_requests import REDESIGN_OPTION, list_pending_input_requests
from shipfold.projections.state.run import RunState

_MAX_LINE_BYTES = 65536


def is_interactive() -> bool:
    """Return whether both stdin and stderr are terminals."""
    return sys.stdin.isatty() and sys.stderr.isatty()


async def prompt_until_finished(bus: Bus, run_id: str, exit_status: int, as_json: bool) -> int:
    """Prompt for input and resume the run for as long as it stops to wait. Return the final exit status.

    `exit_status` is that of the preceding foreground execution. If the run has halted, or if there is no terminal,
    print the commands that supply the input instead.
    """
    while exit_status in (EXIT_STATUS_BY_STATE["waiting"], EXIT_STATUS_BY_STATE["halted"]):
        run_log = await run_lookup.load_run(bus, run_id)
        can_prompt = run_log.state.state == "waiting" and is_interactive()
        if not (can_prompt and await prompt_for_input(run_log)):
            _print_input_instructions(run_log.state)
            break
        exit_status = await resume.resume_run(bus, run_log, {}, 0, as_json)
    return exit_status


async def resume_and_prompt(bus: Bus, run_log: RunLog, as_json: bool) -> int:
    """Resume the run in the foreground, and prompt for any further input. Return the exit status."""
    exit_status = await resume.resume_run(bus, run_log, {}, 0, as_json)
    return await prompt_until_finished(bus, run_log.state.id, exit_status, as_json)


async def prompt_for_input(run_log: RunLog) -> bool:
    """Prompt for each pending request, until Ctrl-C or Ctrl-D. Return whether any request was answered."""
    has_answered = False
    for request in list_pending_input_requests(run_log.state):
        print_progress(f"\n{request.text}\n")
        try:
            if request.questions:
                await _prompt_for_answers(run_log, request)
            else:
                await _prompt_for_approval(run_log, request)
        except EOFError:
            print_progress()
            break
        except InvalidInputError as error:  # Another client answered first.
            print_progress(str(error))
        has_answered = True
    return has_answered


def format_pending_input(run: RunState) -> str:
    """Return the pending questions and approvals of `run`, with the commands that answer them."""
    requests = list_pending_input_requests(run)
    paragraphs = []
    question_count = 0
    for request in requests:
        paragraphs.append(f"{request.task_id}: {request.text}")
        for question in request.questions:
            question_count += 1
            paragraphs.append(_format_question(question_count, question))
        if not request.questions:
            task_flag = f" --task '{request.task_id}'" if len(requests) > 1 else ""
            approve_command = f"shipfold approve {run.id}{task_flag}"
            paragraphs.append(f'  {approve_command}\n  {approve_command} --no -m "REASON"')
    if question_count:
        placeholders = " ".join(["ANSWER"] * question_count)
        paragraphs.append(f"  shipfold answer {run.id} {placeholders}\n  shipfold answer {run.id} --recommended")
    return "\n\n".join(paragraphs)


def _print_input_instructions(run: RunState) -> None:
    """Print the commands that answer the open requests of `run`, or that choose how to continue at a round cap."""
    requests = list_pending_input_requests(run)
    if not requests:
        return
    if run.input_requests:
        print_progress(f"\n{format_pending_input(run)}")
        return
    options = " | ".join(requests[0].questions[0].options)
    placeholders = " ".join([f"({options})"] * len(requests))
    print_progress(f"\nYou can also choose:  shipfold answer {run.id} {placeholders}")


def _format_question(question_number: int, question: Question) -> str:
    is_numbered = bool(user_input.get_numbered_options(question))
    option_lines = []
    for option_number, option in enumerate(question.options, 1):
        label = f"{option_number})" if is_numbered else "-"
        suffix = " (recommended)" if option == question.recommended else ""
        option_lines.append(f"{label} {option}{suffix}")
    if question.recommended and question.recommended not in question.options:
        option_lines.append(f"recommended: {question.recommended}")
    return "\n".join([f"Q{question_number}. {question.text}", *(indent(line, "    ") for line in option_lines)])


async def _prompt_for_answers(run_log: RunLog, request: UserInputRequested) -> None:
    answers = []
    for question_number, question in enumerate(request.questions, 1):
        print_progress(_format_question(question_number, question))
        answers.append(await _read_valid_answer(run_log.state, request, question))
    message = await _read_line("What should change? > ") if answers == [REDESIGN_OPTION] else ""
    await user_input.submit_selections(run_log, answers, message, request.task_id)


async def _read_valid_answer(run: RunState, request: UserInputRequested, question: Question) -> str:
    """Prompt until the user enters a valid answer to `question`, and return it."""
    prompt = f"[{question.recommended}] > " if question.recommended else "> "
    while True:
        answer = user_input.parse_answer(question, await _read_line(prompt))
        try:
            user_input.validate_answer(run, request, question, answer)
        except InvalidInputError as error:
            print_progress(str(error))
        else:
            return answer


async def _prompt_for_approval(run_log: RunLog, request: UserInputRequested) -> None:
    """Read and record an approval. Any text other than yes or no is a rejection with that text as feedback."""
    response = ""
    while not response:  # An accidental Enter must not approve.
        response = await _read_line("yes, no, or what should change > ")
    is_approved = response.lower() in ("y", "yes")
    message = "" if is_approved or response.lower() in ("n", "no") else response
    await user_input.submit_approval(run_log, is_approved, message, request.task_id)


async def _read_line(prompt: str) -> str:
    """Print `prompt` and read a line without blocking the event loop, so that the bus connection stays open.

    Raises EOFError at the end of input, or on SIGINT or SIGTERM.
    """

    async def read_stdin() -> bytes:
        await anyio.wait_readable(sys.stdin.fileno())
        return os.read(sys.stdin.fileno(), _MAX_LINE_BYTES)

    termios.tcflush(sys.stdin, termios.TCIFLUSH)  # Input that was typed before the prompt is not an answer.
    print(strip_control_characters(prompt), end="", file=sys.stderr, flush=True)
    line = await run_until(read_stdin(), until=wait_for_termination_signal())
    if not line:
        raise EOFError
    return line.decode(errors="replace").strip()
