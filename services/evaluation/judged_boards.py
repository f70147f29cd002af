"""A judge's leaderboard, over all of its stored verdicts on first turns."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache

import pandas as pd

from domain.arena.ratings import Ratings
from domain.arena.selection import adjusted_standings
from domain.arena.standing import Standing
from domain.evaluation.decision import Chat, Decision, ranked_head_to_head
from domain.evaluation.exchange import Round
from domain.evaluation.judging import (
    Consistency,
    JudgedBoard,
    Ruling,
    accuracy_of,
    judge_board_name,
)
from domain.submission.submission import ADMIN, model_families
from services.context import Context


def publish_board(context: Context, judge: str, rulings: Sequence[Ruling]) -> list[Standing]:
    replies = cache(context.ledger.judge_runs.replies)
    chats: dict[tuple[str, str], list[Chat]] = defaultdict(list)
    for each in rulings:
        a, b = (replies(name)[each.conversation] for name in (each.a, each.b))
        chats[each.a, each.b].append([Round.of(a, b, each)])
    winners = {frozenset(pair): Decision.of(*pair, chats[pair]).winner for pair in chats}

    rows = [(each.a, each.b, each.score, each.conversation) for each in rulings]
    votes = pd.DataFrame(rows, columns=["a", "b", "score", "conversation"]).dropna()
    families = model_families(context.ledger.submissions.visible_to(ADMIN))
    unranked = adjusted_standings(Ratings(votes), families=families)
    standings = ranked_head_to_head(unranked, winners)
    context.ledger.leaderboards.publish(judge_board_name(judge), standings, len(votes))
    return standings


def judged_board(context: Context, judge: str) -> JudgedBoard:
    standings = context.ledger.leaderboards.standings(None, judge_board_name(judge)).values()
    return JudgedBoard(
        judge=judge,
        accuracy=accuracy_of(judge),
        consistency=Consistency.of(context.ledger.judge_runs.rulings(judge)),
        standings=tuple(sorted(standings, key=lambda each: (each.group, each.rank, -each.rating))),
    )
