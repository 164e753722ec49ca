"""The dashboard's HTTP responses and the HTML report: authentication, escaping and content types."""

import re
from base64 import b64encode
from contextlib import asynccontextmanager
from urllib.parse import urlsplit

import httpx

from shipfold.events.results import JudgeResult
from shipfold.events.value_objects import Evidence
from shipfold.ops import bootstrap
from shipfold.ops.dashboard.server import serve_dashboard
from shipfold.ops.paths import get_home_directory
from shipfold.ops.views import html_report
from tests.support.decider import DeciderHarness
from tests.support.environment import PLAIN_WORKFLOW
from tests.support.mock_llm import call_tool
from tests.support.scripted_model import (
    ScriptedModel,
    build_finding,
    build_finish_call,
    build_spec,
    build_write_calls,
)

UNSAFE_TEXT = "<img src=x id=injected><b>bold</b>\x1b[2J"
STEER_ACTION = {"operation": "steer", "message": "x"}


@asynccontextmanager
async def open_dashboard():
    """Yield the bus, the URL of a dashboard in this process, and an HTTP client."""
    async with (
        bootstrap.open_bus() as bus,
        serve_dashboard(bus, 0) as url,
        httpx.AsyncClient(trust_env=False) as client,
    ):
        yield bus, url, client


def get_origin(url):
    return f"http://{urlsplit(url).netloc}"


def create_model_with_unsafe_output():
    """Return a scripted model that puts UNSAFE_TEXT in a file, a summary and a finding."""
    model = ScriptedModel("one")
    finding = build_finding("one.py", UNSAFE_TEXT, "minor")
    model.overrides = {
        "build/*": [
            [*build_write_calls("one"), call_tool("write", path="one.txt", content=UNSAFE_TEXT)],
            build_finish_call(summary=UNSAFE_TEXT),
        ],
        "review/*": lambda request: model.build_verdict(request, findings=[finding]),
    }
    return model


async def test_screenshot_is_served_as_image_and_embedded_in_report():
    image = html_report.PNG_SIGNATURE + b"pixels"
    async with open_dashboard() as (bus, url, client):
        image_blob = await bus.blobs.store_blob(image)
        script_blob = await bus.blobs.store_blob(b"<script></script>")
        responses = [await client.get(f"{url}blobs/{name}") for name in (image_blob, script_blob)]
        evidence = Evidence("C1", True, "Seen.", screenshots=(image_blob, "0" * 64))
        harness = DeciderHarness(PLAIN_WORKFLOW.read_text())
        run = harness.run_until(verify=JudgeResult("ship", "c", evidence=(evidence,))).run
        html = await html_report.render_html_report(bus, run)
    media_types = [response.headers["Content-Type"].partition(";")[0] for response in responses]
    assert media_types == ["image/png", "text/plain"]
    assert f'<img src="data:image/png;base64,{b64encode(image).decode()}"' in html
    assert "no longer stored" in html


async def test_request_with_invalid_token_host_or_origin_is_forbidden():
    async with open_dashboard() as (_, url, client):
        responses = [
            await client.get(f"{get_origin(url)}/runs/r"),
            await client.get(f"{get_origin(url)}/{'0' * 32}/"),
            await client.get(url, headers={"Host": "example.test"}),
            await client.get(url, headers={"Origin": "http://example.test"}),
            await client.post(f"{url}runs/r", json=STEER_ACTION),
            await client.post(f"{url}runs/r", json=STEER_ACTION, headers={"Origin": "http://localhost"}),
        ]
        assert [response.status_code for response in responses] == [403] * 6
        assert "there is no run" in (await client.get(f"{url}runs/r")).text
    assert urlsplit(url).hostname == "127.0.0.1"
    assert (get_home_directory() / "ui.token").stat().st_mode & 0o077 == 0


async def test_pages_and_reports_of_delivered_run_escape_untrusted_text(environment):
    spec_text = build_spec("one").replace("Name things", "Name \\<b\\>bold things")
    run = await environment.execute_run(create_model_with_unsafe_output(), spec_text=spec_text)
    assert run.state == "delivered"
    async with open_dashboard() as (_, url, client):
        run_url = f"{url}runs/{run.id}"
        for path in ("", "/evidence", "/changes", "/tasks?task=build/one%231", "/events", "/report"):
            html = (await client.get(run_url + path)).raise_for_status().text
            assert "&lt;img src=x" in html, path
            for unescaped_text in ("<img src=x", "<b>bold", "\x1b"):
                assert unescaped_text not in html, path
        for position in range(1, len(await environment.read_events(run.id)) + 1):
            (await client.get(run_url, params={"at": position})).raise_for_status()
        response = await client.post(run_url, json=STEER_ACTION, headers={"Origin": get_origin(url)})
        assert response.status_code == 400
        assert "has ended" in response.text

    assert environment.run_cli_json("report", "-o", "report.html")["criteria"][0]["standing"] == "met"
    html = (environment.directory / "report.html").read_text()
    assert "+def name():" in html
    assert not re.search(r"<(script|link)|(href|src)=\"(?!data:)", html)
    stages = {statistics["stage"]: statistics for statistics in environment.run_cli_json("report", "--stages")}
    assert (stages["review"]["findings"], stages["review"]["hits"], stages["build"]["hits"]) == (1, 0, None)
    assert environment.run_cli_json("list")[0]["met"] == 1
