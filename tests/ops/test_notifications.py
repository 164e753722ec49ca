"""Notifications through a command and a webhook."""

import json
import threading

import pytest

from shipfold.ops import notifications
from tests.support.mock_forge import serve_mock_forge
from tests.support.mock_llm import call_tool
from tests.support.questions import (
    APPROVAL_STAGE,
    COLOR_QUESTION,
    NAME_QUESTION,
    create_questioning_model,
    write_question_workflow,
)
from tests.support.scripted_model import ScriptedModel


def configure_notifications(environment, **channels):
    lines = [f'notify.{channel} = "{value}"\n' for channel, value in channels.items()]
    (environment.directory / "user.toml").write_text("".join(lines))


def decode_webhook_bodies(server):
    return [json.loads(body) for _, body in server.webhook_requests]


async def test_each_channel_receives_each_notification_once(environment):
    output_path = environment.directory / "notifications"
    with serve_mock_forge() as server:
        command = f"cat >> {output_path}; echo >> {output_path}"
        configure_notifications(environment, command=command, webhook=f"{server.url}/hook")
        model = create_questioning_model(COLOR_QUESTION, NAME_QUESTION)
        run = await environment.execute_run(model, *write_question_workflow())
        assert (await environment.resume_run()).state == "waiting"
        assert environment.run_cli_json("answer", run.id, "2", "Hats")["state"] == "delivered"
        await environment.resume_run()

    received = [json.loads(line) for line in output_path.read_text().splitlines()]
    assert [notification["state"] for notification in received] == ["progress", "waiting", "delivered"]
    assert received[0]["reason"] == "Planned a"
    assert received[1]["next"] == f"shipfold answer {run.id}"
    assert [body["id"] for body in decode_webhook_bodies(server)] == [
        notification["id"] for notification in received
    ]


@pytest.mark.parametrize(("final_command", "expected_attempt_count"), [("exit 1", 3), ("exec sleep 60", 1)])
async def test_failed_command_is_retried_but_timeout_is_not(
    environment, monkeypatch, final_command, expected_attempt_count
):
    monkeypatch.setattr(notifications, "NOTIFY_TIMEOUT_SECONDS", 1)
    output_path = environment.directory / "attempts"
    configure_notifications(environment, command=f"echo >> {output_path}; {final_command}")
    await environment.execute_run(ScriptedModel("a"), *write_question_workflow(before_plan=APPROVAL_STAGE))
    await environment.resume_run()
    assert output_path.read_text() == "\n" * expected_attempt_count


async def test_announcement_is_sent_while_run_is_running(environment):
    webhook_called = threading.Event()
    wait_results = []

    def block_after_webhook(_request):
        wait_results.append(webhook_called.wait(30))
        return call_tool("blocked", reason="no")

    with serve_mock_forge() as server:
        server.after_write = webhook_called.set
        configure_notifications(environment, webhook=f"{server.url}/hook")
        model = ScriptedModel("a", overrides={"a#1": block_after_webhook})
        await environment.execute_run(model, *write_question_workflow())
    assert wait_results == [True]
    assert [body["state"] for body in decode_webhook_bodies(server)] == ["progress", "halted"]


def test_actor_process_sends_escaped_notification_for_submitted_run(environment):
    webhook_called = threading.Event()
    workflow_flags = write_question_workflow(before_plan=f'{APPROVAL_STAGE}prompt = "<!channel> May I?"\n')
    with serve_mock_forge() as server:
        server.after_write = webhook_called.set
        configure_notifications(environment, webhook=f"{server.url}/hook")
        with environment.start_cli("actor", "planner") as actor:
            try:
                arguments = environment.prepare_run_arguments(ScriptedModel("a"))
                run_id = environment.run_cli_json("submit", *arguments, *workflow_flags)["run"]
                assert webhook_called.wait(200)
            finally:
                actor.terminate()
    text = decode_webhook_bodies(server)[0]["text"]
    assert f"shipfold approve {run_id}" in text
    assert "&lt;!channel&gt; May I?" in text
