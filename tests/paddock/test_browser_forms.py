"""The forms in Chromium: whatever refuses one, it keeps what was typed."""

import re
from uuid import uuid4

import pytest

from domain.submission.lifecycle import Status
from domain.submission.submission import ADMIN, Developer
from tests.support.browser import PHONE, expect, follow, look, press
from tests.support.browser_console import sign_in
from tests.support.console import ANN
from tests.support.ledger import move, submit

pytestmark = pytest.mark.browser


@pytest.fixture
def repo(hub_server, tmp_path):
    name = f"forms/{uuid4().hex[:8]}"
    published = hub_server.publish(name, tmp_path)
    published.name = name
    yield published
    published.responsive.set()


def submitted(console, page):
    page.wait_for_url("**/s/*")
    return console.ledger.submissions.get(page.url.rpartition("/")[2])


def refused(page, reason):
    alert = page.locator("#form-error").get_by_role("alert")
    expect(alert).to_contain_text(reason)
    expect(alert).to_be_in_viewport()


def test_the_repos_chat_template_is_used_after_a_template_was_edited(console, visit, repo):
    page = visit("/submit")
    look(page, "submit")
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
    follow(page, "Submit an endpoint")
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
