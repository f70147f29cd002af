from datetime import timedelta

import pytest
from prometheus_client.parser import text_string_to_metric_families

from blocks.ledger import counts, runs
from blocks.ledger.sql.database import Database, now
from domain.deployment.gpu_slots import Capacity, SlotRequest
from domain.errors import Unavailable
from domain.submission.leaderboard import HUMAN
from domain.submission.submission import ADMIN
from tests.support.in_process import ADA
from tests.support.ledger import submit


def scrape(client):
    """Each sample by its name, and then its labels' values in the order of their names."""
    families = text_string_to_metric_families(client.get("/metrics").raise_for_status().text)
    return {
        " ".join(
            [each.name.removeprefix("paddock_"), *dict(sorted(each.labels.items())).values()]
        ): each.value
        for family in families
        for each in family.samples
    }


def test_requests_are_counted_by_template_and_no_caller_makes_a_label(site, monkeypatch):
    ada = site.with_settings(requests_per_minute=6).client(ADA)
    for path in ("/models/odd1", "/models/odd2", "/odd3", "/s/odd4", "/static/odd5"):
        ada.get(path)
    ada.request("ODD", "/slots")
    monkeypatch.setattr(runs.Journal, "lines", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        ada.get("/models/old-model_v1")
    ada.get("/models/odd6")
    ada.headers.update(site.bearer(ADA))
    seen = scrape(ada)
    for labels, count in {
        "GET /models/{submission_id} 404": 2,
        "GET /models/{submission_id} 500": 1,
        "GET /models/{submission_id} 429": 1,
        "GET /s/{submission_id} 404": 1,
        "GET other 404": 2,
    }.items():
        assert seen[f"http_requests_total {labels}"] == count
        assert seen[f"http_request_duration_seconds_count {labels}"] == count
    assert not any("odd" in name.lower() for name in seen)
    assert seen["process_resident_memory_bytes"] > 0
    assert not any(name.startswith("http_") for name in scrape(site.client(ADA)))


def test_the_gauges_follow_the_ledger(site, monkeypatch):
    ada, ledger, [gpu] = site.client(ADA), site.context.ledger, site.context.slots
    before = scrape(ada)
    assert (before["oldest_stage_age_seconds"], "leaderboard_age_seconds" in before) == (0, False)

    new = submit(ledger)
    monkeypatch.setattr("blocks.ledger.runs.now", lambda: now() - timedelta(hours=1))
    ledger.runs.begin_stage([new.id], "visit", "deploy", "inspect")
    ledger.leaderboards.publish(HUMAN, [], 1)
    job, waiter = (SlotRequest(name=name, gpu_class=gpu, purpose="a job") for name in "ab")
    seen = {}

    def look_and_give_up(_):
        seen.update(scrape(ada))
        raise TimeoutError

    with ledger.slots.use(job, Capacity(2), print, print):
        with pytest.raises(TimeoutError):
            ledger.slots.use(
                waiter, Capacity(2), look_and_give_up, print, ledger.slots.awake()
            ).__enter__()
        monkeypatch.setattr(counts, "now", lambda: now() + timedelta(hours=1))
        assert scrape(ada)[f"slots_held {gpu}"] == 1  # The job's lease has run out.
    wanted = {
        "ledger_up": 1,
        "ledger_writable": 1,
        "submissions deployed": 2,
        "submissions pending": 1,
        "submissions torndown": 0,
        "open_runs deploy queued": 1,
        f"slots {gpu}": 2,
        f"slots_held {gpu}": 2,
        f"slots_waiting {gpu}": 1,
        "votes": 1,
    }
    assert {name: seen[name] for name in wanted} == wanted
    assert seen["oldest_stage_age_seconds"] >= 3600 > seen["leaderboard_age_seconds"]


def test_without_the_ledger_it_answers_only_keys_that_it_knows(site, monkeypatch):
    known, unseen, revoked = (site.client(ADA) for _ in range(3))
    browser = site.browser(ADMIN)
    assert scrape(known)["ledger_up"] == scrape(revoked)["ledger_up"] == 1
    site.context.ledger.api_keys.revoke(revoked.headers["Authorization"].split("_")[1])
    assert revoked.get("/metrics").status_code == 401

    def down(*_):
        raise Unavailable("The ledger cannot be used.")

    monkeypatch.setattr(Database, "_transaction", down)
    seen = scrape(known)
    assert (seen["ledger_up"], "votes" in seen) == (0, False)
    assert unseen.get("/metrics").status_code == revoked.get("/metrics").status_code == 503
    assert "<h1>Something went wrong" in browser.get("/").text
