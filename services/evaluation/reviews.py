"""Opens and closes blind reviews, and reads their results."""

from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import groupby

from domain.arena.battle import Preference
from domain.errors import Conflict, Forbidden
from domain.evaluation.judging import Judging
from domain.review import selection
from domain.review.exports import vote_preference
from domain.review.link import new_link
from domain.review.results import Results
from domain.review.review import DEFAULT_VOTES_PER_PAIR, MAX_PAIRS, Review, ReviewRequest
from domain.review.tally import tally
from domain.submission.submission import Developer
from services.context import Context
from services.evaluation.comparisons import load_comparison


def open_review(context: Context, judging: Judging, request: ReviewRequest) -> Review:
    """Create the comparison's review, or return the one that these replies already have."""
    reviews = context.ledger.reviews
    comparison = load_comparison(context, judging)
    exchanges = selection.differing(comparison)
    review_id = selection.review_id(comparison, judging.developer_uid)
    review = Review(
        id=review_id,
        timestamp=datetime.now(UTC),
        developer_uid=judging.developer_uid,
        judging_id=judging.id,
        a=comparison.a.name,
        b=comparison.b.name,
        judge=comparison.judge,
        votes_per_pair=DEFAULT_VOTES_PER_PAIR,
        identical_pairs=sum(map(selection.is_identical, comparison.exchanges)),
        failed_pairs=sum(each.failed for each in comparison.exchanges),
        link=new_link(),
    )
    if not exchanges:
        raise Conflict(
            f"There is nothing to vote on: {review.identical_pairs:,} pairs have identical "
            f"replies, and {review.failed_pairs:,} have a failed side.",
            "Compare other contestants, or use other conversations.",
        )
    if len(exchanges) > MAX_PAIRS:
        raise Conflict(
            f"That would be {len(exchanges):,} pairs, and a review holds at most {MAX_PAIRS:,}.",
            "Use fewer conversations, with --limit.",
        )
    earlier = reviews.find(id=review_id)
    swapped = earlier is not None and earlier.a != review.a
    reviews.save(review, [selection.pair_of(each, swapped) for each in exchanges])
    return adjust(context, review_id, request)


def adjust(context: Context, review_id: str, request: ReviewRequest) -> Review:
    if request.votes_per_pair:
        context.ledger.reviews.update(review_id, votes_per_pair=request.votes_per_pair)
    return context.ledger.reviews.get(review_id)


def owned_review(context: Context, review_id: str, developer: Developer) -> Review:
    review = context.ledger.reviews.get(review_id)
    if not developer.admin and review.developer_uid != developer.uid:
        raise Forbidden("That review belongs to another developer.")
    return review


def close(context: Context, review: Review) -> Review:
    context.ledger.reviews.update(review.id, link=None)
    return context.ledger.reviews.get(review.id)


def reopen(context: Context, review: Review) -> Review:
    """Give a closed review a new link. The old one stays dead, in case it had leaked."""
    if review.link is None:
        context.ledger.reviews.update(review.id, link=new_link())
    return context.ledger.reviews.get(review.id)


def results(context: Context, review: Review) -> Results:
    reviews = context.ledger.reviews
    votes = reviews.votes(review.id)  # First, so that every vote's pair is among the scores.
    return tally(review, reviews.scores(review.id), votes)


def preferences(context: Context, review: Review) -> Iterator[Preference]:
    """One row for each vote that is not a tie."""
    reviews = context.ledger.reviews
    decided = sorted(vote for vote in reviews.votes(review.id) if vote.choice != "tie")
    for number, votes in groupby(decided, key=lambda vote: vote.pair):
        pair = reviews.pair(review.id, number)
        yield from (vote_preference(review, pair, vote) for vote in votes)
