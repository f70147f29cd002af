"""Each leaderboard's current standings and their history."""

from collections.abc import Collection, Sequence
from datetime import datetime

from sqlalchemy import Connection, select

from blocks.ledger.arena.ranking import BEST_FIRST, Ranking
from blocks.ledger.sql.database import now
from blocks.ledger.sql.schema.arena import boards, past_standings, standings
from domain.arena.standing import LengthEffect, PastStanding, Standing
from domain.submission.leaderboard import HUMAN_BOARD
from domain.values import Value


class Board(Value):
    timestamp: datetime | None = None
    votes: int = 0
    groups: int = 0
    left_out: int = 0  # votes, by screening or by an admin
    length_effect: LengthEffect | None = None


class Leaderboards(Ranking):
    def publish(
        self,
        board: str,
        new: Sequence[Standing],
        votes: int,
        left_out: int = 0,
        length_effect: LengthEffect | None = None,
    ) -> bool:
        """Replace the standings, and return whether they changed.

        Only models with new battles get a history row, or history would grow with every run.
        """
        timestamp = now()
        state = Board(
            timestamp=timestamp,
            votes=votes,
            groups=max((each.group for each in new), default=0),
            left_out=left_out,
            length_effect=length_effect,
        )
        with self._database.write(f"board {board}") as db:
            db.execute(boards.delete().filter_by(board=board))
            db.execute(boards.insert().values(board=board, **state.model_dump()))
            old = read_standings(db, board)
            if old == {each.name: each for each in new}:
                return False
            db.execute(standings.delete().filter_by(board=board))
            fields = [{"board": board, **each.model_dump()} for each in new]
            battled = [
                row | {"timestamp": timestamp}
                for each, row in zip(new, fields, strict=True)
                if each.name not in old or old[each.name].battles != each.battles
            ]
            if fields:
                db.execute(standings.insert(), fields)
            if battled:
                db.execute(past_standings.insert(), battled)
        return True

    def state(self, board: str = HUMAN_BOARD) -> Board:
        with self._database.read() as db:
            row = db.execute(select(boards).filter_by(board=board)).mappings().first()
        return Board.model_validate(row or {})

    def standings(
        self, names: Collection[str] | None, board: str = HUMAN_BOARD
    ) -> dict[str, Standing]:
        with self._database.read() as db:
            return read_standings(db, board, names)

    def history(self, name: str, at_most: int | None = None) -> list[PastStanding]:
        """Oldest first. With `at_most`, an evenly spaced sample that ends with the latest."""
        query = select(past_standings).filter_by(board=HUMAN_BOARD, name=name)
        with self._database.read() as db:
            rows = db.execute(query.order_by(past_standings.c.id)).mappings().all()
        step = len(rows) // at_most + 1 if at_most else 1
        return [PastStanding.model_validate(row) for row in rows[(len(rows) - 1) % step :: step]]


def read_standings(
    db: Connection, board: str, names: Collection[str] | None = None
) -> dict[str, Standing]:
    """Best first. Without `names`, all of them."""
    query = select(standings).filter_by(board=board).order_by(*BEST_FIRST)
    if names is not None:
        query = query.where(standings.c.name.in_(names))
    return {row["name"]: Standing.model_validate(row) for row in db.execute(query).mappings()}
