"""The dashboard in Chromium."""

import json
import re
import threading
from contextlib import contextmanager
from urllib.parse import urlsplit

import pytest
from playwright.async_api import expect

from shipfold.actors.browser import chromium
from shipfold.ops import bootstrap
from shipfold.ops.dashboard.server import serve_dashboard
from shipfold.ops.processes import background
from shipfold.ops.queries import run_lookup
from shipfold.ops.runs import user_input
from tests.support.environment import PLAIN_WORKFLOW
from tests.support.mock_llm import call_tool
from tests.support.prerequisites import skip_if_unavailable
from tests.support.questions import COLOR_QUESTION, RETRIES_QUESTION, read_recorded_answers, start_waiting_run
from tests.support.scripted_model import ScriptedModel, build_finish_call, build_write_calls

TIMEOUT_MILLISECONDS = 90_000
expect.set_options(timeout=TIMEOUT_MILLISECONDS)


@pytest.fixture(autouse=True)
def require_chromium():
    skip_if_unavailable("" if chromium.find_chromium() else "needs Chromium")


@contextmanager
def start_dashboard_process(environment, port=0):
    """Run `shipfold ui` until the context exits, and yield its URL."""
    with environment.start_cli("ui", "--port", str(port), "--json") as process:
        try:
            yield json.loads(process.stdout.readline())["url"]
        finally:
            process.kill()


async def assert_evidence_and_changes_are_shown(page):
    await page.get_by_role("link", name="Evidence").click()
    await expect(page.locator("id=evidence-criterion:C1")).to_contain_text("test_one.T::test_name")
    await page.locator("[data-blob] summary").first.click()
    await expect(page.locator("[data-blob] pre").first).to_contain_text("OK")
    await page.get_by_role("link", name="Changes").click()
    await expect(page.locator(".added").first).to_have_text("+def name():")


async def assert_slider_selects_first_and_last_state(page):
    await page.keyboard.press("t")
    await page.keyboard.press("Home")
    await expect(page.locator("h1")).to_contain_text("running")
    await expect(page.locator(".view")).to_contain_text("Nothing has changed yet")
    await page.keyboard.press("End")
    await expect(page.locator("h1")).to_contain_text("delivered")


async def assert_tabs_fit_narrow_viewport(page):
    await page.set_viewport_size({"width": 360, "height": 700})
    for tab in ("Overview", "Evidence", "Changes", "Tasks", "Events"):
        await page.locator(".tabs").get_by_role("link", name=tab).click()
        await expect(page.locator(f"#{tab.lower()}-view")).to_be_visible()
        assert await page.evaluate("document.documentElement.scrollWidth") == 360, tab


async def test_live_run_with_approval_steering_and_server_restart(environment):
    reply_allowed = threading.Event()

    def delay_second_turn(request):
        if request.turn == 2:
            reply_allowed.wait(200)
            return call_tool("read", path="one.py")

    page_errors = []
    requested_hosts = set()
    async with chromium.launch_page("") as page:
        page.on("pageerror", page_errors.append)
        page.on("request", lambda request: requested_hosts.add(urlsplit(request.url).netloc))
        page.set_default_timeout(TIMEOUT_MILLISECONDS)
        message_field = page.get_by_label("A message for the agents")
        with start_dashboard_process(environment) as url:
            await page.goto(url)
            await expect(page.get_by_text("There is no run yet")).to_be_visible()
            model = ScriptedModel("one", overrides={"build/one#1": delay_second_turn})
            await environment.execute_run(model, "--approve-plan")
            await expect(page.locator(".run")).to_contain_text("waiting")
            await page.keyboard.press("j")
            await page.keyboard.press("Enter")
            await message_field.fill("Unsent draft")
        await expect(page.locator("#connection")).to_have_text("reconnecting")

        with start_dashboard_process(environment, urlsplit(url).port) as restarted_url:
            assert restarted_url == url
            await expect(page.locator("#connection")).to_have_text("live")
            await expect(message_field).to_have_value("Unsent draft")
            transcript = page.locator(".transcript")
            try:
                await page.get_by_role("button", name="Approve").click()  # This must start a worker.
                await page.locator("#running-tasks").get_by_text("build/one#1").click()
                await expect(transcript).to_contain_text("write one.py")
                await page.keyboard.press("s")
                await page.keyboard.type("Keep it small")
                await page.get_by_role("button", name="Send", exact=True).click()
                await expect(page.locator("#toast")).to_contain_text("receive the message at their next turn")
                await expect(transcript).not_to_contain_text("read one.py")
            finally:
                reply_allowed.set()
            await expect(transcript).to_contain_text("read one.py")
            await expect(transcript).to_contain_text("Keep it small")
            await expect(page.locator("h1")).to_contain_text("delivered")

            await assert_evidence_and_changes_are_shown(page)
            await assert_slider_selects_first_and_last_state(page)
            await assert_tabs_fit_narrow_viewport(page)
    assert not page_errors
    assert requested_hosts == {urlsplit(url).netloc}


