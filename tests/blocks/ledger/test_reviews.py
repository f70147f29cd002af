from concurrent.futures import ThreadPoolExecutor

import pytest

from blocks.ledger.sql.database import now
from domain.errors import NotFound
from domain.review.review import Vote
from tests.support.ledger import review_pair, stored_review


def test_simultaneous_votes_of_one_voter_leave_one(ledger):
    review = stored_review(ledger, [review_pair("x"), review_pair("y")])
    with ThreadPoolExecutor(4) as pool:
        votes = [Vote(2, voter, "a", now()) for voter in ("ann", "ann", "ann", "bob")]
        list(pool.map(ledger.reviews.vote, [review.id] * 4, votes))
    assert ledger.reviews.vote_counts(review.id) == {1: 0, 2: 2}
    assert [vote.voter for vote in ledger.reviews.votes(review.id, "bob")] == ["bob"]


def test_saving_again_keeps_the_link_and_the_numbers_but_no_old_score(ledger):
    reviews = ledger.reviews
    review = stored_review(ledger, [review_pair("x", 1), review_pair("y", 1)])
    again = review.model_copy(update={"link": "/review/other", "judge": "another"})
    reviews.save(again, [review_pair("z", 0.5), review_pair("y", 0)])
    assert reviews.at_link(review.link).judge == "another"
    assert [reviews.pair(review.id, number).key for number in (1, 2, 3)] == ["x", "y", "z"]
    scores = {number: each.score for number, each in reviews.scores(review.id).items()}
    assert scores == {1: None, 2: 0, 3: 0.5}
    with pytest.raises(NotFound):
        reviews.at_link(again.link)
