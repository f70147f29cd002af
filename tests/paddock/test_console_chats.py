"""The arena and the playground, as a browser without JavaScript uses them."""

import copy
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from blocks.ledger.sql.database import now
from domain.errors import InvalidInput, Overloaded, ReplicaError, Unavailable
from domain.submission.lifecycle import Status
from domain.submission.submission import ADMIN, Developer
from paddock.console.characters import CHARACTERS
from tests.support.chats import Tab
from tests.support.console import MARKUP
from tests.support.in_process import ADA, CHAT, open_battle
from tests.support.ledger import move
from tests.support.platform import until

ARENA = "/arena/with/maren"
PLAYGROUND = "/s/old-model_v1/play"
GREETING = CHARACTERS["maren"].greeting

pytestmark = pytest.mark.usefixtures("replica")
at_both_doors = pytest.mark.parametrize("door", [ARENA, PLAYGROUND])


def home_of(door):
    return door.removesuffix("/with/maren")


def sign_in(site, tab, developer):
    key = site.context.ledger.api_keys.create(developer).key
    return tab.open(f"/sign-in?next={tab.url}").post("/sign-in", key=key)


def test_an_arena_chat_goes_on_from_the_winner_as_one_conversation(site, replica):
    ledger = site.context.ledger
    before = ledger.arena.vote_count()
    tab = Tab(site.browser(), ARENA).send("One")
    assert "old-model" not in tab
    url = tab.url
    assert "old-model" in tab.vote("b")
    tab.send("Two").vote("tie")
    assert (tab.url, tab.messages) == (url, [GREETING, "One", "Re: One", "Two"])
    assert [each.message for each in replica.asked[-1].chat_history] == tab.messages
    assert "goes on from reply A" in tab
    assert ledger.arena.vote_count() == before + 2
    [first, second] = ledger.arena.votes()[-2:]
    assert (first.conversation, first.voter) == (second.conversation, second.voter)


@at_both_doors
@pytest.mark.parametrize(
    ("error", "says"), [(Unavailable("no slot"), "waking up"), (Overloaded("full"), "It is busy")]
)
def test_a_message_waits_for_its_replica_and_is_answered_once(site, replica, door, error, says):
    replica.error = error
    browser = site.browser(ADA)
    tab = Tab(browser, door).send("Hi").reload()
    assert (says in tab, error.cause in tab, tab.messages) == (True, False, [GREETING, "Hi"])
    assert f'href="{tab.url}"' in Tab(browser, home_of(door))

    replica.error = None
    assert "Re: Hi" in tab.reload().reload()
    asked = len(replica.asked)
    tab.reload()
    assert len(replica.asked) == asked


@at_both_doors
@pytest.mark.parametrize("error", [ReplicaError("It crashed."), KeyError("a bug")])
def test_after_a_failure_the_message_can_be_tried_again(site, replica, door, error):
    replica.error = error
    tab = Tab(site.browser(ADA), door).send("Hi")
    assert ("could not reply" in tab, "a bug" in tab, "void" in tab) == (True, False, False)
    replica.error = None
    assert "could not reply" in tab.reload()
    assert "Re: Hi" in tab.post(r"/chats/\w+/retry")
    assert tab.messages.count("Hi") == 1


@at_both_doors
def test_an_unanswered_message_can_be_edited(site, replica, door):
    replica.error = Unavailable("waking")
    tab = Tab(site.browser(ADA), door).send("Hj").post(r"/chats/\w+/edit")
    assert (tab.messages, tab.draft) == ([GREETING], "Hj")
    replica.error = InvalidInput("The message is too long.")
    assert "The message is too long." in tab.send("Hi")
    assert (tab.messages, tab.draft) == ([GREETING, "Hi"], "")


@pytest.mark.parametrize(("door", "replies"), [(ARENA, 2), (PLAYGROUND, 1)])
def test_a_double_click_and_a_second_tab_get_one_reply(site, replica, door, replies):
    browser = site.browser(ADA)
    tab = Tab(browser, door)
    second_click = copy.copy(tab)
    replica.is_held = True
    with ThreadPoolExecutor(1) as pool:
        first_click = pool.submit(tab.send, "Hi")
        until(lambda: len(replica.asked) == replies)
        try:
            assert "writing…" in second_click.send("Hi").reload()
        finally:
            replica.is_held = False
        first_click.result()
    assert (second_click.url, len(replica.asked)) == (tab.url, replies)
    assert second_click.reload().messages.count("Hi") == 1


