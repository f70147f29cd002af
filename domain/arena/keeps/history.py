"""Reads a request's history: which turn it asks again, and which of our replies it holds."""

import re
from collections.abc import Callable, Iterable
from datetime import datetime, timedelta
from typing import NamedTuple

from domain.arena.keeps.similarity import normalised, similarity
from domain.arena.keeps.turn import Offer, Signature, Turn
from domain.chat.conversation import Conversation, Role

Digest = Callable[..., str]  # a keyed hash of its arguments, which differs between users

RECENT_MESSAGES = 8
MAX_QUOTES = 4
MIN_DISTINCTIVE_CHARACTERS = 30
# Everybody's chat with a character may start alike, so only a prompt repeat counts as a swipe.
OPENING_WINDOW = timedelta(minutes=10)
# SillyTavern's own requests. Its prompt post-processing sends them as the user's.
_CLIENT_REQUEST = re.compile(
    r"\[Continue (your last|the following) message"
    r"|\[Write your next reply from the point of view of"
    r"|Summarize the most important facts and events"
    r"|^\[Write the next reply only as"
)


class Match(NamedTuple):
    turn: Turn
    offer: Offer
    edited: bool


class Quote(NamedTuple):
    """A message of the history that may be one of our replies."""

    text: str
    fingerprint: str
    context: str
    recent: tuple[str, ...]  # as in `Signature`, for the messages before it

    def match(self, turns: Iterable[Turn]) -> Match | None:
        """The most similar reply, then the one whose history agrees most, then the latest."""

        def rank(found: tuple[Turn, Offer]) -> tuple[float, int, datetime, int, int]:
            turn, offer = found
            agreement = sum(_agreements(self.recent, turn.signature))
            is_plausible = agreement or self._is_enough_alone(offer)
            closeness = similarity(offer.text, self.text) if is_plausible else 0
            return closeness, agreement, turn.timestamp, -offer.choice, offer.position

        offers = [(turn, offer) for turn in turns for offer in turn.offers]
        best = max(offers, key=rank, default=None)
        if best is None or not (closeness := rank(best)[0]):
            return None
        return Match(*best, edited=closeness < 1)

    def _is_enough_alone(self, offer: Offer) -> bool:
        """A client may change the messages before a reply, such as by adding search results.

        But models repeat stock replies, so the text alone never overturns an outcome.
        """
        return len(self.text) >= MIN_DISTINCTIVE_CHARACTERS and offer.outcome != "discarded"


class History:
    """System messages are mostly ignored: lorebooks and macros change them at every request."""

    def __init__(self, conversation: Conversation, digest: Digest, origin: str | None) -> None:
        """`origin` tells apart the users who start the same chat. None if `digest` does."""
        self._conversation = conversation
        self._digest = digest
        self._origin = origin
        messages = [
            _classified(conversation.role_of(each), normalised(each.message))
            for each in conversation.chat_history
        ]
        users = [index for index, (role, _) in enumerate(messages) if role == "user"]
        end = users[-1] + 1 if users else 0
        self._dialogue = [each for each in messages[:end] if each[0] != "system"]
        self._after = messages[end:]
        self._user_messages = len(users)

    @property
    def has_user_message(self) -> bool:
        return self._user_messages > 0

    @property
    def context(self) -> str:
        return self._context(len(self._dialogue))

    def signature(self, holds_our_reply: bool) -> Signature:
        is_opening = self._user_messages == 1 and not holds_our_reply and self._origin is not None
        return Signature(
            recent=self._recent(len(self._dialogue)),
            instructions=self._digest(self._after),
            opening=self._opening() if is_opening else None,
        )

    def repeats(self, turn: Turn, now: datetime) -> bool:
        """Whether this asks for another reply in a turn that has the same context."""
        signature = turn.signature
        if turn.is_decided or signature.instructions != self._digest(self._after):
            return False
        if signature.opening:
            return signature.opening == self._opening() and now - turn.timestamp < OPENING_WINDOW
        return all(_agreements(self._recent(len(self._dialogue)), signature))

    def answered(self) -> list[Quote]:
        """The latest replies that the user has gone on from, newest first."""
        roles = [role for role, _ in self._dialogue]
        # In a group chat, only the first character replies to the user.
        places = [
            index
            for index, role in enumerate(roles)
            if role == "assistant" and (index == 0 or roles[index - 1] == "user")
        ]
        return [self._quote(self._dialogue[index][1], index) for index in places[::-1][:MAX_QUOTES]]

    def unanswered(self) -> list[Quote]:
        """The reply to the user's last message, if the history already has one."""
        replies = [text for role, text in self._after if role == "assistant"]
        return [self._quote(text, len(self._dialogue)) for text in replies[:1]]

    def fingerprint(self, reply: str) -> str:
        return self._digest("reply", normalised(reply))

    def _quote(self, text: str, place: int) -> Quote:
        return Quote(text, self.fingerprint(text), self._context(place), self._recent(place))

    def _recent(self, end: int) -> tuple[str, ...]:
        return tuple(map(self._digest, self._dialogue[:end][::-1][:RECENT_MESSAGES]))

    def _context(self, end: int) -> str:
        """The previous reply, if any. Clients merge passing instructions into users' messages."""
        before = self._dialogue[:end]
        replies = [text for role, text in before if role == "assistant"]
        return self._digest(replies[-1:] or before)

    def _opening(self) -> str:
        return self._digest(self._origin, self._conversation.model_dump_json())


def _classified(role: Role, text: str) -> tuple[Role, str]:
    return "system" if role == "user" and _CLIENT_REQUEST.search(text) else role, text


def _agreements(recent: tuple[str, ...], signature: Signature) -> list[bool]:
    """Compares as far back as both go, since either history may have been trimmed."""
    return [ours == theirs for ours, theirs in zip(recent, signature.recent, strict=False)]
