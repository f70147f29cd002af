"""The forms, boards and submission pages in Chromium, on one server with a seeded ledger."""

import re
from types import SimpleNamespace
from uuid import uuid4

import pytest

from blocks.settings import Settings
from domain.arena.ratings import Ratings
from domain.arena.standing import LengthEffect, ranked
from domain.arena.tally import vote_frame
from domain.formats.votes.file import read_votes
from domain.submission.leaderboard import HUMAN_BOARD, LENGTH_BOARD
from domain.submission.lifecycle import Status
from domain.submission.submission import ADMIN, Developer
from paddock.api.app import create_app
from services.context import Context
from services.runs.subjects import JudgingSubject, SubmissionSubject
from tests.support.browser import PHONE, expect, look, served
from tests.support.console import ANN, deployed
from tests.support.ledger import move, submit

pytestmark = pytest.mark.browser

REFUSALS = (401, 403, 409, 413, 422, 503)
SMOL = "HuggingFaceTB/SmolLM2-135M"


def seed(context):
    """Two versions of Ann's model, one of Alice's, and an outside model that leads."""
    first, second = (
        deployed(context, "Smol", speed, generation_params={"temperature": temperature})
        for speed, temperature in ((1, 0.7), (2, 1.2))
    )
    eclair = submit(context.ledger, Developer(uid="alice"), model_repo=SMOL, model_name="Éclair")
    move(context.ledger, eclair, Status.DEPLOYED)
    results = [  # with the wins, ties and losses of the first
        ("GPT-4", first, 90, 5, 5),
        ("GPT-4", eclair.id, 90, 5, 5),
        (first, second, 60, 30, 10),
        (second, eclair.id, 40, 20, 40),
    ]
    rows = ["a,b,winner"]
    for a, b, *counts in results:
        for label, count in zip(("a", "tie", "b"), counts, strict=True):
            rows += [f"{a},{b},{label}"] * count
    file = read_votes("\n".join(rows).encode(), "votes", None)
    context.ledger.imports.add(file)
    standings = ranked(Ratings(vote_frame(file.votes)).standings())
    boards = context.ledger.leaderboards
    boards.publish(HUMAN_BOARD, standings, len(file.votes), left_out=40)
    mirrored = [
        each.model_copy(
            update={"rating": 2000 - each.rating, "low": 2000 - each.high, "high": 2000 - each.low}
        )
        for each in standings
    ]
    effect = LengthEffect(coefficient=150, low=90, high=210, votes=388, votes_without_lengths=12)
    boards.publish(LENGTH_BOARD, mirrored, 388, length_effect=effect)


@pytest.fixture(scope="module")
def console(tmp_path_factory, hub_server):
    home = tmp_path_factory.mktemp("console")
    settings = Settings(
        home=home, hub_endpoint=hub_server.url, max_live_submissions=2, max_upload_mb=1
    )
    context = Context.configured(settings)
    context.ledger.migrate()
    seed(context)
    with pytest.MonkeyPatch.context() as patch, served(create_app(context)) as url:
        for subject in (SubmissionSubject, JudgingSubject):
            patch.setattr(subject, "call_prefect", lambda *_, **__: None)
        yield SimpleNamespace(url=url, ledger=context.ledger)


@pytest.fixture
def visit(console, open_page):
    """Opens a path as a developer, by default a new one."""

    def visit_(path, developer=None, **options):
        page = open_page(expected=REFUSALS, base_url=console.url, **options)
        page.key = sign_in(console, page, developer or Developer(uid=uuid4().hex[:8]))
        page.goto(path)
        return page

    return visit_


@pytest.fixture
def repo(hub_server, tmp_path):
    name = f"forms/{uuid4().hex[:8]}"
    published = hub_server.publish(name, tmp_path)
    published.name = name
    yield published
    published.responsive.set()


def sign_in(console, page, developer):
    key = console.ledger.api_keys.create(developer)
    headers = {"Authorization": f"Bearer {key.key}"}
    page.request.get(page.request.post("/sign-in-links", headers=headers).json()["path"])
    return key


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def submitted(console, page):
    page.wait_for_url("**/s/*")
    return console.ledger.submissions.get(page.url.rpartition("/")[2])


