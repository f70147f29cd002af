"""Leaderboards as tables in Prefect's UI."""

from domain.arena.standing import Standing
from services.runs import dispatch

MAX_ROWS = 200


def publish_standings(key: str, standings: list[Standing], description: str) -> None:
    rows = []
    for standing in standings[:MAX_ROWS]:
        row = standing.model_dump(exclude={"ci_half_width"})
        rows.append(row | {name: round(row[name]) for name in ("rating", "low", "high")})
    dispatch.publish_table(key, rows, description)
