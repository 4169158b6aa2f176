"""The system's Chromium, kept off the network."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright
from servers import KEY

expect.set_options(timeout=30_000)
NAMES = ("chromium", "chromium-browser", "google-chrome")
CHROMIUM = os.environ.get("SAPWOOD_TEST_CHROMIUM") or next(filter(None, map(shutil.which, NAMES)), None)
QUIET = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]


@contextmanager
def chromium():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)
        yield browser
        browser.close()


@contextmanager
def strict_page(browser):
    """Any error in the console fails the test, and so does a request to another machine."""
    context, errors = browser.new_context(http_credentials={"username": "any", "password": KEY}), []
    page, local = context.new_page(), ("http://127.0.0.1", "file:", "data:")
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: request.url.startswith(local) or errors.append(request))
    yield page
    context.close()
    assert not errors


def canvas_of(page, title, place=0):
    return page.locator(".chart", has=page.get_by_text(title, exact=True)).nth(place).locator("canvas[width]")


def plotted(page, title, axis="y", place=0):
    """The values of each line on a chart. A run has one line more for each break."""
    lines = "(c, axis) => Chart.getChart(c).data.datasets.filter(d => !d.isEdge).map(d => d.data.map(p => p[axis]))"
    return canvas_of(page, title, place).evaluate(lines, axis)


def apart(function, *arguments):
    """Playwright keeps an event loop running on its thread."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()
