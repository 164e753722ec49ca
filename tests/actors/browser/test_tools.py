"""The browser tools, in a real Chromium."""

import socket

from shipfold.actors.browser import chromium
from shipfold.actors.browser.tools import OpenArguments, PressArguments, open_browser_session
from shipfold.actors.review.judge_browser import serve_commit
from tests.support.prerequisites import skip_if_unavailable
from tests.support.task_fixture import open_task_context

NAVIGATION_COUNT = 8


async def test_key_press_that_navigates_returns_new_page(environment):
    skip_if_unavailable("" if chromium.find_chromium() else "Chromium is not installed")
    environment.commit_files({"index.html": '<a href="/next.html">Next</a>', "next.html": "<h1>Second page</h1>"})
    async with (
        open_task_context(environment) as context,
        open_browser_session(context.host_settings, context.bus.blobs) as session,
    ):
        with socket.create_server(("127.0.0.1", 0)) as placeholder:
            context.ports = (placeholder.getsockname()[1],)
        command = "python3 -m http.server $PORT"
        tools = session.build_tools(lambda _: serve_commit(context, context.run.start_event.base, command))
        handlers = {tool.name: tool.handler for tool in tools}
        for _ in range(NAVIGATION_COUNT):
            await handlers["browser_open"](OpenArguments())
            output = await handlers["browser_press"](PressArguments(["Tab", "Enter"]))
            assert "Second page" in output.text
