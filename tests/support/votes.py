"""Builders for small sets of votes whose ratings can be checked by hand."""

from domain.arena.ratings import Ratings
from domain.arena.tally import vote_frame
from domain.arena.votes import Vote


def series(a, b, wins=0, losses=0, ties=0, **fields):
    labels = ["a"] * wins + ["b"] * losses + ["tie"] * ties
    return [Vote(a, b, label, **fields) for label in labels]


def rate(votes, anchor=None):
    return {each.name: each for each in Ratings(vote_frame(votes)).standings(anchor)}
