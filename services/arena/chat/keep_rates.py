"""Fits and stores the keep rates."""

import pandas as pd

from blocks.ledger.arena.keeps import OUTCOME_COLUMNS
from domain.arena.keeps.board import KeepRates
from domain.arena.keeps.rates import keep_rates
from services.context import Context


def publish_keep_rates(context: Context) -> KeepRates:
    ledger = context.ledger
    replies = pd.DataFrame(ledger.keeps.outcomes(), columns=OUTCOME_COLUMNS)
    left_out = ~replies["counts"].astype(bool)
    if context.settings.ignore_own_votes:
        owners = replies["submission_id"].map(ledger.submissions.owners())
        left_out |= owners == replies["developer_uid"]
    board = keep_rates(replies[~left_out]).model_copy(update={"left_out": int(left_out.sum())})
    ledger.keeps.publish(board)
    return board
