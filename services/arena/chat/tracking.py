"""Follows a user's chat from request to request, with nothing but its history."""

import secrets
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from functools import partial
from typing import NamedTuple

from blocks.ledger import Ledger
from domain.arena.keeps.history import History, Match, Quote
from domain.arena.keeps.turn import Offer, Turn
from domain.chat.conversation import Conversation


class Chatter(NamedTuple):
    developer_uid: str
    user_id: str = ""  # if the client names its users
    chat_id: str = ""  # if it names its chats
    address: str = ""


class Tracker:
    """One request. Call `follow` before its replies are made, and `record` after."""

    def __init__(self, ledger: Ledger, chatter: Chatter, conversation: Conversation) -> None:
        self._keeps = ledger.keeps
        self._chatter = chatter
        self._conversation = conversation
        self._voter = ledger.arena.pseudonym(chatter.developer_uid, chatter.user_id)
        digest = partial(ledger.arena.pseudonym, self._voter, chatter.chat_id)
        self._history = History(conversation, digest, None if chatter.chat_id else chatter.address)
        self._turn: Turn | None = None

    def follow(self) -> str | None:
        """Mark the reply that the user has gone on from, and find the turn of the next ones.

        A request whose history ends in our reply continues or summarises it. That is no turn and
        no choice, and the id of that reply's author is returned.
        """
        history = self._history
        if not history.has_user_message:
            return None
        if latest := self._find(history.unanswered()):
            return latest.offer.submission_id
        now = datetime.now(UTC)
        candidates = self._keeps.with_context(history.context)
        repeated = next((turn for turn in candidates if history.repeats(turn, now)), None)
        self._turn = repeated or self._next_turn(now)
        return None

    def record(self, offers: Sequence[Offer]) -> None:
        if self._turn and offers:
            self._keeps.add(self._turn, offers, self._conversation, self._history.fingerprint)

    def _next_turn(self, now: datetime) -> Turn:
        previous = self._find(self._history.answered())
        if previous and previous.offer.outcome != "kept":
            self._keeps.keep(previous)
        return Turn(
            id=secrets.token_hex(16),
            timestamp=now,
            developer_uid=self._chatter.developer_uid,
            voter=self._voter,
            conversation_id=previous.turn.conversation_id if previous else secrets.token_hex(10),
            context=self._history.context,
            signature=self._history.signature(holds_our_reply=previous is not None),
        )

    def _find(self, quotes: Iterable[Quote]) -> Match | None:
        """The first that is ours. Its own request has dealt with those before it."""
        for quote in quotes:
            turns = self._keeps.with_reply(quote.fingerprint)
            if match := quote.match(turns + self._keeps.with_context(quote.context)):
                return match
        return None
