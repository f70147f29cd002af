"""Turns a review's votes into its results."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean

from domain.arena.votes import SCORES
from domain.evaluation.decision import WinRate
from domain.review import agreement
from domain.review.agreement import CHOICES, VotedPair
from domain.review.results import Results
from domain.review.review import Choice, PairScore, Review, Vote, judges_choice


def tally(review: Review, pairs: Mapping[int, PairScore], votes: Sequence[Vote]) -> Results:
    choices: dict[int, list[Choice]] = defaultdict(list)
    for vote in votes:
        choices[vote.pair].append(vote.choice)

    voted = []
    judges_shares = []
    for number, people in choices.items():
        conversation, score = pairs[number]
        if score is None:
            voted.append(VotedPair(conversation, people))
        else:
            voted.append(VotedPair(conversation, people, judges_choice(score)))
            judges_shares.append((conversation, score))
    peoples_shares = [
        (each.conversation, SCORES[choice]) for each in voted for choice in each.people
    ]

    totals = Counter(vote.choice for vote in votes)
    return Results(
        **dict(review),
        pairs=len(pairs),
        finished_pairs=sum(len(each.people) >= review.votes_per_pair for each in voted),
        voters=len({vote.voter for vote in votes}),
        votes={choice: totals[choice] for choice in CHOICES},
        win_rate=clustered_win_rate(peoples_shares),
        judge_win_rate=clustered_win_rate(judges_shares),
        between_people=agreement.between_people(voted),
        with_judge=agreement.with_judge(voted),
    )


def clustered_win_rate(shares: Iterable[tuple[str, float]]) -> WinRate | None:
    """Each conversation is one observation, since the votes on it are not independent."""
    by_conversation = defaultdict(list)
    for conversation, share in shares:
        by_conversation[conversation].append(share)
    means = [fmean(each) for each in by_conversation.values()]
    return WinRate.of(means) if means else None
