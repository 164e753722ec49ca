"""Parsing, validating and recording answers and steering messages."""

import json
import threading

import anyio
import pytest

from shipfold.events.errors import InvalidInputError
from shipfold.events.value_objects import Question
from shipfold.ops import bootstrap
from shipfold.ops.queries import run_lookup
from shipfold.ops.runs import user_input
from tests.support.mock_forge import write_short_workflow
from tests.support.questions import (
    COLOR_QUESTION,
    NAME_QUESTION,
    RETRIES_QUESTION,
    create_questioning_model,
    read_recorded_answers,
    start_waiting_run,
    write_question_workflow,
)
from tests.support.scripted_model import ScriptedModel, build_write_calls


def list_request_bodies(environment, task_id):
    return [json.dumps(request.body) for request in environment.model.get_task_requests(task_id)]


@pytest.mark.parametrize(
    ("question", "text", "expected"),
    [
        (Question("?", ("3", "5", "10")), "2", "2"),
        (Question("?", ("3", "5", "10")), "3", "3"),
        (Question("?", ("2 spaces", "4 spaces")), "2", "2"),
        (Question("?", ("red", "blue")), "2", "blue"),
        (Question("?", ("red", "blue")), " BLUE ", "blue"),
        (Question("?", ("id", "ID")), "id", "id"),
        (Question("?", ("none", "unlimited"), "2"), "", "2"),
    ],
)
def test_parse_answer_resolves_text_to_expected_answer(question, text, expected):
    assert user_input.parse_answer(question, text) == expected


async def test_answer_command_reads_number_literally_if_options_are_numeric(environment):
    run = await start_waiting_run(environment, RETRIES_QUESTION, COLOR_QUESTION)
    environment.run_cli_json("answer", run.id, "2", "2", expected_status=4)
    assert await read_recorded_answers(environment, run.id) == [("2", "blue")]


async def test_noninteractive_run_waits_until_valid_answers_are_submitted(environment):
    model = create_questioning_model(COLOR_QUESTION, NAME_QUESTION)
    run = await environment.execute_run(model, *write_question_workflow())
    result = environment.run_cli("answer", run.id)
    assert (run.state, result.returncode) == ("waiting", 4)
    assert "1) red (recommended)" in result.stderr
    assert f"shipfold answer {run.id} ANSWER ANSWER" in result.stderr

    async with bootstrap.open_bus() as bus:
        run_log = await run_lookup.load_run(bus, run.id)
        with pytest.raises(InvalidInputError, match="got 1 answer for 2 questions"):
            await user_input.submit_answers(run_log, ["red"])
        with pytest.raises(InvalidInputError, match="expected a non-empty answer"):
            await user_input.submit_answers(run_log, ["red", ""])
        with pytest.raises(InvalidInputError, match="use: shipfold answer"):
            await user_input.submit_approval(run_log)

    assert environment.run_cli_json("answer", run.id, "2", "Hats & Co")["state"] == "delivered"
    request_text = "\n".join(list_request_bodies(environment, "a#1"))
    assert "Answer: blue" in request_text
    assert "Hats & Co" in request_text


async def test_steering_message_reaches_agent_at_next_turn(environment):
    build_started = threading.Event()
    message_recorded = threading.Event()

    def reply_after_steering(request):
        build_started.set()
        message_recorded.wait(200)
        return build_write_calls("a") if request.turn == 1 else None

    async def steer_during_build():
        await anyio.to_thread.run_sync(build_started.wait)
        async with bootstrap.open_bus() as bus:
            await user_input.steer_run(await run_lookup.load_run(bus, None), "Keep it short")
        message_recorded.set()

    model = ScriptedModel("a", overrides={"a#1": reply_after_steering})
    async with anyio.create_task_group() as task_group:
        task_group.start_soon(steer_during_build)
        run = await environment.execute_run(model, *write_short_workflow())
    assert ["Keep it short" in body for body in list_request_bodies(environment, "a#1")] == [False, True]
    assert f"run --from {run.id}" in environment.run_cli_json("steer", run.id, "More", expected_status=2)["error"]
