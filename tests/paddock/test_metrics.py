from datetime import timedelta

import pytest
from prometheus_client.parser import text_string_to_metric_families

from blocks.ledger import counts, logs
from blocks.ledger.sql.database import Database, now
from domain.deployment.gpu_slots import Capacity, SlotRequest
from domain.errors import Unavailable
from domain.submission.leaderboard import HUMAN_BOARD
from domain.submission.submission import ADMIN
from tests.support.in_process import ADA
from tests.support.ledger import submit


def scrape(client):
    """Map "name label_value ..." to each sample's value. Labels are in alphabetical order."""
    text = client.get("/metrics").raise_for_status().text
    samples = {}
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            label_values = [value for _, value in sorted(sample.labels.items())]
            key = " ".join([sample.name.removeprefix("paddock_"), *label_values])
            samples[key] = sample.value
    return samples


def test_requests_are_counted_by_route_template_and_labels_never_contain_client_input(
    site, monkeypatch
):
    ada = site.with_settings(requests_per_minute=6).client(ADA)
    for path in ("/models/odd1", "/models/odd2", "/odd3", "/s/odd4", "/static/odd5"):
        ada.get(path)
    ada.request("ODD", "/slots")
    monkeypatch.setattr(logs.Logs, "lines", lambda *_: 1 / 0)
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
    ada = site.client(ADA)
    ledger = site.context.ledger
    [gpu] = site.context.slots
    before = scrape(ada)
    assert before["oldest_stage_age_seconds"] == 0
    assert "leaderboard_age_seconds" not in before

    new = submit(ledger)
    monkeypatch.setattr("blocks.ledger.runs.now", lambda: now() - timedelta(hours=1))
    ledger.runs.begin_stage([new.id], "visit", "deploy", "inspect")
    ledger.leaderboards.publish(HUMAN_BOARD, [], 1)
    job, waiter = (SlotRequest(name=name, gpu_class=gpu, purpose="a job") for name in "ab")
    seen = {}

    def scrape_and_stop_waiting(_):
        seen.update(scrape(ada))
        raise TimeoutError

    with ledger.slots.use(job, Capacity(2), print, print):
        with pytest.raises(TimeoutError):
            ledger.slots.use(
                waiter, Capacity(2), scrape_and_stop_waiting, print, ledger.slots.awake()
            ).__enter__()
        monkeypatch.setattr(counts, "now", lambda: now() + timedelta(hours=1))
        assert scrape(ada)[f"slots_held {gpu}"] == 1  # The job's lease has expired.
    expected = {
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
    assert {name: seen[name] for name in expected} == expected
    assert seen["oldest_stage_age_seconds"] >= 3600 > seen["leaderboard_age_seconds"]


def test_while_the_ledger_is_down_only_previously_valid_keys_can_scrape(site, monkeypatch):
    known, unseen, revoked = (site.client(ADA) for _ in range(3))
    browser = site.browser(ADMIN)
    assert scrape(known)["ledger_up"] == scrape(revoked)["ledger_up"] == 1
    site.context.ledger.api_keys.revoke(revoked.headers["Authorization"].split("_")[1])
    assert revoked.get("/metrics").status_code == 401

    def down(*_):
        raise Unavailable("The ledger cannot be used.")

    monkeypatch.setattr(Database, "_transaction", down)
    seen = scrape(known)
    assert seen["ledger_up"] == 0
    assert "votes" not in seen
    assert unseen.get("/metrics").status_code == revoked.get("/metrics").status_code == 503
    assert "<h1>Something went wrong" in browser.get("/").text
