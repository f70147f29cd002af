"""Exports of judged pairs and of a review's votes."""

import json

import pytest

from blocks.ledger.sql.database import now
from domain.evaluation.preferences import read_pairs
from domain.formats.file_warnings import FileWarnings
from domain.review.review import Vote
from domain.submission.submission import ADMIN, Developer
from tests.support.comparisons import compared
from tests.support.in_process import ADA

NEW, OLD = "old-model_v1", "old-model_v2"
REPLIES = {
    NEW: ["Won.", "Lost.", "Tied.", "Same.", None],
    OLD: ["No.", "=Yes", "Too.", "Same.", "Hi."],
}
CALLS = ["a", "b", "tie", "a", "b"]
JUDGED = [("Won.", "No."), ("=Yes", "Lost.")]


def rows(client, path):
    return [json.loads(line) for line in client.get(path).raise_for_status().text.splitlines()]


def trained_on(client, path, format):
    """The pairs that `train-reward` reads in the file."""
    warnings = FileWarnings("file")
    pairs = read_pairs(client.get(path, params={"format": format}).content, "file", warnings)
    assert warnings.lines() == []
    return [(pair.chosen, pair.rejected) for pair in pairs]


def test_judged_pairs_are_labelled_and_given_once(site):
    for _ in range(2):
        judging = compared(site.context, ADA, REPLIES, calls=CALLS)
    ada = site.client(ADA)
    won, lost = rows(ada, "/judged_preferences")
    assert (won["label"], won["judge"]) == ("model-judged", "the-judge")
    assert (won["reason"], won["chosen_letter"], won["score"]) == ("=It is kinder.", "A", 1)
    assert (lost["chosen_submission"], lost["chosen_letter"]) == (OLD, "B")
    assert rows(ada, f"/judgings/{judging.id}/preferences") == [won, lost]
    assert len(rows(ada, f"/models/{OLD}/judged_preferences")) == 2
    assert rows(ada, "/models/old-model_v3/judged_preferences") == []
    assert '"\'=It is kinder."' in ada.get("/judged_preferences?format=csv").text
    assert "Won." not in site.client(ADMIN).get("/preferences").text


def test_conversations_go_only_to_whoever_had_them_judged(site):
    compared(site.context, ADMIN, REPLIES, calls=CALLS)
    assert len(rows(site.client(ADMIN), "/judged_preferences")) == 2
    assert rows(site.client(ADA), f"/models/{NEW}/judged_preferences") == []
    assert rows(site.client(Developer(uid="eve")), "/judged_preferences") == []


@pytest.mark.parametrize("format", ["jsonl", "csv"])
def test_training_reads_both_exports(site, format):
    judging = compared(site.context, ADA, REPLIES, calls=CALLS)
    ada = site.client(ADA)
    review_id = ada.post(f"/comparisons/{judging.id}/review").json()["id"]
    for voter, choice in enumerate(["a", "b", "tie"]):
        site.context.ledger.reviews.vote(review_id, Vote(1, str(voter), choice, now()))
    assert trained_on(ada, "/judged_preferences", format) == JUDGED
    people = trained_on(ada, f"/reviews/{review_id}/preferences", format)
    assert people == [("Won.", "No."), ("No.", "Won.")]
