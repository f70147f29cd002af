"""Chromium, kept from the network's background chatter."""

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
    expect.set_options(timeout=120_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=path or None, args=FLAGS, chromium_sandbox=os.geteuid() != 0
        )
        yield browser
        browser.close()


def open_page(browser, complaints, **options):
    """Whatever goes wrong in the page, or leaves this machine, is added to `complaints`."""
    page = browser.new_context(**options).new_page()
    page.set_default_timeout(120_000)
    page.on(
        "console", lambda said: said.type in ("error", "warning") and complaints.append(said.text)
    )
    page.on("pageerror", complaints.append)
    page.on("dialog", complaints.append)
    page.on("request", lambda sent: "//127.0.0.1:" in sent.url or complaints.append(sent.url))
    return page