def test_a_reply_is_cancelled_when_its_chat_is_deleted(site, replica, monkeypatch):
    monkeypatch.setattr("paddock.console.chats.answering.CLAIM_SECONDS", 0.1)
    browser = site.browser(ADA)
    replica.is_held = True
    with ThreadPoolExecutor(1) as pool:
        sent = pool.submit(Tab(browser, PLAYGROUND).send, "Hi")
        until(lambda: replica.asked)
        Tab(browser, PLAYGROUND).post(r"/chats/\w+/delete")
        try:
            assert sent.result(60).status == 404
        finally:
            replica.is_held = False


def test_a_stale_tab_keeps_its_message_and_cannot_vote_twice(site):
    ledger = site.context.ledger
    before = ledger.arena.vote_count()
    tab = Tab(site.browser(), ARENA).send("One")
    early, same, other, late, writer = (copy.copy(tab) for _ in range(5))
    assert ("Vote on the two replies first" in early.send("Too soon"), early.draft) == (
        True,
        "Too soon",
    )
    tab.vote("a")
    assert same.vote("a").status == 200
    assert "You have already voted" in other.vote("b")
    assert (other.status, "You chose A" in other) == (409, True)
    tab.send("Two")
    assert "that vote was not counted" in late.vote("b")
    assert "moved on in another tab" in writer.send("Three")
    assert (writer.draft, writer.messages) == ("Three", tab.messages)
    assert ledger.arena.vote_count() == before + 1


@pytest.mark.parametrize("step", [Tab.reload, lambda tab: tab.vote("a")])
def test_a_chat_outlives_its_unvoted_battle(site, step):
    tab = Tab(site.browser(), ARENA).send("One").vote("a").send("Two")
    site.context.ledger.arena.remove_unvoted(before=now() + timedelta(days=1))
    step(tab).reload()
    assert tab.messages == [GREETING, "One", "Re: One", "Two"]
    assert "You chose B" in tab.vote("b")


def test_with_one_model_left_the_chat_waits_for_another(site):
    ledger = site.context.ledger
    browser = site.browser()
    tab = Tab(browser, ARENA).send("One").vote("a")
    gone = move(ledger, ledger.submissions.get("old-model_v2"), Status.INACTIVE)
    assert "Fewer than two models are left" in tab.send("Two")
    lobby = Tab(browser, "/arena")
    assert ("needs two models" in lobby, tab.url in lobby) == (True, True)
    move(ledger, gone, Status.PENDING, Status.DEPLOYED)
    assert "Re: Two" in tab.reload().reload()


def test_signing_in_keeps_a_visitors_chats_and_signing_out_does_not(site):
    tab = Tab(site.browser(), ARENA).send("One")
    url = tab.url
    assert f'href="/sign-in?next={url.replace("/", "%2F")}"' in tab
    assert "Re: Two" in sign_in(site, tab, ADA).vote("a").send("Two")
    assert url in Tab(site.browser(ADA), "/arena")
    assert sign_in(site, tab, Developer(uid="eve")).status == 404
    assert tab.post("/sign-out").open(url).status == 404


@at_both_doors
def test_nobody_else_can_read_or_change_a_chat(site, door):
    mine = Tab(site.browser(ADA), door).send("A secret")
    chat_id = mine.url.rpartition("/")[2]
    refused = copy.copy(mine).post(r"/arena/battles|/s/[^/]+/play", message="A secret\0").url
    admin = site.browser(ADMIN)
    for other in (admin, site.browser(), site.browser(Developer(uid="eve"))):
        for url in (mine.url, f"/arena/chats/{chat_id}", home_of(door), refused):
            assert "A secret" not in Tab(other, url)
        for action in ("retry", "edit", "delete"):
            assert other.form(f"/chats/{chat_id}/{action}").status_code == 404
    for path in ("/arena/battles", PLAYGROUND, f"{PLAYGROUND}/thumbs", "/arena/battles/x/vote"):
        for extra in ({}, {"conversation": "{}"}):
            assert admin.form(path, chat=chat_id, message="Mine", **extra).status_code == 404
    assert mine.messages == copy.copy(mine).reload().messages


@at_both_doors
def test_a_deleted_chat_leaves_a_place_to_go_on_from(site, door):
    tab = Tab(site.browser(ADA), door).send("A secret")
    url = tab.url
    assert "A secret" not in tab.post(r"/chats/\w+/delete")
    assert (tab.open(url).status, "has been deleted" in tab, "Maren" in tab) == (404, True, True)


@at_both_doors
def test_opening_a_character_stores_nothing(site, door):
    browser = site.browser(ADA)
    assert Tab(browser, door).messages == [GREETING]
    assert "Your chats" not in Tab(browser, home_of(door))


