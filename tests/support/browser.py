"""Chromium for browser tests, with its background networking turned off."""

import os
import subprocess
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from tests.support.servers import ROOT

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@contextmanager
def chromium():
    path = subprocess.check_output([ROOT / "scripts/install-browser"], text=True).strip()
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=path or None, args=FLAGS, chromium_sandbox=os.geteuid() != 0
        )
        yield browser
        browser.close()


def open_page(browser, errors, **options):
    """Open a page. Script errors, dialogs and non-loopback requests are appended to `errors`."""

    def on_console(message):
        if message.type in ("error", "warning"):
            errors.append(message.text)

    def on_request(request):
        if "//127.0.0.1:" not in request.url:
            errors.append(request.url)

    page = browser.new_context(**options).new_page()
    page.set_default_timeout(60_000)
    page.on("console", on_console)
    page.on("pageerror", errors.append)
    page.on("dialog", errors.append)
    page.on("request", on_request)
    return page
