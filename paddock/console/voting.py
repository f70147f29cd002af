"""The pages behind a review's link. The link is the only credential, even on a private platform.

The templates get neither the review nor a pair, so they cannot leak a name, a side or a verdict.
"""

from dataclasses import dataclass
from typing import Annotated

from fastapi import APIRouter, Depends, Path, Response

from blocks.ledger.sql.database import now
from domain.chat.conversation import Conversation
from domain.review.link import VOTING_PATH
from domain.review.review import MAX_PAIRS, Ballot, Choice, ReplyOrder, Review, Vote, pairs_left
from paddock.api.rate_limits import rate_limiter
from paddock.console.pages import page, redirect
from paddock.console.visitor import AnyVisitor, FormFields, Visitor

router = APIRouter(prefix=VOTING_PATH)

RECENT_MESSAGES = 4  # Earlier ones are folded away.
PairNumber = Annotated[int, Path(ge=1, le=MAX_PAIRS)]


@dataclass(frozen=True)
class Voter:
    visitor: Visitor
    review: Review
    link: str
    pseudonym: str
    choices: dict[int, Choice]  # by pair, oldest first

    def order(self, number: int) -> ReplyOrder:
        """Keyed with the platform's secret, so that a voter cannot work it out."""
        arena = self.visitor.context.ledger.arena
        return ReplyOrder.drawn(arena.pseudonym("reply order", self.pseudonym, number))

    def pairs_left(self) -> list[int]:
        counts = self.visitor.context.ledger.reviews.vote_counts(self.review.id)
        return pairs_left(counts, self.choices, self.review.votes_per_pair, self.pseudonym)


def _voter(token: str, visitor: AnyVisitor) -> Voter:
    ledger = visitor.context.ledger
    link = VOTING_PATH.format(token=token)
    review = ledger.reviews.at_link(link)
    pseudonym = ledger.arena.pseudonym("review", review.id, visitor.voter.uid)
    choices = {vote.pair: vote.choice for vote in ledger.reviews.votes(review.id, pseudonym)}
    return Voter(visitor, review, link, pseudonym, choices)


CurrentVoter = Annotated[Voter, Depends(_voter)]


@router.get("")
def next_pair(voter: CurrentVoter) -> Response:
    left = voter.pairs_left()
    return _page(voter, left[0] if left else None, len(left))


@router.get("/{number}")
def show_pair(number: PairNumber, voter: CurrentVoter) -> Response:
    """For changing a vote."""
    return _page(voter, number, len(voter.pairs_left()))


@router.post("/{number}")
def vote(number: PairNumber, voter: CurrentVoter, form: FormFields) -> Response:
    """Repeating a vote changes nothing, and does not count toward the rate limit."""
    visitor = voter.visitor
    reviews = visitor.context.ledger.reviews
    reviews.pair(voter.review.id, number)  # It must exist.
    choice = voter.order(number).choice(Ballot.parse(form).vote)
    if voter.choices.get(number) != choice:
        rate_limiter(visitor.request).count_vote(voter.pseudonym, visitor.anonymous_address)
        reviews.vote(voter.review.id, Vote(number, voter.pseudonym, choice, now()))
    return redirect(voter.link)


def _page(voter: Voter, number: int | None, left: int) -> Response:
    progress = {
        "link": voter.link,
        "done": len(voter.choices),
        "left": left,
        "last": next(reversed(voter.choices), None),
    }
    if number is None:
        return page(voter.visitor, "voting", 200, number=None, **progress)
    pair = voter.visitor.context.ledger.reviews.pair(voter.review.id, number)
    order = voter.order(number)
    earlier_choice = voter.choices.get(number)
    return page(
        voter.visitor,
        "voting",
        200,
        number=number,
        chat=pair.conversation,
        lore=_lore(pair.conversation),
        folded=max(0, len(pair.conversation.chat_history) - RECENT_MESSAGES),
        replies=order.replies(pair),
        chosen=earlier_choice and order.position(earlier_choice),
        **progress,
    )


def _lore(chat: Conversation) -> str:
    return chat.lorebook.lore([each.message for each in chat.chat_history]) if chat.lorebook else ""
