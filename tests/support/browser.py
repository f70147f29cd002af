"""Chromium for browser tests, with its background networking turned off."""

import os
import subprocess
from contextlib import ExitStack, contextmanager

import pytest

from tests.support.loopback import serving
from tests.support.servers import ROOT

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
MARKUP = "<img src=x onerror=alert(1)>"
DESKTOP = {"width": 1280, "height": 800}
PHONE = {"width": 375, "height": 740}


def expect(actual):
    """Playwright's `expect`. Tests without a browser do not pay for the import."""
    from playwright.sync_api import expect

    expect.set_options(timeout=60_000)
    return expect(actual)


@pytest.fixture(scope="module")
def chromium():
    """One browser for a test file. While it runs, `asyncio.run` fails in the main thread."""
    from playwright.sync_api import sync_playwright

    path = subprocess.check_output([ROOT / "scripts/install-browser"], text=True).strip()
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=path or None, args=FLAGS, chromium_sandbox=os.geteuid() != 0
        )
        yield browser
        browser.close()


@pytest.fixture
def complaints():
    """Script errors, error statuses, dialogs and requests to other hosts. None may be left."""
    found = []
    yield found
    assert found == []


@pytest.fixture
def open_page(chromium, complaints):
    """Opens a page with cookies of its own. `expected` lists the error statuses to allow."""

    def open_(expected=(), **options):
        def on_console(message):
            allowed = any(f"status of {status} " in message.text for status in expected)
            if message.type in ("error", "warning") and not allowed:
                complaints.append(message.text)

        def on_request(request):
            if "//127.0.0.1:" not in request.url:
                complaints.append(request.url)

        context = cleanup.enter_context(chromium.new_context(**options))
        context.set_default_timeout(60_000)
        context.on("console", on_console)
        context.on("weberror", lambda failure: complaints.append(failure.error))
        context.on("dialog", complaints.append)
        context.on("request", on_request)
        return context.new_page()

    with ExitStack() as cleanup:
        yield open_


@contextmanager
def served(app):
    """Serve an app, such as `site.app`, and yield its URL."""
    with serving(app) as (host, port):
        yield f"http://{host}:{port}"


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def press(page, name):
    """Like `follow`, it waits for the page's scripts, which Playwright does not."""
    page.wait_for_load_state()
    button(page, name).click()


def follow(page, link):
    page.get_by_role("link", name=link, exact=True).click()
    page.wait_for_load_state()


def sign_in(page, url, key):
    page.goto(f"{url}/sign-in")
    page.get_by_label("Developer key").fill(key)
    page.get_by_role("button", name="Sign in").click()
    expect(page.get_by_role("button", name="Sign out")).to_be_visible()


def look(page, name):
    """No page is wider than its screen, or shows users' markup as anything but text."""
    page.wait_for_load_state()
    size = page.viewport_size
    for kind, viewport in (("desktop", DESKTOP), ("phone", PHONE)):
        page.set_viewport_size(viewport)
        assert page.evaluate("document.documentElement.scrollWidth") <= viewport["width"], name
        if folder := os.getenv("SCREENSHOTS"):
            page.screenshot(path=f"{folder}/{name}-{kind}.png", full_page=True)
    page.set_viewport_size(size)
    assert page.locator("main img").count() == 0
