"""Interactive prompts on a terminal."""

import json

from tests.support.pseudo_terminal import run_cli_on_terminal
from tests.support.questions import (
    COLOR_QUESTION,
    NAME_QUESTION,
    RETRIES_QUESTION,
    create_questioning_model,
    read_recorded_answers,
    start_waiting_run,
    write_question_workflow,
)

CTRL_D = b"\x04"


def test_run_prompts_for_answers_and_approval(environment):
    arguments = environment.prepare_run_arguments(create_questioning_model(COLOR_QUESTION, NAME_QUESTION))
    responses = [(b"[red] > ", b"\n"), (b"\n> ", b"Hats\n"), (b"should change > ", b"y\n")]
    exit_status, output = run_cli_on_terminal(
        environment, "run", *arguments, *write_question_workflow(), "--approve-plan", responses=responses
    )
    assert exit_status == 0
    assert "- a: Add a" in output
    assert "Answer: red" in json.dumps([request.body for request in environment.model.get_task_requests("a#1")])


async def test_numeric_options_are_not_numbered(environment):
    run = await start_waiting_run(environment, RETRIES_QUESTION, COLOR_QUESTION)
    responses = [(b"[3] > ", b"2\n"), (b"[red] > ", b"2\n"), (b"should change > ", CTRL_D)]
    exit_status, output = run_cli_on_terminal(environment, "answer", run.id, responses=responses)
    assert exit_status == 4
    assert "- 5\r\n" in output
    assert "2) blue" in output
    assert await read_recorded_answers(environment, run.id) == [("2", "blue")]
