"""Blind reviews through the API and the voters' pages, on a real ledger."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from domain.chat.conversation import Conversation
from domain.submission.submission import ADMIN, Developer
from tests.support.comparisons import chats, compared
from tests.support.in_process import ADA

NEW, OLD = "old-model_v1", "old-model_v2"
MARKUP = "\"'><blink>{{7*7}}"


def replies(count):
    return {NEW: [f"Kind {n}." for n in range(count)], OLD: [f"Curt {n}." for n in range(count)]}


def open_review(site, texts, votes_per_pair=None, **options):
    judging = compared(site.context, ADA, texts, **options)
    body = {"votes_per_pair": votes_per_pair}
    return site.client(ADA).post(f"/comparisons/{judging.id}/review", json=body).json()


def results(site, review):
    return site.client(ADA).get(f"/reviews/{review['id']}").json()


def ballot(voter, path):
    """The form's action, and each position's reply."""
    html = voter.get(path).text
    action = re.search(r'class="ballot" method="post" action="([^"]+)"', html)
    shown = re.findall(r'<p class="text">(.*?)</p>\s*<button [^>]*value="(\w+)"', html)
    return action and action[1], {text[:4]: position for text, position in shown}


def vote(voter, review, word="Kind", times=1000):
    """Vote for the reply that starts with `word`, or for a tie. Returns the pairs' paths."""
    paths = []
    while len(paths) < times:
        action, positions = ballot(voter, review["link"])
        if not action:
            break
        assert voter.form(action, vote=positions.get(word, "tie")).status_code == 303
        paths.append(action)
    return paths


def test_three_people_finish_a_review_and_the_owner_reads_the_results(site):
    review = open_review(site, replies(12), calls=["a"] * 9 + ["b"] * 3)
    assert (review["verdict"], review["win_rate"]) == ("No votes yet", None)
    assert "and has 0" in review["with_judge"]["missing"]["raw"]
    arena_votes = site.context.ledger.arena.vote_count()
    voted = [len(vote(site.browser(), review, word)) for word in ("Kind", "Kind", "tie", "Curt")]
    assert voted == [12, 12, 12, 0]

    found = results(site, review)
    assert found["verdict"] == f"People prefer {NEW} to {OLD}"
    assert (found["votes"], found["voters"]) == ({"a": 24, "b": 0, "tie": 12}, 3)
    assert found["win_rate"]["rate"] == pytest.approx(5 / 6)
    assert found["judge_win_rate"]["rate"] == 0.75
    assert found["between_people"]["raw"]["value"] == pytest.approx(1 / 3)
    assert found["with_judge"]["raw"]["value"] == 0.5
    assert found["with_judge"]["without_ties"]["value"] == 0.75
    assert site.context.ledger.arena.vote_count() == arena_votes
    assert found["verdict"] in site.browser(ADA).get(f"/compare/reviews/{review['id']}").text


def test_a_page_differs_in_nothing_but_the_order_of_its_replies(site):
    review = open_review(site, {NEW: [" Kind."], OLD: ["Curt.\n"]})
    pages = [site.browser().get(review["link"]).text for _ in range(24)]
    assert {html.index("Kind.") < html.index("Curt.") for html in pages} == {True, False}
    [html] = {re.sub(r'Kind\.|Curt\.|name="csrf" value="\w+"', "", html) for html in pages}
    secrets = (NEW, OLD, "the-judge", "kinder", "ada", review["id"], review["judging_id"])
    assert [each for each in secrets if re.search(rf"\b{each}\b", html)] == []


def test_one_voter_sees_either_side_first_and_a_reload_changes_nothing(site):
    review = open_review(site, replies(24))
    voter = site.browser()
    assert ballot(voter, review["link"]) == ballot(voter, review["link"])
    positions = {ballot(voter, f"{review['link']}/{n}")[1]["Kind"] for n in range(1, 25)}
    assert positions == {"first", "second"}


def test_voters_fill_the_gaps_first_and_can_resume(site):
    review = open_review(site, replies(4))
    first, second = site.browser(), site.browser()
    assert len({*vote(first, review, times=2), *vote(second, review, times=2)}) == 4
    assert "2 of 4 done" in first.get(review["link"]).text
    assert len(vote(first, review)) == 2
    assert "Thank you" in first.get(review["link"]).text


def test_a_double_click_counts_once_and_a_vote_can_be_changed(site):
    review = open_review(site, replies(2))
    voter = site.browser()
    action, positions = ballot(voter, review["link"])
    with ThreadPoolExecutor(4) as pool:
        clicks = [pool.submit(voter.form, action, vote=positions["Kind"]) for _ in range(4)]
    assert {each.result().status_code for each in clicks} == {303}
    assert results(site, review)["votes"] == {"a": 1, "b": 0, "tie": 0}
    assert f'href="{action}">Change my last vote' in voter.get(review["link"]).text
    assert "your vote" in voter.get(action).text
    voter.form(action, vote=positions["Curt"])
    assert results(site, review)["votes"] == {"a": 0, "b": 1, "tie": 0}


