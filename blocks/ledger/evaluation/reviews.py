"""Blind reviews, their pairs and their votes."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, func, select

from blocks.ledger.sql.database import Database
from blocks.ledger.sql.schema.evaluation import review_pairs, review_votes, reviews
from domain.errors import NotFound
from domain.review.review import Pair, PairScore, Review, Vote
from domain.submission.submission import Developer

# What a later comparison of the same replies may change.
_REFRESHED = {"judging_id", "judge", "identical_pairs", "failed_pairs"}


class Reviews:
    def __init__(self, database: Database) -> None:
        self._database = database

    def save(self, review: Review, pairs: Sequence[Pair]) -> None:
        """Create the review. If it exists, add its new pairs and take the new judge's scores."""
        with self._database.write(_lock(review.id)) as db:
            refresh = reviews.update().filter_by(id=review.id)
            if not db.execute(refresh.values(review.model_dump(include=_REFRESHED))).rowcount:
                db.execute(reviews.insert().values(review.model_dump()))
            _save_pairs(db, review.id, pairs)

    def update(self, review_id: str, **changes: Any) -> None:
        with self._database.write(_lock(review_id)) as db:
            db.execute(reviews.update().filter_by(id=review_id).values(changes))

    def find(self, **columns: str) -> Review | None:
        with self._database.read() as db:
            row = db.execute(select(reviews).filter_by(**columns)).mappings().first()
        return Review.model_validate(row) if row else None

    def get(self, review_id: str) -> Review:
        if review := self.find(id=review_id):
            return review
        raise NotFound(f"There is no review {review_id!r}.", "`paddock reviews` lists yours.")

    def at_link(self, link: str) -> Review:
        if review := self.find(link=link):
            return review
        raise NotFound(
            "This review is closed, or the link is incomplete.", "Ask the person who sent it."
        )

    def recent(self, developer: Developer, limit: int, offset: int = 0) -> list[Review]:
        """Newest first. An admin gets everyone's."""
        query = select(reviews).order_by(reviews.c.timestamp.desc()).limit(limit).offset(offset)
        if not developer.admin:
            query = query.filter_by(developer_uid=developer.uid)
        with self._database.read() as db:
            return [Review.model_validate(row) for row in db.execute(query).mappings()]

    def pair(self, review_id: str, number: int) -> Pair:
        query = select(review_pairs).filter_by(review_id=review_id, number=number)
        with self._database.read() as db:
            row = db.execute(query).mappings().first()
        if row is None:
            raise NotFound(f"This review has no pair {number}.")
        return Pair.model_validate(row)

    def scores(self, review_id: str) -> dict[int, PairScore]:
        columns = review_pairs.c["number", *PairScore._fields]
        with self._database.read() as db:
            rows = db.execute(select(*columns).filter_by(review_id=review_id))
            return {number: PairScore(*fields) for number, *fields in rows}

    def vote(self, review_id: str, vote: Vote) -> None:
        """Store a vote, in place of the voter's earlier one on that pair."""
        identity = {"review_id": review_id, "pair": vote.pair, "voter": vote.voter}
        with self._database.write(f"review votes by {vote.voter}") as db:
            db.execute(review_votes.delete().filter_by(**identity))
            db.execute(review_votes.insert().values(review_id=review_id, **vote._asdict()))

    def votes(self, review_id: str, voter: str | None = None) -> list[Vote]:
        """Oldest first."""
        query = select(*review_votes.c[Vote._fields]).filter_by(review_id=review_id)
        if voter:
            query = query.filter_by(voter=voter)
        with self._database.read() as db:
            return [Vote(*row) for row in db.execute(query.order_by(review_votes.c.timestamp))]

    def vote_counts(self, review_id: str) -> dict[int, int]:
        """For every pair, including those without a vote."""
        query = (
            select(review_pairs.c.number, func.count(review_votes.c.voter))
            .select_from(review_pairs.outerjoin(review_votes))
            .where(review_pairs.c.review_id == review_id)
            .group_by(review_pairs.c.number)
        )
        with self._database.read() as db:
            return dict(db.execute(query).all())


def _lock(review_id: str) -> str:
    return f"review {review_id}"


def _save_pairs(db: Connection, review_id: str, pairs: Sequence[Pair]) -> None:
    stored = select(review_pairs.c.key, review_pairs.c.number).filter_by(review_id=review_id)
    numbers = dict(db.execute(stored).all())
    # No score of an earlier judge may remain.
    update = review_pairs.update().filter_by(review_id=review_id)
    db.execute(update.values(score=None))
    for pair in pairs:
        if pair.key in numbers:
            db.execute(update.filter_by(number=numbers[pair.key]).values(score=pair.score))
        else:
            numbers[pair.key] = len(numbers) + 1
            row = {"review_id": review_id, "number": numbers[pair.key], **pair.model_dump()}
            db.execute(review_pairs.insert(), row)
