"""Agents' browser tools and screenshot evidence, in a real Chromium."""

import os
import re
import sys

import pytest

from shipfold.actors.browser import chromium, screenshots
from tests.support.mock_llm import call_tool
from tests.support.scripted_model import ScriptedModel, build_finish_call, build_write_calls

pytestmark = pytest.mark.skipif(
    not chromium.find_chromium() and not os.environ.get("CI"), reason="requires Chromium"
)

SERVE_COMMAND = f"{sys.executable} -m http.server $PORT --bind 127.0.0.1"
WAIT_FOR_PORT_COMMAND = "until echo 2>/dev/null >/dev/tcp/127.0.0.1/$PORT; do sleep 0.05; done"
PAGE_TEMPLATE = """<title>Greeter</title><h1>A page that greets whoever asks it to, by their own name</h1>
<label>Name <input id="name"></label> <button onclick="{handler}()">Greet</button> <p id="greeting">Nobody yet</p>
<script>function greet() {{ greeting.textContent = "Hello, " + document.querySelector("#name").value }}
document.write("Visit " + (localStorage.visits = +(localStorage.visits ?? 0) + 1))</script>
"""


def build_screen_model(overrides):
    script = ScriptedModel("one", overrides=overrides)
    script.overrides["plan#1"] = [build_finish_call(items=[script.build_plan_items()[0] | {"tags": ["screen"]}])]
    return script


def build_verdict(met, *screenshot_ids):
    citations = {"files": ["index.html"], "tests": ["test_one.T::test_name"], "screenshots": list(screenshot_ids)}
    return build_finish_call(
        findings=[], evidence=[{"criterion": "C1", "met": met, "reason": "I clicked Greet", **citations}]
    )


def verify_in_browser(request):
    """Act as a verifier whose verdict depends only on the page's behaviour."""
    if request.turn == 1:
        return [
            call_tool("browser_open", serve=SERVE_COMMAND),
            call_tool("browser_reload"),
            call_tool("browser_open", fresh=True),
            call_tool("browser_type", target="#name", text="world"),
            call_tool("browser_click", target='role=button[name="Greet"]'),
            call_tool("browser_open", path="/test_one.py/"),
            call_tool("browser_back"),
            call_tool("browser_type", target="#name", text="keys"),
            call_tool("browser_press", keys=["Tab", "Enter"]),
            call_tool("browser_screenshot"),
            call_tool("browser_screenshot"),
        ]
    transcript = str(request.body["messages"][2:])
    return build_verdict(
        "Hello, world" in transcript and "Hello, keys" in transcript, re.search(r"Screenshot (\w+)", transcript)[1]
    )


async def test_verifier_rejects_broken_button_although_tests_pass(environment):
    def build_page_write(handler):
        return call_tool("write", path="index.html", content=PAGE_TEMPLATE.format(handler=handler))

    repair_calls = [
        build_page_write("greet"),
        call_tool("background", name="app", command=SERVE_COMMAND, wait=0),
        call_tool("run", command=WAIT_FOR_PORT_COMMAND),
        call_tool("browser_open"),
    ]
    build_replies = {
        "build/one#1": [[*build_write_calls("one"), build_page_write("gret")], build_finish_call()],
        "build/one#2": [repair_calls, build_finish_call()],
    }
    run = await environment.execute_run(build_screen_model({**build_replies, "verify/*": verify_in_browser}))
    assert run.tasks["gate/one#1"].result.passed
    assert "Greeter at /" in environment.model.get_task_requests("build/one#2")[1].last_message
    assert [run.tasks[f"verify/one#{attempt}"].result.verdict for attempt in (1, 2)] == ["fix", "ship"]
    transcript = str(environment.model.get_task_requests("verify/one#1")[1].body["messages"])
    assert "The focus is on: <button" in transcript
    assert "gret is not defined" in transcript and "data:image/png;base64," in transcript
    assert re.findall(r"Visit (\d)", transcript.partition("'role': 'tool'")[2])[:3] == ["1", "2", "1"]
    assert re.search(r"Image 1 of this turn.*the two are identical.*Image 2 of this turn", transcript)
    assert run.state == "delivered"
    assert len(run.review.verdicts["C1"].evidence.screenshots[0]) == 64


async def test_invalid_screenshots_are_rejected_as_evidence(environment):
    replies = [
        build_verdict(True),
        build_verdict(True, "shot.png"),
        call_tool("browser_open", path="file:///etc/passwd"),
        [call_tool("browser_open"), call_tool("browser_screenshot")],
        call_tool("blocked", reason="there is nothing to see"),
    ]
    blank_page_write = call_tool("write", path="index.html", content='<body style="background: #123456">')
    script = build_screen_model(
        {
            "build/one#1": [[*build_write_calls("one"), blank_page_write], build_finish_call()],
            "verify/one#1": replies,
        }
    )
    script.overrides["verify/one#2"] = replies[-1:]
    run = await environment.execute_run(script, "--set", f"gates.serve={SERVE_COMMAND}")
    tool_results = [request.last_message for request in environment.model.get_task_requests("verify/one#1")[1:]]
    expected_errors = ("about a screen", "not the id", "app's own pages", "blank")
    for tool_result, expected_error in zip(tool_results, expected_errors, strict=True):
        assert expected_error in tool_result
    assert run.state == "halted"


async def test_single_colour_screenshot_is_blank_and_text_screenshot_is_not():
    async with chromium.launch_page("") as page:
        await page.set_viewport_size({"width": 2500, "height": 2000})
        empty_png = await page.screenshot()
        await page.set_content("<p>One line</p>")
        text_png = await page.screenshot()
    assert len(empty_png) > screenshots.MIN_SCREENSHOT_BYTES
    assert screenshots.is_blank_screenshot(empty_png)
    assert not screenshots.is_blank_screenshot(text_png)
