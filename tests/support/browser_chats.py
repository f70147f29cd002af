"""The steps of chatting in Chromium, for a test that has real replicas."""

import re

from services.runs.slots import hold_slot, slot_of_run
from tests.support.browser import MARKUP, expect, look


def chat_in_the_playground(page, live):
    expect(page.locator(".heading")).to_contain_text("Chat with Hotter v2")
    page.wait_for_load_state()
    live.settled(page.url.split("/")[-2])
    with hold_slot(live.context, slot_of_run("other", "quantize", "local"), print):
        page.get_by_label("Your message").fill(f"Hello {MARKUP}")
        page.keyboard.press("Enter")
        expect(page.get_by_text("model is waking up")).to_be_visible()
        page.keyboard.type("And then")
    expect(page.locator(".candidates li")).to_have_count(2, timeout=600_000)
    expect(page.get_by_label("Your message")).to_have_value("And then")
    expect(page.locator("aside pre")).to_contain_text(f"You: Hello {MARKUP}<|im_end|>")
    page.get_by_role("button", name="Thumbs up").click()
    expect(page.get_by_role("button", name="Thumbs up", pressed=True)).to_be_visible()
    look(page, "playground")


def vote_twice(voter):
    look(voter, "arena")
    voter.get_by_text("Write your own character").click()
    voter.get_by_label("Name").fill(f"Bo {MARKUP}")
    voter.get_by_label("Who are they?").fill(f"A cheerful baker. {MARKUP}")
    voter.get_by_role("button", name="Start chatting").click()
    voter.wait_for_load_state()
    for turn, key in enumerate("12"):
        voter.get_by_label("Your message").fill("What did you bake today?")
        voter.keyboard.press("Enter")
        expect(voter.get_by_role("heading", name="Which reply is better?")).to_be_focused()
        assert not re.search("Hotter|Smol &lt;|_v[12]", voter.content())
        look(voter, "battle")
        voter.keyboard.press(key)
        expect(voter.locator(".who", has_text="Hotter v2")).to_be_visible()
        expect(voter.locator(".chat li")).to_have_count(2 * turn + 1)
    look(voter, "battle-voted")
