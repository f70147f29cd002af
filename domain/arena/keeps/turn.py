"""A turn: the replies that one message of a user got, and which of them were kept."""

from collections.abc import Iterator
from datetime import datetime
from itertools import product
from typing import Literal, Self

from domain.arena.battle import Preference
from domain.chat.conversation import Conversation
from domain.chat.formatter import Formatter
from domain.chat.prompt import render
from domain.values import Value

MODEL_NAME = "arena"

Outcome = Literal["kept", "discarded"]


class Signature(Value):
    """Hashes that recognise a history. They hold none of its text."""

    recent: tuple[str, ...]  # of each recent message, from the user's last one backwards
    instructions: str  # of all that follows the user's last message
    opening: str | None  # of the whole request, if it starts a chat


class Offer(Value):
    """A reply that was sent to a user."""

    submission_id: str
    pool: str  # the key of the set of contestants that it was drawn from
    text: str
    position: int = 0  # among the turn's replies, from 1
    choice: int = 0  # its index in the response, if `n` was above 1
    stopped: bool = False  # by the user, part way
    outcome: Outcome | None = None
    edited: bool = False  # before it was kept


class KeptPreference(Preference):
    """A kept reply and a discarded sibling, both as their models wrote them."""

    label: Literal["kept"] = "kept"
    chosen_position: int
    rejected_position: int
    chosen_edited: bool


class Turn(Value):
    id: str
    timestamp: datetime  # of its latest reply
    developer_uid: str
    voter: str  # a pseudonym
    conversation_id: str
    context: str  # the hash by which it is looked up
    signature: Signature
    conversation: Conversation | None = None  # only stored if there are replies to compare
    offers: tuple[Offer, ...] = ()

    @property
    def is_decided(self) -> bool:
        return any(offer.outcome for offer in self.offers)

    def keeping(self, position: int, edited: bool) -> Self:
        """Keep one reply, and discard the others that the user has seen.

        A client shows a response's further choices only on a swipe, which sends no request. So of
        the last response, those after the kept one may never have been seen.
        """
        first_choices = (offer.position for offer in self.offers if offer.choice == 0)
        last_seen = max(position, *first_choices)

        def decided(offer: Offer) -> Offer:
            if offer.outcome == "kept" or offer.position > last_seen:
                return offer
            if offer.position == position:
                return offer.model_copy(update={"outcome": "kept", "edited": edited})
            return offer.model_copy(update={"outcome": "discarded"})

        return self.model_copy(update={"offers": tuple(map(decided, self.offers))})

    def preferences(self, formatter: Formatter) -> Iterator[KeptPreference]:
        """Stopped replies are left out: a model trained on them would learn from the cut."""
        if self.conversation is None:
            return
        whole = [offer for offer in self.offers if not offer.stopped]
        kept = [offer for offer in whole if offer.outcome == "kept"]
        discarded = [offer for offer in whole if offer.outcome == "discarded"]
        prompt = render(formatter, self.conversation)
        for chosen, rejected in product(kept, discarded):
            if chosen.text != rejected.text:
                yield KeptPreference.between(
                    [(offer.submission_id, offer.text) for offer in (chosen, rejected)],
                    prompt,
                    conversation_id=self.conversation_id,
                    voter=self.voter,
                    timestamp=self.timestamp,
                    chosen_position=chosen.position,
                    rejected_position=rejected.position,
                    chosen_edited=chosen.edited,
                )
