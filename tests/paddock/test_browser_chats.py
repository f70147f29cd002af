"""The arena and the playground in Chromium, with a replica that the tests control."""

import pytest

from domain.deployment.gpu_slots import Occupant
from domain.errors import ReplicaError
from domain.submission.lifecycle import Status
from paddock.console.characters import CHARACTERS
from tests.support.browser import PHONE, button, expect, look, press, served, sign_in
from tests.support.files import CARD, encoded, png, text_chunk
from tests.support.in_process import ADA
from tests.support.ledger import move
from tests.support.platform import until

pytestmark = pytest.mark.browser

ARENA = "/arena/with/maren"
PLAYGROUND = "/s/old-model_v1/play"
GREETING = CHARACTERS["maren"].greeting


@pytest.fixture
def url(site, replica):
    with served(site.app) as address:
        yield address
        replica.is_held = False


@pytest.fixture
def key(site):
    return site.context.ledger.api_keys.create(ADA).key


@pytest.fixture
def asleep(site, monkeypatch):
    """The ledger says that the replica is loading, until the test calls this."""
    slots = site.context.ledger.slots
    [name] = slots.awake()
    slots.mark(name, Occupant.LOADING)
    monkeypatch.setattr("services.serving.wake._start_waking", lambda *_, **__: "it to load")
    return lambda: slots.mark(name, Occupant.AWAKE)


def box(page):
    return page.get_by_label("Your message")


def send(page, message):
    box(page).fill(message)
    press(page, "Send")


def expect_chat(page, *messages):
    expect(page.locator(".chat li:not(.scene)")).to_contain_text([GREETING, *messages])
    expect(page.locator(".chat li:not(.scene)")).to_have_count(1 + len(messages))


def upload(page, content):
    file = {"name": "card.png", "mimeType": "image/png", "buffer": content}
    page.get_by_label("A character card").set_input_files(file)
    press(page, "Start from this file")


@pytest.mark.parametrize(("name", "door"), [("arena", ARENA), ("playground", PLAYGROUND)])
def test_typing_is_never_touched_while_a_model_wakes_and_replies(
    url, key, replica, asleep, open_page, name, door
):
    page = open_page()
    sign_in(page, url, key)
    page.goto(url + door)
    look(page, f"{name}-new")
    box(page).press_sequentially("Hello\n")
    page.keyboard.type("I have ")
    expect(page.get_by_text("model is waking up")).to_be_visible()
    look(page, f"{name}-waking")
    with page.expect_response("**/chats/*"):
        page.keyboard.type("1 or 2 more\n", delay=50)  # neither a vote nor a second message

    replica.is_held = True
    asleep()
    until(lambda: page.wait_for_timeout(10) or replica.asked)
    page.keyboard.type(" things")
    for _ in "things":
        page.keyboard.press("ArrowLeft")
    replica.is_held = False
    expect(page.get_by_text("Re: Hello").first).to_be_visible()
    page.keyboard.type("small ")
    expect(box(page)).to_have_value("I have 1 or 2 more small things")
    assert {each.chat_history[-1].message for each in replica.asked} == {"Hello"}
    assert page.locator(".who").count() == 0
    look(page, f"{name}-replied")
    page.reload()
    expect(box(page)).to_have_value("I have 1 or 2 more small things")


def test_an_arena_chat_goes_on_after_a_reload_a_sign_in_and_the_leaderboard(
    url, key, replica, open_page
):
    page = open_page()
    page.goto(url + ARENA)
    replica.is_held = True
    send(page, "One")
    expect(page.get_by_text("Two models are writing")).to_be_visible()
    page.reload()
    expect_chat(page, "One")
    look(page, "arena-writing")
    replica.is_held = False
    expect(page.get_by_role("heading", name="Which reply is better?")).to_be_focused()
    assert len(replica.asked) == 2
    page.keyboard.type("Two")

    page.get_by_role("link", name="Sign in").click()
    page.get_by_label("Developer key").fill(key)
    press(page, "Sign in")
    button(page, "A is better").dblclick()
    expect(page.get_by_role("heading", name="You chose A")).to_be_visible()
    look(page, "arena-voted")

    page.get_by_role("link", name="Leaderboard").click()
    page.get_by_role("link", name="Arena", exact=True).click()
    look(page, "arena-lobby")
    page.get_by_role("region", name="Your chats").get_by_role("link", name="Maren").click()
    expect(box(page)).to_have_value("Two")
    button(page, "Send").dblclick()
    expect_chat(page, "One", "Re: One", "Two")

    press(page, "Delete the chat with Maren")
    look(page, "arena-delete")
    press(page, "Yes, delete it")
    expect(page).to_have_url(f"{url}/arena")
    expect(page.get_by_text("Your chats")).to_have_count(0)


def test_the_playground_keeps_its_chat_after_back_and_after_a_refused_character(
    url, key, open_page
):
    page = open_page(expected=[422])
    sign_in(page, url, key)
    page.goto(url + PLAYGROUND)
    send(page, "One")
    expect_chat(page, "One", "Re: One")
    box(page).fill("Half a thought")
    page.get_by_text("Change the character").click()
    page.get_by_label("Name").fill("You")
    press(page, "Start chatting")
    expect(page.get_by_text("stands for you")).to_be_in_viewport()
    expect_chat(page, "One", "Re: One")
    look(page, "playground-refused-name")

    page.get_by_text("Use a character card").click()
    upload(page, png())
    expect(page.get_by_text("an image with no character card")).to_be_in_viewport()
    page.get_by_role("link", name="Leaderboard").click()
    page.go_back()
    expect_chat(page, "One", "Re: One")
    expect(box(page)).to_have_value("Half a thought")
    look(page, "playground-refused-card")