def refused(page, reason):
    alert = page.locator("#form-error").get_by_role("alert")
    expect(alert).to_contain_text(reason)
    expect(alert).to_be_in_viewport()


def test_the_repos_chat_template_is_used_after_a_template_was_edited(console, visit, repo):
    page = visit("/submit")
    page.get_by_label("Hugging Face repo").fill(repo.name)
    template = page.get_by_label("Bot template")
    preset = page.get_by_label("Preset", exact=True)
    template.fill("Mine {message}")
    preset.select_option("chatml")
    preset.select_option("custom")
    expect(template).to_have_value("Mine {message}")
    preset.select_option("chat_template")
    expect(template).to_be_hidden()
    expect(page.locator("#preview")).to_contain_text("taken from the repo")
    press(page, "Submit")
    assert submitted(console, page).spec.formatter == "chat_template"


@pytest.mark.parametrize("script", [True, False])
def test_a_token_is_kept_or_else_marked_while_a_value_is_mended(console, visit, repo, script):
    page = visit("/submit", viewport=PHONE, java_script_enabled=script)
    page.get_by_label("Hugging Face repo").fill(repo.name)
    page.get_by_text("Revision, base, ranker and token").click()
    token = page.get_by_label("Hub token")
    token.fill("hf_secret")
    top_p = page.get_by_label("Top p")
    top_p.fill("2")
    press(page, "Submit")
    expect(top_p).to_be_focused()
    expect(top_p).to_be_in_viewport()
    top_p.fill("0.9")
    if script:
        expect(page.locator(".problem")).to_have_count(0)
        expect(page.get_by_role("alert")).to_have_count(0)
    else:
        expect(token).to_have_accessible_description(re.compile("Enter it again"))
        look(page, "submit-without-script")
        token.fill("hf_secret")
    press(page, "Submit")
    access = console.ledger.submissions.access(submitted(console, page))
    assert access.token.get_secret_value() == "hf_secret"


def test_the_form_stays_at_the_limit_and_when_the_session_is_lost(console, visit, repo):
    bo = Developer(uid="bo")
    live = [submit(console.ledger, bo, model_repo="bo/m") for _ in range(2)]
    page = visit("/submit", bo, viewport=PHONE)
    page.get_by_label("Hugging Face repo").fill(repo.name)
    page.get_by_label("Name", exact=True).fill("Typed by hand")
    press(page, "Submit")
    refused(page, "which is the limit")
    look(page, "submit-limit")
    move(console.ledger, live[0], Status.FAILED)

    console.ledger.api_keys.revoke(page.key.id)
    press(page, "Submit")
    refused(page, "You are signed out")
    page.context.clear_cookies()
    page.get_by_label("Temperature").fill("0.5")
    press(page, "Submit")
    refused(page, "You are signed out")
    look(page, "submit-signed-out")
    sign_in(console, page, bo)  # as in another tab
    press(page, "Submit")
    spec = submitted(console, page).spec
    assert (spec.model_name, spec.generation_params.temperature) == ("Typed by hand", 0.5)


def test_a_hub_that_fails_is_reported_and_can_be_overruled(console, visit, repo):
    page = visit("/submit")
    page.get_by_label("Hugging Face repo").fill("no/such-repo")
    expect(page.locator("#hub-status")).to_contain_text("does not exist, or is private")
    repo.outages = 100
    page.get_by_label("Hugging Face repo").fill(repo.name)
    expect(page.locator("#hub-status")).to_contain_text("The Hub answered 503")
    press(page, "Submit")
    refused(page, "The Hub answered 503")
    look(page, "submit-hub-down")
    press(page, "Submit anyway")
    assert submitted(console, page).spec.model_repo == repo.name


