"""Each leaderboard's current standings and their history."""

from collections.abc import Collection, Sequence
from datetime import datetime

from sqlalchemy import select

from blocks.ledger.arena.ranking import BEST_FIRST, Ranking
from blocks.ledger.sql.database import now
from blocks.ledger.sql.schema.arena import boards, past_standings, standings
from domain.arena.standing import PastStanding, Standing
from domain.submission.leaderboard import HUMAN_BOARD
from domain.values import Value


class Board(Value):
    timestamp: datetime | None = None
    votes: int = 0
    groups: int = 0


class Leaderboards(Ranking):
    def publish(self, board: str, new: Sequence[Standing], votes: int) -> bool:
        """Replace the standings, and return whether they changed.

        Only models with new battles get a history row, or history would grow with every run.
        """
        timestamp = now()
        groups = max((each.group for each in new), default=0)
        with self._database.write(f"board {board}") as db:
            db.execute(boards.delete().filter_by(board=board))
            state = {"timestamp": timestamp, "votes": votes, "groups": groups}
            db.execute(boards.insert().values(board=board, **state))
            rows = db.execute(select(standings).filter_by(board=board)).mappings()
            old = {row["name"]: Standing.model_validate(row) for row in rows}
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
        query = select(standings).filter_by(board=board)
        if names is not None:
            query = query.where(standings.c.name.in_(names))
        with self._database.read() as db:
            rows = db.execute(query.order_by(*BEST_FIRST)).mappings()
            return {row["name"]: Standing.model_validate(row) for row in rows}

    def history(self, name: str, at_most: int | None = None) -> list[PastStanding]:
        """Oldest first. With `at_most`, an evenly spaced sample that ends with the latest."""
        query = select(past_standings).filter_by(board=HUMAN_BOARD, name=name)
        with self._database.read() as db:
            rows = db.execute(query.order_by(past_standings.c.id)).mappings().all()
        step = len(rows) // at_most + 1 if at_most else 1
        return [PastStanding.model_validate(row) for row in rows[(len(rows) - 1) % step :: step]]
