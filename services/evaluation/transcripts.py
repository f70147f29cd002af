"""Follows each contestant through a judge run's conversations, as far as the ledger has replies."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from datetime import datetime
from functools import cache
from typing import NamedTuple

from blocks.ledger.evaluation.judge_runs import JudgeRuns
from domain.chat.conversation import Conversation
from domain.evaluation import simulated_user
from domain.evaluation.exchange import StoredReply
from domain.evaluation.judging import Judging, conversation_key, conversation_seed


class Step(NamedTuple):
    """A contestant's turn. Its reply is stored under the key of all that came before it."""

    key: str
    conversation: Conversation
    asked: str | None  # by the simulated user
    reply: StoredReply


class _Missing(NamedTuple):
    submission_id: str
    key: str
    conversation: Conversation


class Transcripts:
    """A snapshot: replies that are stored later need a new one."""

    def __init__(
        self, judge_runs: JudgeRuns, judging: Judging, retry_before: datetime | None = None
    ) -> None:
        """A request that failed before `retry_before` counts as not yet made."""
        self.judging = judging
        self.conversations = judge_runs.conversations(judging)
        self._replies = cache(judge_runs.replies)
        self._retry_before = retry_before
        self.steps = cache(self._steps)

    def missing(self) -> Mapping[str, Mapping[str, Conversation]]:
        """The conversations that each submission can answer next. Its replies may lead to more."""
        missing: dict[str, dict[str, Conversation]] = defaultdict(dict)
        for contestant in self.judging.submissions:
            for start in self.conversations:
                *_, last = self._walk(contestant, start)
                if isinstance(last, _Missing):
                    missing[last.submission_id][last.key] = last.conversation
        return missing

    def ruling_key(self, start: str, turn: int) -> str:
        """Later turns depend on who played the user."""
        return start if turn == 1 else f"{start}/{turn}/{self.judging.user or 'script'}"

    def _steps(self, contestant: str, start: str) -> list[Step]:
        return [step for step in self._walk(contestant, start) if isinstance(step, Step)]

    def _walk(self, contestant: str, start: str) -> Iterator[Step | _Missing]:
        """A failed request ends the conversation."""
        key = start
        chat = self.conversations[start]
        asked = None
        for turn in range(1, self.judging.turns + 1):
            reply = self._stored(contestant, key)
            if reply is None:
                yield _Missing(contestant, key, chat)
                return
            yield Step(key, chat, asked, reply)
            if reply.failure or turn == self.judging.turns:
                return

            chat = simulated_user.with_reply(chat, reply.text)
            asked = simulated_user.scripted_message(conversation_seed(start), turn)
            if user := self.judging.user:
                swapped = simulated_user.roles_swapped(chat)
                swapped_key = conversation_key(swapped)
                written = self._stored(user, swapped_key)
                if written is None:
                    yield _Missing(user, swapped_key, swapped)
                    return
                if written.failure:
                    return
                asked = written.text or asked
            chat = chat.followed_by("user", asked)
            key = conversation_key(chat)

    def _stored(self, submission_id: str, key: str) -> StoredReply | None:
        reply = self._replies(submission_id).get(key)
        if reply and reply.failure and reply.timestamp and self._retry_before:
            return reply if reply.timestamp >= self._retry_before else None
        return reply
