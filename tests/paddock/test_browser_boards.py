"""The boards, a submission's page and the admin's page of voters, in Chromium."""

import re

import pytest

from blocks.ledger.sql.database import now
from domain.arena.keeps.board import KeepRate, KeepRates, PositionRate
from domain.formats.votes.file import read_votes
from domain.submission.submission import ADMIN
from services.arena.screening import update_flags
from tests.support.browser import MARKUP, PHONE, expect, look, press
from tests.support.console import ANN

pytestmark = pytest.mark.browser


def test_one_table_has_outside_models_and_length_controlled_ratings(visit):
    page = visit("/", ADMIN)
    top = page.locator(".board tbody tr").first
    expect(page.locator("table")).to_have_count(1)
    expect(top).to_contain_text(re.compile(r"^\s*1\s+GPT-4"))
    expect(page.get_by_role("link", name="40 left out")).to_have_attribute("href", "/voters")
    expect(page.locator("#board")).to_contain_text("It leaves out 12 votes with no reply lengths")
    look(page, "leaderboard-imported")
    page.get_by_role("link", name="Length-controlled").click()
    expect(page.locator(".board tbody tr").nth(3)).to_contain_text("GPT-4")


def test_search_filters_and_order_on_a_phone(visit):
    page = visit("/", viewport=PHONE)
    names = page.locator(".board tbody th")

    def search(words):
        page.get_by_role("searchbox").fill(words)
        with page.expect_navigation():
            press(page, "Apply")

    for words in ("Alice", "eclair", "smollm2 135m"):
        search(words)
        expect(names).to_contain_text(["Éclair"])
        expect(names).to_have_count(1)
    search("gpt")
    expect(names).to_have_text([re.compile("GPT-4")])

    page.get_by_label("Developer").fill("ANN")
    page.get_by_label("Size").fill("huge")
    search("")
    expect(page.get_by_role("status")).to_contain_text("The size “huge” cannot be used")
    expect(names).to_have_text([re.compile("Smol v1"), re.compile("Smol v2")])
    page.get_by_label("Order").select_option("Lowest first")
    search("")
    expect(names).to_have_text([re.compile("Smol v2"), re.compile("Smol v1")])
    look(page, "leaderboard-bad-filter")


def test_a_bad_page_an_empty_download_and_the_reference(visit):
    page = visit("/?page=0", ANN)
    expect(page.get_by_role("status")).to_contain_text("This is the first page")
    page.goto("/s/o-m_v2")
    page.get_by_role("link", name="Download Preference Data").click()
    expect(page.locator("main")).to_contain_text("Smol v2 has not won or lost a battle here")
    look(page, "empty-download")
    page.get_by_role("link", name="Go back").click()
    page.get_by_role("link", name="API reference").click()
    keys = page.locator("summary", has=page.get_by_text("/keys", exact=True))
    keys = keys.filter(has_text="POST")
    expect(keys).to_contain_text(re.compile(r"admins only\s+Create a key"))
    look(page, "reference")


def test_a_tie_is_half_and_a_teardown_ends_the_rank_at_once(visit):
    page = visit("/s/o-m_v1", ANN)
    won = page.locator(".tile", has_text="Battles won")
    expect(won).to_contain_text(re.compile(r"41%\s+of 200; a tie counts as half"))
    expect(page.locator(".rivals tr", has_text="Smol v2")).to_contain_text(
        re.compile(r"60.30.10\s+75%")
    )
    expect(page.locator(".tile", has_text="Length-controlled")).to_contain_text("equally long")
    expect(page.locator(".tile").first).to_contain_text("rank 2")
    look(page, "submission-rated")
    press(page, "Tear down")
    press(page, "Yes, tear it down")
    expect(page.locator("#head")).to_contain_text("Not ranked")
    expect(page.locator(".tile").first).not_to_contain_text("rank")
    page.get_by_role("link", name="Leaderboard").click()
    expect(page.locator("tr", has_text="Smol v1").locator(".place")).to_have_text("\N{EN DASH}")


def test_keep_rates_are_shown_with_how_to_connect_a_client(console, visit):
    rows = [
        KeepRate(
            submission_id=name,
            keep_rate=kept / 400,
            interval=(kept / 400 - 0.05, kept / 400 + 0.05),
            rank=rank,
            group=1,
            kept=kept,
            discarded=400 - kept,
            conversations=60,
        )
        for name, kept, rank in (("o-m_v2", 288, 1), ("o-m_v1", 276, 1), (console.eclair, 160, 3))
    ]
    positions = [PositionRate(position=n, kept=300 - 50 * n, discarded=120) for n in range(1, 5)]
    console.ledger.keeps.publish(KeepRates(timestamp=now(), rows=rows, positions=positions))
    page = visit("/")
    page.get_by_role("link", name="Kept in chat").click()
    expect(page.locator("td.place")).to_have_text(["=1", "=1", "3"])
    expect(page.locator(".board tbody tr").first).to_contain_text(
        re.compile(r"Smol v2.*temperature 1.2.*72%.*67% to 77%", re.S)
    )
    expect(page.locator("#connect")).to_contain_text(f"{console.url}/v1")
    expect(page.locator("#connect")).not_to_contain_text("turned off")
    look(page, "kept")
    page.get_by_role("link", name="Arena", exact=True).click()
    page.get_by_role("link", name="chat from SillyTavern").click()
    expect(page.locator("#connect")).to_be_in_viewport()


def test_an_admin_voids_and_clears_voters_and_undoes_an_import(console, visit):
    ledger = console.ledger
    before = ledger.arena.vote_count()
    rigged = [f"{console.eclair},GPT-4,{voter}" for voter in ("eve", "mal") for _ in range(30)]
    file = read_votes("\n".join(["winner,loser,voter", *rigged]).encode(), "votes", None)
    ledger.imports.add(file, f"{MARKUP}.csv")
    update_flags(console.context)
    expect(visit("/", ANN).get_by_role("link", name="Voters")).to_have_count(0)
    page = visit("/", ADMIN, expected=[404])
    page.get_by_role("link", name="Voters").click()
    flagged, decided = page.locator("#flagged li"), page.locator("#decided li")
    expect(flagged).to_contain_text([f"Won 30 of 30 for {console.eclair}"] * 2)
    assert page.locator("main [style]").count() == 0
    look(page, "voters")

    flagged.first.get_by_role("button", name="Void").click()
    expect(decided).to_contain_text(["voided"])
    flagged.get_by_role("button", name="Clear").click()
    expect(decided).to_contain_text(["cleared", "voided"])
    assert ledger.arena.vote_count() == before + 30
    voided = decided.last.locator("code").inner_text()

    source = page.get_by_label("Another voter or group")
    source.fill("voter:nobody")
    press(page, "Clear")
    expect(source).to_have_accessible_description(re.compile("No vote came from voter:nobody"))
    expect(source).to_be_in_viewport()
    look(page, "voters-decided")
    source.fill(voided)
    press(page, "Clear")
    expect(decided).to_contain_text(["cleared", "cleared"])
    assert ledger.arena.vote_count() == before + 60

    latest = page.locator("#imports li").first
    for action, state, votes in (("Undo", "undone", 0), ("Restore", "counts", 60)):
        latest.get_by_role("button", name=action).click()
        expect(latest.locator(".pill")).to_have_text(state)
        expect(latest).to_be_in_viewport()
        assert ledger.arena.vote_count() == before + votes