async def test_halted_run_is_answered_cancelled_and_resumed(environment):
    reply_allowed = threading.Event()

    def fail_two_rounds_then_block(request):
        if not request.task_id.endswith(("#1", "#2")):
            reply_allowed.wait(200)
            return None
        if request.turn == 1:
            return build_write_calls("one", f"wrong {request.task_id[-1]}")
        return build_finish_call()

    workflow_path = environment.directory / "short.toml"
    workflow_path.write_text(PLAIN_WORKFLOW.read_text().replace('rounds = 6\nat_cap = "postmortem"', "rounds = 2"))
    model = ScriptedModel("one", overrides={"build/*": fail_two_rounds_then_block})
    run = await environment.execute_run(model, "--workflow", str(workflow_path))
    status_text = environment.run_cli("status").stdout
    assert re.search(r"(?s)reason .*cap of 2 rounds.*attempts .*build/one#2.*next +shipfold resume", status_text)

    async with chromium.launch_page("") as page:
        page.set_default_timeout(TIMEOUT_MILLISECONDS)
        with start_dashboard_process(environment) as url:
            try:
                await page.goto(f"{url}runs/{run.id}")
                await expect(page.get_by_text("reached its cap of 2 rounds").first).to_be_visible()
                await expect(page.locator(".stage-list")).to_contain_text("round 2 of 2")
                await expect(page.get_by_label("more rounds")).to_have_value(re.compile(r"^\d+$"))
                await page.get_by_role("button", name="Answer").click()
                await expect(page.locator("#running-tasks")).to_contain_text("build/one#3")
                await page.get_by_role("button", name="Cancel", exact=True).click()
                await page.get_by_role("button", name="Cancel the run").click()
                await expect(page.locator("h1")).to_contain_text("cancelled")
            finally:
                reply_allowed.set()
            await page.get_by_role("button", name="Resume").click()
            await expect(page.locator("h1")).to_contain_text("delivered")


async def test_live_update_preserves_input_focus_and_open_sections(environment):
    run = await start_waiting_run(environment, RETRIES_QUESTION, COLOR_QUESTION)
    async with bootstrap.open_bus() as bus, serve_dashboard(bus, 0) as url, chromium.launch_page("") as page:
        page.set_default_timeout(TIMEOUT_MILLISECONDS)
        await page.goto(f"{url}runs/{run.id}/events")
        retries, color = await page.locator("[data-question]").all()
        message_field = page.get_by_label("A message for the agents")
        opened_event = page.locator(f"id={await page.locator('details').first.get_attribute('id')}")
        await opened_event.locator("summary").click()
        await retries.get_by_role("textbox").fill("7")
        await color.get_by_label("blue").check()
        await message_field.fill("Unsent draft")

        await user_input.steer_run(await run_lookup.load_run(bus, run.id), "New event")
        await expect(page.locator("details").first).to_contain_text("steered: New event")
        await expect(page.locator("details[open]")).to_have_id(await opened_event.get_attribute("id"))
        await expect(message_field).to_be_focused()

        # In a past state the form is disabled, so it differs from the current one and is morphed.
        await page.keyboard.press("Tab")
        await page.keyboard.press("t")
        await page.keyboard.press("ArrowLeft")
        await expect(message_field).to_be_disabled()
        await page.keyboard.press("End")
        await expect(message_field).to_be_enabled()
        assert await message_field.input_value() == "Unsent draft"
        assert await retries.get_by_role("textbox").input_value() == "7"
        assert await retries.get_by_label("Other").is_checked()
        assert await color.get_by_label("blue").is_checked()


async def test_question_form_submits_visible_selection(environment, monkeypatch):
    async def skip_resume(*_):
        """Start no detached worker. The answers are in the log before one would start."""

    monkeypatch.setattr(background, "spawn_resume_process", skip_resume)
    size_question = {"text": "Which size?", "options": ["small", "large"], "recommended": "small"}
    multiline_question = {"text": "Which header?", "options": ["none", " two\r\nlines"]}
    run = await start_waiting_run(environment, RETRIES_QUESTION, COLOR_QUESTION, size_question, multiline_question)
    async with bootstrap.open_bus() as bus, serve_dashboard(bus, 0) as url, chromium.launch_page("") as page:
        page.set_default_timeout(TIMEOUT_MILLISECONDS)
        request_methods = []
        page.on("request", lambda request: request_methods.append(request.method))
        await page.goto(f"{url}runs/{run.id}")
        retries, color, size, header = await page.locator("[data-question]").all()
        await header.get_by_label("lines").check()

        await retries.get_by_role("textbox").fill("2")
        await page.keyboard.press("Enter")
        await expect(color.get_by_label("red")).to_be_focused()
        await page.keyboard.press("Enter")
        await expect(size.get_by_label("small")).to_be_focused()
        await color.get_by_role("textbox").fill("green")
        await color.get_by_label("blue").check()
        await size.get_by_role("textbox").fill("2")
        await expect(size.get_by_label("Other")).to_be_checked()
        assert "POST" not in request_methods

        async with page.expect_response(lambda response: response.request.method == "POST") as response_info:
            await page.get_by_role("button", name="Answer").click()
        assert (await response_info.value).ok
    assert await read_recorded_answers(environment, run.id) == [("2", "blue", "2", " two\r\nlines")]


async def test_stale_response_does_not_overwrite_search_text():
    async with bootstrap.open_bus() as bus, serve_dashboard(bus, 0) as url, chromium.launch_page("") as page:
        await page.goto(url)
        await page.get_by_label("Search runs").fill("newer")
        search_text = await page.evaluate(
            """async (url) => {
              const { morphElement } = await import(`${url}static/morph.js`);
              const html = await (await fetch(`${url}?q=new`)).text();
              const staleDocument = new DOMParser().parseFromString(html, "text/html");
              morphElement(document.getElementById("main"), staleDocument.getElementById("main"));
              return document.getElementById("search").value;
            }""",
            url,
        )
    assert search_text == "newer"
