"""A developer and a voter in Chromium, with a tiny model."""

import json
import re
import threading
from types import SimpleNamespace
from uuid import UUID

import pytest

from tests.support.browser import MARKUP, PHONE, expect, follow, look
from tests.support.browser_chats import chat_in_the_playground, vote_twice

pytestmark = pytest.mark.browser

PREFECT_URL = "http://127.0.0.1:1"  # only ever shown in a link


@pytest.fixture
def live(in_process, hub_server, tiny, tiny_classifier):
    hub_server.publish("browser/tiny", tiny)
    settings = {
        "PADDOCK_SLOTS": "1",  # so that a job puts the replica to sleep
        "PADDOCK_ELIGIBLE_OUTPUT_TOKENS": "16",
        "PADDOCK_PROFILE_MAX_CONCURRENCY": "2",
        "PADDOCK_JUDGE_REPO": str(tiny_classifier),
    }
    with in_process(**settings) as running:
        prefect = SimpleNamespace(ui_url=PREFECT_URL)
        running.patch.setattr("paddock.console.submission.get_current_settings", lambda: prefect)
        yield running


def test_from_the_form_to_teardown(live, open_page):
    page = open_page()
    page.goto(live.url + live.http.post("/sign-in-links").json()["path"])
    look(page, "leaderboard-empty")
    follow(page, "Submit a model")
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
    expect(page.locator("h1")).to_have_text(f"Smol {MARKUP} v1 deployed")
    first = page.url.rpartition("/")[2]
    assert live.info(first)["best_of"] == 2
    expect(page.get_by_role("img", name="Mean latency")).to_contain_text("3.7 s", timeout=600_000)
    run = page.get_by_role("link", name="Open in Prefect").first.get_attribute("href")
    assert run.startswith(f"{PREFECT_URL}/v2/")
    assert live.prefect.runs[UUID(run[-36:])].name == f"deploy {first}"

    follow(page, "Resubmit model")
    page.get_by_label("Name", exact=True).fill("Hotter")
    page.get_by_label("Temperature").fill("1.6")
    expect(page.locator("#preview ins")).to_have_text(["Hotter", "1.6"])
    look(page, "resubmit")
    page.get_by_role("button", name="Resubmit").click()
    page.get_by_role("link", name="Chat in the playground").click(timeout=600_000)
    chat_in_the_playground(page, live)
    page.clock.install()
    page.get_by_role("link", name="Leaderboard").click()
    expect(page.locator(".board td.spread")).to_have_text(["No battles yet"] * 2)

    voter = open_page(viewport=PHONE, color_scheme="dark")
    voter.goto(f"{live.url}/arena")
    vote_twice(voter)

    live.start_by_hand("leaderboard")
    page.clock.fast_forward("00:20")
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


def chat_log(count):
    def row(number):
        messages = [("system", "Odo is a cheerful baker who gets up at four.")]
        for day in range(3):
            messages += [("user", f"What is in oven {day}?"), ("assistant", "Rye, and it is late.")]
        messages += [
            ("user", f"Can I order {number + 2} loaves for Friday? {MARKUP}"),
            ("assistant", "Of course!\nCome by after seven, and they will still be warm."),
        ]
        return json.dumps({"messages": [{"role": r, "content": text} for r, text in messages]})

    content = "\n".join([*map(row, range(count)), '{"messages": 7}'])
    return {"name": "log.jsonl", "mimeType": "text/plain", "buffer": content.encode()}


def test_from_a_comparison_to_a_blind_review(live, open_page):
    name = live.submit("browser/tiny", quantization="none", evaluations=[], model_name="Smol")
    live.settled(name)
    page = open_page()
    page.goto(live.url + live.http.post("/sign-in-links").json()["path"])
    page.get_by_role("link", name="Compare").click()
    follow(page, "New comparison")
    page.get_by_label("A, the candidate").select_option(name)
    page.get_by_label("B, the one to beat").select_option("logged")
    page.get_by_label(re.compile("^File")).set_input_files(chat_log(10))
    look(page, "compare-form")
    page_is_open = threading.Event()
    live.at("before judge: generate", lambda: page_is_open.wait(60))
    page.get_by_role("button", name="Compare").click()
    expect(page.get_by_role("status")).to_contain_text("line 11")
    look(page, "compare-warnings")
    page.get_by_role("link", name="Continue").click()
    look(page, "compare-progress")
    page_is_open.set()
    expect(page.locator(".busy")).to_have_count(0, timeout=600_000)
    assert page.locator(".report article").count() == 10, page.inner_text("main")
    look(page, "compare-report")
    page.get_by_role("button", name="Open a blind review").click()
    link = page.locator(".link").inner_text()
    look(page, "review-empty")

    by_keyboard = open_page()
    by_keyboard.goto(link)
    look(by_keyboard, "voting")
    for done in range(1, 11):
        by_keyboard.keyboard.press("123"[done % 3])
        expect(by_keyboard.locator("#progress")).to_have_text(f"{done} of 10 done")
        by_keyboard.wait_for_load_state()
    look(by_keyboard, "voting-done")

    options = {"viewport": PHONE, "color_scheme": "dark", "java_script_enabled": False}
    without_script = open_page(**options)
    without_script.goto(link)
    for done in range(1, 11):
        logged = without_script.get_by_role("article").filter(has_text="Of course!")
        logged.get_by_role("button").press("Enter")
        expect(without_script.locator("#progress")).to_have_text(f"{done} of 10 done")

    expect(page.locator("#results")).to_contain_text("20 votes from 2 voters")  # with no reload
    look(page, "review")
    page.get_by_role("button", name="Close the link").click()
    expect(page.get_by_role("heading", name="This review is closed")).to_be_visible()
    page.get_by_role("link", name="Compare", exact=True).click()
    look(page, "comparisons")
