"""Screens the ledger's votes, and reads those that count."""

import pandas as pd

from blocks.ledger.arena.voters import GROUP_COLUMNS
from domain.arena.screening import screen
from domain.arena.sources import Finding
from domain.arena.tally import capped, vote_frame, without_own_votes
from services.context import Context


def update_flags(context: Context) -> list[Finding]:
    """Screen all votes afresh, and return the findings that are new."""
    voters = context.ledger.voters
    findings = screen(vote_frame(voters.votes_to_screen(), GROUP_COLUMNS), voters.cleared())
    return voters.flag(findings, left_out=context.settings.leaves_out_flagged)


def counted_votes(context: Context) -> pd.DataFrame:
    """The votes to rate, with their weights."""
    votes = vote_frame(context.ledger.arena.votes(), extra=["developer_uid"])
    if context.settings.ignore_own_votes:
        votes = without_own_votes(votes, context.ledger.submissions.owners())
    if context.settings.voter_cap:
        votes = capped(votes, context.settings.voter_cap)
    return votes
