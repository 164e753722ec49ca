"""Finds and launches Chromium."""

import os
import shutil
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

import anyio
lazy from playwright.async_api import Browser, Error, Page, async_playwright

from shipfold.events.errors import HaltError

EXECUTABLE_NAMES = (
    *("chromium", "chromium-browser", "google-chrome", "google-chrome-stable"),
    "/Applications/Google Chrome.app/Contents/MacOS/Google Chrome",
)
ACTION_TIMEOUT_SECONDS = 15
CLOSE_TIMEOUT_SECONDS = 5


def find_chromium(configured_executable: str = "") -> str | None:
    """Return the path of `configured_executable`, or of a default browser if that is empty. None if not found."""
    names = [configured_executable] if configured_executable else EXECUTABLE_NAMES
    for name in names:
        if path := shutil.which(name):
            return path
    return None


@asynccontextmanager
async def launch_page(configured_executable: str, arguments: Sequence[str] = ()) -> AsyncIterator[Page]:
    """Launch Chromium with `arguments`, an empty profile and no credentials in its environment, and yield a page.

    Raise HaltError if Chromium is not found or fails to start.
    """
    executable = find_chromium(configured_executable)
    if not executable:
        raise HaltError(
            "the task requires a browser, and no Chromium was found: install chromium, or give its path in the "
            "setting `chromium`"
        )
    driver = await async_playwright().start()
    try:
        try:
            browser = await driver.chromium.launch(
                executable_path=executable,
                chromium_sandbox=os.geteuid() != 0,  # As root, Chromium starts only without its sandbox.
                env={name: os.environ[name] for name in ("PATH", "HOME", "LANG") if name in os.environ},
                args=["--disable-quic", *arguments],
            )
        except Error as error:
            raise HaltError(f"{executable} failed to start: {error.message[:600]}") from error
        yield await _create_page(browser)
    finally:
        with anyio.move_on_after(CLOSE_TIMEOUT_SECONDS, shield=True):
            await driver.stop()


async def replace_page(page: Page) -> Page:
    """Close `page`, and return a new page of the same browser with no cookies or storage."""
    browser = page.context.browser
    assert browser
    await page.close()
    return await _create_page(browser)


async def _create_page(browser: Browser) -> Page:
    page = await browser.new_page(accept_downloads=False)
    page.set_default_timeout(ACTION_TIMEOUT_SECONDS * 1000)
    return page