def test_typing_goes_on_while_the_hub_hangs(console, visit, repo):
    repo.responsive.clear()
    page = visit("/submit")
    name = page.get_by_label("Name", exact=True)
    with page.expect_request("**ask_hub*"):
        page.get_by_label("Hugging Face repo").fill(repo.name)
    press(page, "Submit")
    name.press_sequentially("Typed while")
    page.get_by_label("Bot template").fill("Mine {message}")
    expect(page.locator("#preview pre")).to_contain_text("Mine ")
    name.press("End")
    refused(page, "The Hub cannot be reached")
    page.keyboard.type(" it hung")
    repo.responsive.set()
    page.keyboard.press("Enter")
    submission = submitted(console, page)
    assert (submission.name, submission.revision) == ("Typed while it hung", repo.commit)


def test_the_comparison_form_keeps_its_file_through_every_refusal(console, visit):
    page = visit("/compare/new", ANN, viewport=PHONE)
    file = page.get_by_label("File", exact=True)
    second = page.get_by_label("B, the one to beat")
    page.get_by_label("A, the candidate").select_option("o-m_v1")
    second.select_option("o-m_v2")
    file.set_input_files({"name": "big.jsonl", "mimeType": "text/plain", "buffer": b"x" * 70_000})
    press(page, "Compare")
    refused(page, "max_upload_mb")

    chat = b'{"messages": [{"role": "user", "content": "Kept?"}]}'
    file.set_input_files({"name": "chat.jsonl", "mimeType": "text/plain", "buffer": chat})
    second.select_option("o-m_v1")
    press(page, "Compare")
    expect(second).to_have_accessible_description("Choose two different contestants.")
    expect(second).to_be_in_viewport()
    look(page, "compare-refused")
    second.select_option("o-m_v2")
    page.context.clear_cookies()
    press(page, "Compare")
    refused(page, "You are signed out")
    sign_in(console, page, ANN)
    press(page, "Compare")
    expect(page.locator("h1")).to_contain_text("Smol v1 against Smol v2")
    expect(page.locator("main")).to_contain_text("1 conversation ·")


def test_an_admin_submits_an_endpoint(console, visit):
    page = visit("/submit", ADMIN)
    page.get_by_role("link", name="Submit an endpoint").click()
    page.get_by_label("Base URL").fill("localhost")
    page.get_by_label("Model", exact=True).fill("production")
    page.get_by_label("API key").fill("sk-secret-key")
    press(page, "Submit")
    expect(page.get_by_label("Base URL")).to_have_accessible_description(re.compile("http or"))
    look(page, "submit-endpoint")
    page.get_by_label("Base URL").fill("http://127.0.0.1:1/v1")  # Nothing deploys it.
    press(page, "Submit")
    assert console.ledger.submissions.address(submitted(console, page)).key == "sk-secret-key"


def test_a_resubmission_is_told_apart_in_lists_headings_and_the_teardown_dialog(
    console, visit, repo
):
    cy = Developer(uid="cy")
    old = submit(console.ledger, cy, model_repo=repo.name, model_name="Twin")
    page = visit(f"/submit?again={old.id}", cy)
    page.get_by_label("Temperature").fill("1.6")
    press(page, "Resubmit")
    expect(page.locator("h1")).to_have_text("Twin v2 pending")
    expect(page.locator(".heading")).to_contain_text("Unlike v1, it has temperature 1.6")
    press(page, "Tear down")
    expect(page.get_by_role("alertdialog")).to_contain_text(re.compile("Twin v2.*ure 1.6", re.S))
    look(page, "teardown-dialog")
    page.goto("/mine")
    expect(page.locator(".rows li")).to_contain_text(
        [
            re.compile(f"Twin v{version}.*temperature {value}", re.S)
            for version, value in ((2, 1.6), (1, 1.0))
        ]
    )
    look(page, "mine-versions")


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
    page.get_by_role("link", name="Kept in chat").wait_for()


def test_search_filters_and_order_on_a_phone(visit):
    page = visit("/", viewport=PHONE)
    names = page.locator(".board tbody th")

    def search(words):
        page.get_by_role("searchbox").fill(words)
        with page.expect_navigation():
            press(page, "Apply")

    for words in ("Alice", "eclair", "135m smollm2"):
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
    keys = page.locator("summary", has_text="POST /keys ")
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
    page.goto("/?search=o-m_v1")
    expect(page.locator("td.place")).to_have_text("\N{EN DASH}")