@pytest.mark.parametrize(
    ("typed", "field", "says"),
    [
        ({"name": " USER "}, "name", "“USER” stands for you"),
        ({"name": " "}, "name", "Give the character a name."),
        ({"name": "n" * 201}, "name", "This should have at most 200 characters."),
        ({"name": "Bo", "scene": "\0"}, "scene", "This contains a NUL character."),
    ],
)
def test_a_refused_character_is_shown_by_its_field_over_the_chat(site, typed, field, says):
    tab = Tab(site.browser(ADA), PLAYGROUND).send("Hi")
    tab.post(f"{PLAYGROUND}/with", persona="A baker.", **typed).reload()
    assert f'id="{field}-problem" class="problem" role="alert">{says}' in tab
    assert (tab.status, "A baker." in tab, tab.messages[1:]) == (422, True, ["Hi", "Re: Hi"])


def test_a_refused_form_never_leads_to_another_site(site):
    refused = site.browser().form("/arena/with", name="You", origin="//example.org")
    assert refused.headers["Location"].startswith("/arena?refused=")


def test_thumbs_are_kept_and_count_once_for_the_reply_that_was_shown(site):
    tab = Tab(site.browser(ADA), PLAYGROUND).send("One")
    stale = copy.copy(tab)
    thumbs = f"{PLAYGROUND}/thumbs"
    tab.post(thumbs, up="False").post(thumbs, up="True")
    assert 'value="True" aria-pressed="true"' in tab.reload()
    assert 'aria-pressed="true"' not in tab.send("Two")
    assert "that rating was not saved" in stale.post(thumbs, up="False")
    totals, [feedback] = site.context.ledger.feedback.page("old-model_v1", 10, 0)
    assert (totals, feedback.conversation.chat_history[-1].message) == ((1, 0), "Re: One")


def test_a_chat_stays_readable_when_its_model_is_deactivated(site):
    ledger = site.context.ledger
    tab = Tab(site.browser(ADA), PLAYGROUND).send("One")
    url = tab.url
    move(ledger, ledger.submissions.get("old-model_v1"), Status.INACTIVE)
    assert "Redeploy it" in tab.send("Two")
    assert tab.messages[1:] == ["One", "Re: One", "Two"]
    assert url in tab.open(PLAYGROUND)


def test_released_urls_and_forms_lead_to_chats(site):
    browser = site.browser(ADA)

    def after_posting(path, **fields):
        return Tab(browser, browser.form(path, **fields).headers["Location"])

    battle = open_battle(site.context)
    assert "Which reply is better?" in Tab(browser, f"/arena/battles/{battle}")
    assert "You chose B" in after_posting(f"/arena/battles/{battle}/vote", vote="b")
    went_on = after_posting("/arena/battles", after=battle, message="Next")
    assert went_on.messages == ["Hello!", "B", "Next"]
    assert Tab(browser, f"/arena/battles/{battle}").url == went_on.url
    conversation = CHAT.model_dump_json()
    for path in ("/arena/battles", PLAYGROUND):
        assert "Re: Hi" in after_posting(path, conversation=conversation, message="Hi")
    after_posting(f"{PLAYGROUND}/thumbs", conversation=conversation, up="true")
    assert site.context.ledger.feedback.page("old-model_v1", 10, 0)[0].up == 1
    for path in ("/arena/battles/gone", "/arena/with/nobody", f"{PLAYGROUND}?character=nobody"):
        tab = Tab(browser, path)
        assert (tab.status, "Your chats" in tab) == (404, True)


@at_both_doors
def test_markup_stays_text(site, replica, door):
    home = home_of(door)
    tab = Tab(site.browser(ADA), home)
    character = dict.fromkeys(("name", "persona", "scene", "greeting"), MARKUP)
    pages = [tab.post(f"{home}/with", **character | {"name": "user"}).html]
    pages.append(tab.post(f"{home}/with", **character).send(MARKUP).html)
    pages.append(copy.copy(tab).send(f"{MARKUP}\0").html)
    pages.append(tab.vote("a").html if door == ARENA else tab.reload().html)
    replica.error = InvalidInput(MARKUP)
    pages += [tab.send(MARKUP).html, tab.open(home).html]
    for html in pages:
        assert ("<blink" in html, "&lt;blink" in html) == (False, True)


def test_the_playground_and_a_decided_battle_say_what_was_truncated(site, replica):
    replica.truncated = {"messages": 12}
    browser = site.browser(ADA)
    battle = Tab(browser, ARENA).send("Hi")
    assert "12 messages" not in battle
    assert "It did not see 12 messages" in battle.vote("a")
    assert "Left out to fit max_input_tokens: 12 messages." in Tab(browser, PLAYGROUND).send("Hi")


def test_the_built_in_characters_have_distinct_names():
    assert len({each.opening.bot_name for each in CHARACTERS.values()}) == 12
