"""The latest standings of each leaderboard, and how they came to be."""

from collections.abc import Collection, Sequence
from datetime import datetime

from sqlalchemy import exists, select

from blocks.ledger.database import Database, now
from blocks.ledger.schema import boards, past_standings, standings, submissions
from domain.leaderboard import HUMAN, Filters
from domain.standing import PastStanding, Standing
from domain.values import Value

_BEST_FIRST = (standings.c.group.nulls_last(), standings.c.rating.desc())


class Board(Value):
    timestamp: datetime | None = None
    votes: int = 0
    groups: int = 0


class Boards:
    def __init__(self, database: Database) -> None:
        self._database = database

    def publish(self, board: str, new: Sequence[Standing], votes: int) -> bool:
        """Replace the standings, and say whether they changed.

        History gains a row only for those that battled, or it would grow with every run.
        """
        timestamp, groups = now(), max((each.group for each in new), default=0)
        with self._database.write() as db:
            db.execute(boards.delete().filter_by(board=board))
            state = {"timestamp": timestamp, "votes": votes, "groups": groups}
            db.execute(boards.insert().values(board=board, **state))
            rows = db.execute(select(standings).filter_by(board=board)).mappings()
            old = {row["name"]: Standing.model_validate(row) for row in rows}
            if old == {each.name: each for each in new}:
                return False
            db.execute(standings.delete().filter_by(board=board))
            for each in new:
                row = {"board": board, **each.model_dump()}
                db.execute(standings.insert(), row)
                if each.name not in old or old[each.name].battles != each.battles:
                    db.execute(past_standings.insert(), row | {"timestamp": timestamp})
        return True

    def state(self, board: str = HUMAN) -> Board:
        with self._database.read() as db:
            row = db.execute(select(boards).filter_by(board=board)).mappings().first()
        return Board.model_validate(row or {})

    def standings(self, names: Collection[str] | None, board: str = HUMAN) -> dict[str, Standing]:
        query = select(standings).filter_by(board=board)
        if names is not None:
            query = query.where(standings.c.name.in_(names))
        with self._database.read() as db:
            rows = db.execute(query.order_by(*_BEST_FIRST)).mappings()
            return {row["name"]: Standing.model_validate(row) for row in rows}

    def outside(self) -> list[Standing]:
        submitted = exists().where(submissions.c.id == standings.c.name)
        query = select(standings).filter_by(board=HUMAN).where(~submitted).order_by(*_BEST_FIRST)
        with self._database.read() as db:
            return [Standing.model_validate(row) for row in db.execute(query).mappings()]

    def history(self, name: str) -> list[PastStanding]:
        query = select(past_standings).filter_by(board=HUMAN, name=name)
        with self._database.read() as db:
            rows = db.execute(query.order_by(past_standings.c.id)).mappings()
            return [PastStanding.model_validate(row) for row in rows]

    def ranking(self, filters: Filters) -> list[str]:
        """The submissions' ids, best first, and then the unrated, newest first."""
        rated = (standings.c.name == submissions.c.id) & (standings.c.board == HUMAN)
        query = select(submissions.c.id).outerjoin(standings, rated)
        if filters.start_date:
            query = query.where(submissions.c.timestamp >= filters.start_date)
        if filters.end_date:
            query = query.where(submissions.c.timestamp <= filters.end_date)
        if filters.developer_uid:
            query = query.where(submissions.c.developer_uid == filters.developer_uid)
        if filters.size:
            count = submissions.c.plan[("model", "facts", "num_parameters")].as_float()
            least, most = filters.parameters
            query = query.where(count >= least, count < most)
        query = query.order_by(*_BEST_FIRST, submissions.c.timestamp.desc(), submissions.c.id)
        with self._database.read() as db:
            return list(db.scalars(query.limit(filters.limit).offset(filters.offset)))
