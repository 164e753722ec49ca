"""An agent's browser tools. The app and Chromium start at the first `browser_open`, and stop with the session."""

from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from typing import Annotated, Any
from urllib.parse import urljoin, urlsplit

import anyio
from anyio.abc import TaskGroup, TaskStatus
from msgspec import Meta, Struct
lazy from playwright.async_api import ConsoleMessage, Error, Page, Response

from shipfold.actors.agent.tools.base import Tool, ToolOutput
from shipfold.actors.browser import chromium, network, screenshots
from shipfold.actors.browser.app_server import ServedApp
from shipfold.actors.concurrency import unwrap_exception_group
from shipfold.actors.host_config import HostSettings
from shipfold.actors.sandbox.command import truncate_middle
from shipfold.actors.sandbox.network.proxy import Proxy
from shipfold.bus.blobs import BlobStore
from shipfold.events.errors import InvalidInputError

# Takes the `serve` argument of `browser_open`, which is empty if the agent gave none.
type AppLauncher = Callable[[str], AbstractAsyncContextManager[ServedApp]]
# Takes a tool's arguments. If it returns None, the tool's output is the description of the page.
type PageAction = Callable[[Any], Awaitable[ToolOutput | None]]

RENDER_DELAY_MILLISECONDS = 150
TOOL_TIMEOUT_SECONDS = 60
DEFAULT_VIEWPORT_WIDTH = 1280
VIEWPORT_HEIGHT = 800
MAX_SCREENSHOT_HEIGHT = 4000
MAX_PAGE_MESSAGES = 20

Selector = Annotated[
    str, Meta(description='A Playwright selector: role=button[name="Save"], text=Save, or CSS such as #save.')
]


# The docstring of each of these structs is its tool's description for the model.
class OpenArguments(Struct):
    """Open a page of the app in Chromium, and show its content. Cookies and storage are kept, unless `fresh`."""

    path: Annotated[str, Meta(description="/ is the app's start page, wherever it is served.")] = "/"
    width: Annotated[int, Meta(ge=320, le=2560, description="The viewport width in pixels: 390 is a phone.")] = (
        DEFAULT_VIEWPORT_WIDTH
    )
    fresh: Annotated[bool, Meta(description="Clear cookies and storage first. Server state is kept.")] = False


class ServeAndOpenArguments(OpenArguments):
    __doc__ = OpenArguments.__doc__

    serve: Annotated[str, Meta(description="In the first call: a command that serves the app on $PORT.")] = ""


class ClickArguments(Struct):
    """Click an element, and show the page afterwards."""

    target: Selector
    times: Annotated[int, Meta(ge=1, le=3, description="2 is a double click.")] = 1


class TypeArguments(Struct):
    """Replace the text of a field, or choose an option of a select, and show the page afterwards."""

    target: Selector
    text: str
    then: Annotated[str, Meta(description="A key to press afterwards, such as Enter or Tab.")] = ""


class ReloadArguments(Struct):
    """Reload the page, keeping its cookies and storage, and show it afterwards."""


class BackArguments(Struct):
    """Press the browser's Back button, and show the page afterwards."""


class PressArguments(Struct):
    """Press keys in order on the focused element, and show the page afterwards."""

    keys: Annotated[list[str], Meta(max_length=50, description="Such as Tab, Shift+Tab, Enter or Escape.")]


class ReadArguments(Struct):
    """Show the page as it is now, with any new console errors and failed requests."""


class ScreenshotArguments(Struct):
    """Take a screenshot of the page and look at it."""