def test_a_vote_needs_the_csrf_token_a_pair_and_a_position(site):
    review = open_review(site, replies(1))
    voter = site.browser()
    path = f"{review['link']}/1"
    assert voter.post(path, data={"vote": "tie"}).status_code == 403
    assert voter.form(path, vote="a").status_code == 422
    assert voter.form(f"{review['link']}/2", vote="tie").status_code == 404
    assert results(site, review)["voters"] == 0


def test_only_new_votes_count_toward_the_rate_limit(site):
    site = site.with_settings(votes_per_minute=2)
    link = open_review(site, replies(3))["link"]
    voter = site.browser()
    statuses = [voter.form(f"{link}/{n}", vote="tie").status_code for n in (1, 1, 1, 2, 3)]
    assert statuses == [303, 303, 303, 303, 429]


def test_on_a_private_platform_the_link_opens_the_review_and_nothing_else(site):
    site = site.with_settings(public=False)
    review = open_review(site, replies(1))
    voter = site.browser()
    assert len(vote(voter, review)) == 1
    for path in ("/", f"/compare/reviews/{review['id']}", f"/compare/{review['judging_id']}"):
        assert voter.get(path).headers["Location"].startswith("/sign-in")
    assert voter.get(f"/review/{review['id']}").status_code == 404


def test_closing_ends_the_link_and_reopening_makes_another(site):
    review = open_review(site, replies(2))
    ada, voter = site.client(ADA), site.browser()
    vote(voter, review, times=1)
    assert ada.post(f"/reviews/{review['id']}/close").json()["link"] is None
    assert "This review is closed" in voter.get(review["link"]).text
    assert voter.form(f"{review['link']}/2", vote="tie").status_code == 404
    assert open_review(site, replies(2))["link"] is None

    reopened = ada.post(f"/reviews/{review['id']}/reopen").json()
    assert voter.get(review["link"]).status_code == 404
    assert "1 of 2 done" in voter.get(reopened["link"]).text


def test_the_same_replies_have_one_review_in_any_order_and_with_any_judge(site):
    review = open_review(site, replies(2), votes_per_pair=5)
    vote(site.browser(), review)
    swapped = {name: texts[::-1] for name, texts in reversed(replies(2).items())}
    again = open_review(site, swapped, conversations=chats(2)[::-1], judge="another")
    for key in ("id", "link", "a", "pairs", "votes_per_pair"):
        assert again[key] == review[key]
    assert (again["win_rate"]["rate"], again["judge_win_rate"]["rate"]) == (1, 0)
    assert again["judge"] == "another"
    assert open_review(site, replies(3))["id"] != review["id"]


def test_another_log_of_the_same_conversations_is_another_review(site):
    def against(logged):
        log = [chats(1)[0].followed_by("Bot", logged)]
        return open_review(site, {NEW: ["Kind."], "logged": [logged]}, conversations=log)

    assert against("Curt.")["b"] == "logged"
    assert against("Curt.")["id"] == against("Curt.")["id"] != against("Rude.")["id"]


def test_failed_and_identical_pairs_are_counted_but_not_shown(site):
    texts = {NEW: ["Kind.", "Same.", None], OLD: ["Curt.", " Same.", "Curt."]}
    review = open_review(site, texts)
    assert (review["pairs"], review["identical_pairs"], review["failed_pairs"]) == (1, 1, 1)
    voter = site.browser()
    assert len(vote(voter, review)) == 1

    texts[NEW][2] = "Kind at last."
    again = open_review(site, texts)
    assert (again["id"], again["pairs"], again["failed_pairs"]) == (review["id"], 2, 0)
    assert len(vote(voter, review)) == 1


def test_a_review_needs_a_pair_to_vote_on_and_not_too_many(site, monkeypatch):
    refusal = open_review(site, {NEW: ["Same.", None], OLD: ["Same.", "Curt."]})
    assert "nothing to vote on" in refusal["error"]["message"]
    monkeypatch.setattr("services.evaluation.reviews.MAX_PAIRS", 2)
    assert "at most 2" in open_review(site, replies(3))["error"]["message"]


def test_a_developer_lists_only_their_own_reviews(site):
    review = open_review(site, replies(1))
    assert site.client(Developer(uid="eve")).get("/reviews").json() == []
    for developer in (ADA, ADMIN):
        assert site.client(developer).get("/reviews").json()[0]["id"] == review["id"]


def test_a_voter_sees_the_whole_context_as_text(site):
    chat = Conversation(
        bot_name=MARKUP, memory=MARKUP, prompt=MARKUP, post_history_instructions="Be brief."
    )
    for number in range(7):
        chat = chat.followed_by("user", f"Message {number} {MARKUP}")
    review = open_review(site, {NEW: [MARKUP], OLD: [""]}, conversations=[chat])
    html = site.browser().get(review["link"]).text
    assert re.findall(r"Message (\d)", html) == list("0123456")
    assert all(each in html for each in ("3 earlier messages", "Be brief.", "An empty reply"))
    assert "<blink>" not in html
