"""A developer and a voter in Chromium, with a tiny model."""

import json
import os
import re
from types import SimpleNamespace
from uuid import UUID

import pytest

pytestmark = pytest.mark.browser

PREFECT_URL = "http://127.0.0.1:1"  # only ever shown in a link
MARKUP = "<img src=x onerror=alert(1)>"
PHONE = {"width": 375, "height": 740}


@pytest.fixture
def live(in_process, hub_server, tiny):
    hub_server.publish("browser/tiny", tiny)
    settings = {"PADDOCK_ELIGIBLE_OUTPUT_TOKENS": "16", "PADDOCK_PROFILE_MAX_CONCURRENCY": "2"}
    with in_process(**settings) as running:
        prefect = SimpleNamespace(ui_url=PREFECT_URL)
        running.patch.setattr("paddock.console.submission.get_current_settings", lambda: prefect)
        yield running


def look(page, name):
    """No page is wider than its screen, or shows users' markup as anything but text."""
    size = page.viewport_size
    for kind, viewport in (("desktop", {"width": 1280, "height": 800}), ("phone", PHONE)):
        page.set_viewport_size(viewport)
        assert page.evaluate("document.documentElement.scrollWidth") <= viewport["width"], name
        if folder := os.getenv("SCREENSHOTS"):
            page.screenshot(path=f"{folder}/{name}-{kind}.png", full_page=True)
    page.set_viewport_size(size)
    assert page.locator("main img").count() == 0


def test_from_the_form_to_teardown(live):
    from playwright.sync_api import expect

    from tests.support.browser import chromium, open_page

    complaints = []
    with chromium() as browser:
        page = open_page(browser, complaints)
        page.goto(live.url + live.http.post("/sign-in-links").json()["path"])
        look(page, "leaderboard-empty")
        page.get_by_role("link", name="Submit a model").click()
        page.get_by_label("Hugging Face repo").fill("browser/tiny")
        page.get_by_label("Name", exact=True).fill(f"Smol {MARKUP}")
        page.get_by_role("button", name="Quick").click()
        page.get_by_label("Output tokens").fill("0")
        expect(page.get_by_label("Output tokens")).to_have_accessible_description(
            re.compile("greater than or equal to 1")
        )
        look(page, "submit-invalid")
        page.get_by_label("Output tokens").fill("16")
        page.get_by_label("Input tokens", exact=True).fill("256")
        page.get_by_label("Preset", exact=True).select_option("chatml")
        expect(page.locator("#preview pre")).to_contain_text("<|im_start|>assistant\nMaren:")
        page.get_by_role("button", name="Submit", exact=True).click()

        expect(page.locator("#log")).to_contain_text("The model is browser/tiny")
        look(page, "submission-pending")
        expect(page.locator("#log")).to_contain_text("Status: deployed", timeout=600_000)
        expect(page.locator("h1")).to_have_text(f"Smol {MARKUP} deployed")
        first = page.url.rpartition("/")[2]
        assert live.info(first)["best_of"] == 2
        expect(page.get_by_role("img", name="Mean latency")).to_contain_text(
            "3.7 s", timeout=600_000
        )
        run = page.get_by_role("link", name="Open in Prefect").first.get_attribute("href")
        assert run.startswith(PREFECT_URL)
        assert live.prefect.runs[UUID(run[-36:])].name == f"deploy {first}"

        page.get_by_role("link", name="Resubmit model").click()
        page.get_by_label("Name", exact=True).fill("Hotter")
        page.get_by_label("Temperature").fill("1.6")
        expect(page.locator("#preview ins")).to_have_text(["Hotter", "1.6"])
        look(page, "resubmit")
        page.get_by_role("button", name="Resubmit").click()
        page.get_by_role("link", name="Chat in the playground").click(timeout=600_000)
        page.get_by_label("Your message").fill(f"Hello {MARKUP}")
        page.keyboard.press("Enter")
        expect(page.locator(".candidates li")).to_have_count(2)
        expect(page.locator("aside pre")).to_contain_text(f"You: Hello {MARKUP}<|im_end|>")
        page.get_by_role("button", name="Thumbs up").click()
        expect(page.get_by_role("button", name="Thumbs up", pressed=True)).to_be_visible()
        look(page, "playground")
        page.get_by_role("link", name="Leaderboard").click()
        expect(page.locator(".board td.spread")).to_have_text(["No battles yet"] * 2)

        voter = open_page(browser, complaints, viewport=PHONE, color_scheme="dark")
        voter.goto(f"{live.url}/arena")
        look(voter, "arena")
        voter.get_by_text("Write your own character").click()
        voter.get_by_label("Name").fill(f"Bo {MARKUP}")
        voter.get_by_label("Who are they?").fill(f"A cheerful baker. {MARKUP}")
        voter.get_by_role("button", name="Start chatting").click()
        for turn, key in enumerate("12"):
            voter.get_by_label("Your message").fill("What did you bake today?")
            voter.keyboard.press("Enter")
            expect(voter.get_by_role("heading", name="Which reply is better?")).to_be_focused()
            assert not re.search("Hotter|Smol &lt;|_v[12]", voter.content())
            look(voter, "battle")
            voter.keyboard.press(key)
            expect(voter.locator(".who", has_text="Hotter")).to_be_visible()
            expect(voter.locator(".chat li")).to_have_count(2 * turn + 1)
        look(voter, "battle-voted")

        live.start_by_hand("leaderboard")
        expect(page.locator("#counted")).to_contain_text("2 blind votes")  # without a reload
        expect(page.locator(".board .interval")).to_have_count(2)
        look(page, "leaderboard")
        page.get_by_role("link", name=f"Smol {MARKUP}").first.click()
        with page.expect_download() as download:
            page.get_by_role("link", name="Download Preference Data").click()
        rows = list(map(json.loads, download.value.path().read_text().splitlines()))
        assert rows and all(f"A cheerful baker. {MARKUP}" in row["prompt"] for row in rows)
        expect(page.get_by_role("heading", name="Flagged replies")).to_be_visible()
        look(page, "submission")

        page.get_by_role("button", name="Tear down").click()
        page.get_by_role("button", name="Yes, tear it down").click()
        expect(page.locator("h1")).to_contain_text("torn down")
        expect(page.locator("#log")).to_contain_text("teardown: release replica completed")
        page.get_by_role("link", name="My models").click()
        look(page, "mine")
    assert complaints == []