class BrowserSession:
    """One agent's Chromium page and the app that it shows. Both run in `task_group`."""

    def __init__(self, host_settings: HostSettings, blobs: BlobStore, task_group: TaskGroup) -> None:
        self._host_settings = host_settings
        self._blobs = blobs
        self._task_group = task_group
        self._page: Page | None = None
        self._app_url = ""
        self._proxy: Proxy | None = None
        # The errors and dialogs since the last description of the page.
        self._page_messages: deque[str] = deque(maxlen=MAX_PAGE_MESSAGES)
        self._screenshot_blobs: set[str] = set()

    def build_tools(self, launch_app: AppLauncher, *, accepts_serve_command: bool = False) -> list[Tool]:
        """Return the browser tools. With `accepts_serve_command`, `browser_open` has a `serve` argument."""
        actions: dict[str, tuple[type[Struct], PageAction]] = {
            "browser_open": (ServeAndOpenArguments if accepts_serve_command else OpenArguments, self._open_path),
            "browser_click": (ClickArguments, self._click_element),
            "browser_type": (TypeArguments, self._type_text),
            "browser_press": (PressArguments, self._press_keys),
            "browser_back": (BackArguments, self._go_back),
            "browser_reload": (ReloadArguments, self._reload_page),
            "browser_read": (ReadArguments, self._read_page),
            screenshots.SCREENSHOT_TOOL_NAME: (ScreenshotArguments, self._take_screenshot),
        }
        return [
            Tool(name, argument_type, partial(self._run_action, action, launch_app), "acts")
            for name, (argument_type, action) in actions.items()
        ]

    async def _run_action(self, action: PageAction, launch_app: AppLauncher, arguments: Struct) -> ToolOutput:
        """Run `action`, starting the app and Chromium if it is the first `browser_open`.

        Raise InvalidInputError if Playwright reports an error or the action exceeds TOOL_TIMEOUT_SECONDS.
        """
        if isinstance(arguments, OpenArguments) and not self._page:
            serve_command = arguments.serve if isinstance(arguments, ServeAndOpenArguments) else ""
            await self._task_group.start(self._run_browser, launch_app(serve_command))
        try:
            with anyio.fail_after(TOOL_TIMEOUT_SECONDS):
                return await action(arguments) or ToolOutput(await self._describe_page())
        except Error as error:
            raise InvalidInputError(truncate_middle(error.message, 1500)) from error
        except TimeoutError as error:
            raise InvalidInputError(f"the page did not respond for {TOOL_TIMEOUT_SECONDS} s") from error

    async def _run_browser(
        self, app_manager: AbstractAsyncContextManager[ServedApp], *, task_status: TaskStatus[None]
    ) -> None:
        """Run the app, the proxy and Chromium until cancelled."""
        with unwrap_exception_group():
            async with app_manager as app:
                self._app_url = app.url
                self._proxy = network.build_proxy(self._host_settings.sandbox, app)
                async with (
                    network.serve_proxy(self._proxy) as chromium_arguments,
                    chromium.launch_page(self._host_settings.chromium, chromium_arguments) as self._page,
                ):
                    self._add_listeners(self._page)
                    task_status.started()
                    await anyio.sleep_forever()

    def _add_listeners(self, page: Page) -> None:
        """Record the denied requests, errors and dialogs of `page`, and accept its dialogs."""
        page.on("request", lambda request: self._record_denial(request.url))
        page.on("websocket", lambda websocket: self._record_denial(websocket.url))
        page.on("pageerror", lambda error: self._record_message(f"uncaught: {error.message}"))
        page.on("dialog", lambda dialog: dialog.accept())
        page.on("dialog", lambda dialog: self._record_message(f"accepted dialog: {dialog.message}"))
        page.on("console", self._record_console_error)

    def _record_message(self, text: str) -> None:
        self._page_messages.append(text[:500])

    def _record_denial(self, url: str) -> None:
        if self._proxy and (denial := network.explain_denial(self._proxy, url)):
            self._record_message(denial)

    def _record_console_error(self, message: ConsoleMessage) -> None:
        source_url = message.location["url"]
        if message.type == "error" and not source_url.endswith("/favicon.ico"):
            self._record_message(f"console: {message.text} {source_url}")

    def _record_error_status(self, response: Response | None) -> None:
        if response and not response.ok:
            self._record_message(f"the page returned HTTP status {response.status}")

    def _get_page(self) -> Page:
        """Return the open page. Raise InvalidInputError before the first `browser_open`."""
        if not self._page:
            raise InvalidInputError("no page is open: call browser_open")
        return self._page

    def _has_app_origin(self, url: str) -> bool:
        return urlsplit(url)[:2] == urlsplit(self._app_url)[:2]

    async def _open_path(self, arguments: OpenArguments) -> None:
        """Navigate to `arguments.path`. Raise InvalidInputError if it resolves outside the app's origin."""
        url = urljoin(self._app_url, arguments.path)
        if not url.startswith(urljoin(self._app_url, ".")):  # A preview's URL may have a path prefix.
            url = urljoin(self._app_url, arguments.path.removeprefix("/"))
        if not self._has_app_origin(url):
            raise InvalidInputError("only the app's own pages can be opened: give a `path` such as /settings")
        if arguments.fresh:
            self._page = await chromium.replace_page(self._get_page())
            self._add_listeners(self._page)
        page = self._get_page()
        await page.set_viewport_size({"width": arguments.width, "height": VIEWPORT_HEIGHT})
        self._record_error_status(await page.goto(url))

    async def _click_element(self, arguments: ClickArguments) -> None:
        await self._get_page().locator(arguments.target).click(click_count=arguments.times)

    async def _type_text(self, arguments: TypeArguments) -> None:
        element = self._get_page().locator(arguments.target)
        if await element.evaluate("element => element.tagName") == "SELECT":
            await element.select_option(arguments.text)
        else:
            await element.fill(arguments.text)
        if arguments.then:
            await element.press(arguments.then)

    async def _press_keys(self, arguments: PressArguments) -> ToolOutput:
        page = self._get_page()
        for key in arguments.keys:
            await page.keyboard.press(key)
        description = await self._describe_page()
        # Unlike `evaluate`, this is retried if a key has started a navigation that destroys the page's context.
        focused_element = await page.wait_for_function("document.activeElement?.outerHTML.slice(0, 200)")
        focused_html = await focused_element.json_value()
        return ToolOutput(f"{description}\nThe focus is on: {str(focused_html)[:200]}")

    async def _go_back(self, _: BackArguments) -> None:
        self._record_error_status(await self._get_page().go_back())

    async def _reload_page(self, _: ReloadArguments) -> None:
        self._record_error_status(await self._get_page().reload())

    async def _read_page(self, _: ReadArguments) -> ToolOutput:
        return ToolOutput(await self._describe_page())

    async def _describe_page(self) -> str:
        """Return the page's title, path and accessibility tree, and consume the recorded messages."""
        page = self._get_page()
        await page.wait_for_timeout(RENDER_DELAY_MILLISECONDS)
        if not self._has_app_origin(page.url):
            return f"The browser has navigated outside the app, to {page.url[:300]}. Use browser_open to return."
        accessibility_tree = await page.locator("html").aria_snapshot()
        message_list = "".join(f"\n- {message}" for message in self._page_messages) or " none"
        self._page_messages.clear()
        heading = f"{await page.title()} at {_get_relative_url(page)}"
        return f"{heading}\n{truncate_middle(accessibility_tree, 8000)}\nErrors and dialogs:{message_list}"

    async def _take_screenshot(self, _: ScreenshotArguments) -> ToolOutput:
        """Store a screenshot as a blob. Raise InvalidInputError if the page is blank or outside the app."""
        page = self._get_page()
        if not self._has_app_origin(page.url):
            raise InvalidInputError("the page is outside the app, so its screenshot is not evidence")
        width = page.viewport_size["width"] if page.viewport_size else DEFAULT_VIEWPORT_WIDTH
        png = await page.screenshot(
            full_page=True, clip={"x": 0, "y": 0, "width": width, "height": MAX_SCREENSHOT_HEIGHT}
        )
        if screenshots.is_blank_screenshot(png):
            raise InvalidInputError("the page is blank or nearly blank, so its screenshot is not evidence")
        blob_name = await self._blobs.store_blob(png)
        label = f"Screenshot {blob_name[: screenshots.ID_LENGTH]} of {_get_relative_url(page)}, {width} px wide."
        if blob_name in self._screenshot_blobs:
            label += " It has the id of an earlier screenshot, because the two are identical."
        self._screenshot_blobs.add(blob_name)
        return ToolOutput(label, (blob_name,))


def _get_relative_url(page: Page) -> str:
    return urlsplit(page.url)._replace(scheme="", netloc="").geturl()[:300]


@asynccontextmanager
async def open_browser_session(host_settings: HostSettings, blobs: BlobStore) -> AsyncIterator[BrowserSession]:
    """Yield a session that stores its screenshots in `blobs`. Its app and Chromium stop when the block exits."""
    with unwrap_exception_group():
        async with anyio.create_task_group() as task_group:
            yield BrowserSession(host_settings, blobs, task_group)
            task_group.cancel_scope.cancel()
