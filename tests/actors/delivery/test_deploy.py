"""Deploys to a mock server on the loopback interface."""

import json
import os
import re
import signal

import pytest

from shipfold.events.errors import InvalidInputError
from shipfold.ops import bootstrap
from shipfold.ops.queries import run_lookup
from shipfold.ops.runs import user_input
from tests.support.mock_forge import serve_mock_forge, write_short_workflow
from tests.support.scripted_model import GATE, ScriptedModel

PREVIEW_STAGE = '[stage.preview]\nkind = "deliver"\nto = "preview"\n'
PRODUCTION_STAGE = PREVIEW_STAGE.replace("preview", "production")
TOKEN = "a-token-for-deploys"


@pytest.fixture
def site(environment, monkeypatch):
    environment.commit_files({"notes.txt": "mine\n"})
    monkeypatch.setenv("SITE_TOKEN", TOKEN)
    with serve_mock_forge() as server:
        yield server


def configure_deploy(environment, site, destination, command_suffix="", **overrides):
    body = "(os.environ['SITE_TOKEN'] + open('a.py').read()).encode()"
    post_source = f"import os, sys, urllib.request as u; u.urlopen(sys.argv[1], {body})"
    url = f"{site.url}/{destination}"
    command = f'python -c "{post_source}" {url} && echo "live at {url}." {command_suffix}'
    table = {"command": command, "env": ["SITE_TOKEN"], "url_seconds": 0.2} | overrides
    with (environment.directory / "user.toml").open("a") as file:
        file.write(
            f"[deploy.{destination}]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in table.items())
        )


async def submit_and_resume(environment, submit_input, *arguments):
    async with bootstrap.open_bus() as bus:
        await submit_input(await run_lookup.load_run(bus, None), *arguments)
    return await environment.resume_run()


async def test_production_deploy_requires_approval_in_autonomous_run(environment, site):
    with pytest.raises(InvalidInputError, match=r"set deploy\.preview\.command"):
        await environment.execute_run(ScriptedModel("a"), *write_short_workflow(PREVIEW_STAGE))
    configure_deploy(environment, site, "preview")
    configure_deploy(environment, site, "production")
    gate_without_token = f'test -z "$SITE_TOKEN" && {GATE}'
    run = await environment.execute_run(
        ScriptedModel("a"),
        *write_short_workflow(PREVIEW_STAGE + PRODUCTION_STAGE),
        "--autonomous",
        gate=gate_without_token,
    )
    assert (run.state, run.deployment_url, [path for path, _ in site.webhook_requests]) == (
        "waiting",
        f"{site.url}/preview",
        ["/preview"],
    )
    assert ((await environment.resume_run()).state, len(site.webhook_requests)) == ("waiting", 1)
    run = await submit_and_resume(environment, user_input.submit_approval)
    assert (run.state, run.deployment_url) == ("delivered", f"{site.url}/production")
    assert site.webhook_requests[1:] == [("/production", TOKEN + "def name():\n    return 'a'\n")]


async def test_deploy_fails_if_url_returns_error(environment, site):
    configure_deploy(environment, site, "preview")
    site.response_status = 502
    run = await environment.execute_run(ScriptedModel("a"), *write_short_workflow(PREVIEW_STAGE))
    assert run.state == "halted"
    assert "responds with status 502" in run.stop_event.reason


async def test_deploy_is_sandboxed_and_credentials_are_redacted(environment, site):
    configure_deploy(environment, site, "preview", f"; echo $SITE_TOKEN; cat {environment.repo}/notes.txt")
    run = await environment.execute_run(ScriptedModel("a"), *write_short_workflow(PREVIEW_STAGE))
    assert run.state == "halted"
    assert "[redacted:SITE_TOKEN]" in run.stop_event.reason
    assert re.search("notes.txt: (No such file|Permission denied)", run.stop_event.reason)
    assert TOKEN not in repr([await environment.read_events(run.id, task) for task in (None, *run.tasks)])


@pytest.mark.parametrize("has_status_command", [True, False])
async def test_interrupted_deploy_is_not_repeated_without_confirmation(environment, site, has_status_command):
    overrides = {"deployed": "true"} if has_status_command else {}
    configure_deploy(environment, site, "preview", url=site.url, **overrides)
    with environment.start_cli(
        "run", *environment.prepare_run_arguments(ScriptedModel("a")), *write_short_workflow(PREVIEW_STAGE)
    ) as process:
        site.after_write = lambda: os.kill(process.pid, signal.SIGKILL)
        assert process.wait(200) == -signal.SIGKILL, process.stderr.read()
    site.after_write = lambda: None
    run = await environment.resume_run()
    if not has_status_command:
        assert run.state == "waiting"
        assert "interrupted" in run.input_requests[0].text
        run = await submit_and_resume(environment, user_input.submit_answers, ["done"])
    assert (run.state, len(site.webhook_requests)) == ("delivered", 1)


@pytest.mark.parametrize("suffix", ["; python -B a.py", "; make publish"])
async def test_deploy_waits_for_approval_of_script_changed_by_run(environment, site, suffix):
    environment.commit_files(
        {"release.sh": "DEBUG=1 python3 'a.py'\n", "Makefile": "publish:\n\t@sh release.sh\n"}
    )
    configure_deploy(environment, site, "preview", suffix)
    run = await environment.execute_run(ScriptedModel("a"), *write_short_workflow(PREVIEW_STAGE))
    assert (run.state, site.webhook_requests) == ("waiting", [])
    assert "runs a.py, which this run changed" in run.input_requests[0].text
    assert "SITE_TOKEN" in run.input_requests[0].text
    with pytest.raises(InvalidInputError, match="approved"):
        await submit_and_resume(environment, user_input.submit_answers, ["no"])
    assert ((await environment.resume_run()).state, site.webhook_requests) == ("waiting", [])
    run = await submit_and_resume(environment, user_input.submit_answers, ["approved"])
    assert (run.state, len(site.webhook_requests)) == ("delivered", 1)