@pytest.mark.parametrize("has_script", [True, False])
def test_on_a_phone_a_refused_name_is_in_view_and_history_never_resubmits(
    url, open_page, has_script
):
    page = open_page(expected=[422], viewport=PHONE, java_script_enabled=has_script)
    posts = []
    page.on("request", lambda request: request.method == "POST" and posts.append(request.url))
    page.goto(f"{url}/arena")
    page.get_by_text("Write your own character").click()
    page.get_by_label("Name").fill("User")
    page.get_by_label("Who are they?").fill("A baker.")
    press(page, "Start chatting")
    expect(page.get_by_label("Name")).to_have_accessible_description(
        "“User” stands for you in a chat. Choose another name."
    )
    for part in (page.get_by_label("Name"), page.get_by_role("alert")):
        expect(part).to_be_in_viewport(ratio=1)
    look(page, "arena-refused-name")

    page.get_by_label("Name").fill("Odo")
    press(page, "Start chatting")
    expect(page.get_by_role("heading", name="Odo")).to_be_visible()
    page.go_back()
    expect(page.get_by_label("Who are they?")).to_have_value("A baker.")
    page.go_forward()
    page.reload()
    expect(page.get_by_role("heading", name="Odo")).to_be_visible()
    assert len(posts) == 2


def test_a_second_vote_a_failure_and_a_lone_model_are_explained_and_the_chat_goes_on(
    site, url, replica, open_page
):
    ledger = site.context.ledger
    page = open_page(expected=[409])
    page.goto(url + ARENA)
    send(page, "One")
    expect(button(page, "A is better")).to_be_visible()
    second = page.context.new_page()
    second.goto(page.url)
    press(page, "A is better")
    expect(page.get_by_role("heading", name="You chose A")).to_be_visible()
    press(second, "B is better")
    expect(second.get_by_text("You have already voted")).to_be_in_viewport()
    expect(second.get_by_role("heading", name="You chose A")).to_be_visible()
    look(second, "arena-second-vote")

    gone = move(ledger, ledger.submissions.get("old-model_v2"), Status.INACTIVE)
    send(second, "Two")
    expect(second.get_by_text("Fewer than two models are left")).to_be_in_viewport()
    look(second, "arena-one-model")
    send(page, "From the first tab")
    expect(page.get_by_text("moved on in another tab")).to_be_in_viewport()
    expect(box(page)).to_have_value("From the first tab")
    page.close()

    replica.error = ReplicaError("It crashed.")
    move(ledger, gone, Status.PENDING, Status.DEPLOYED)
    expect(second.get_by_text("A model could not reply")).to_be_in_viewport()
    look(second, "arena-failed")
    press(second, "Edit my message")
    expect(box(second)).to_have_value("Two")
    press(second, "Send")
    expect(button(second, "Try again")).to_be_visible()
    replica.error = None
    press(second, "Try again")
    expect(button(second, "B is better")).to_be_visible()
    expect_chat(second, "One", "Re: One", "Two")


def test_a_message_survives_a_lost_connection_and_a_sign_in_in_another_tab(
    url, key, open_page, complaints
):
    page = open_page(expected=[403])
    page.goto(url + ARENA)
    page.context.set_offline(True)
    send(page, "One")
    expect(page.get_by_text("Cannot reach the server")).to_be_visible()
    expect(box(page)).to_have_value("One")
    page.context.set_offline(False)
    complaints.remove("Failed to load resource: net::ERR_INTERNET_DISCONNECTED")

    sign_in(page.context.new_page(), url, key)
    press(page, "Send")
    expect(button(page, "A is better")).to_be_visible()
    expect_chat(page, "One")


def test_without_javascript_a_card_starts_a_chat_that_waits_for_its_replica(url, asleep, open_page):
    page = open_page(viewport=PHONE, color_scheme="dark", java_script_enabled=False)
    page.goto(f"{url}/arena")
    page.get_by_text("Use a character card").click()
    upload(page, png(text_chunk(encoded(CARD))))
    expect(page.locator(".chat .theirs")).to_have_text(["Maren: Come in out of the rain."])
    look(page, "arena-card-no-script")
    send(page, "One")
    expect(page.get_by_text("model is waking up")).to_be_in_viewport()
    expect(box(page)).to_be_hidden()  # The page reloads itself, which would wipe it.
    asleep()
    press(page, "B is better")
    expect(page.get_by_role("heading", name="You chose B")).to_be_visible()
    expect(box(page)).to_be_in_viewport()


def test_a_file_that_is_too_large_is_refused_by_its_field(site, open_page):
    with served(site.with_settings(max_upload_mb=0.16).app) as url:
        page = open_page()
        page.goto(f"{url}/arena")
        page.get_by_text("Use a character card").click()
        upload(page, bytes(20_000))
        message = page.get_by_label("A character card").evaluate("e => e.validationMessage")
    assert (page.url, "larger than 0.01 MB" in message) == (f"{url}/arena", True)


def test_a_used_or_revoked_link_says_so(site, url, open_page):
    ledger = site.context.ledger
    key = ledger.api_keys.create(ADA)
    used, revoked = (f"{url}/sign-in?token={ledger.sessions.make_link(key.key)}" for _ in range(2))
    page = open_page(expected=[401])
    page.goto(used)
    page.goto(used)
    expect(page.get_by_role("alert")).to_contain_text("That link has been used")
    expect(page.get_by_role("link", name="Continue")).to_be_visible()
    look(page, "sign-in-used-link")
    ledger.api_keys.revoke(key.id)
    page.goto(revoked)
    expect(page.get_by_role("alert")).to_contain_text("has since been revoked")
    look(page, "sign-in-revoked-link")
