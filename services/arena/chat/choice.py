"""One reply of the model `arena`. If a contestant fails before its first word, another replies."""

from anyio.to_thread import run_sync

from domain.arena.keeps.turn import Offer
from domain.chat.conversation import Reply
from domain.chat.streaming import OnText
from domain.errors import InvalidInput, Outage, Overloaded, PaddockError, ReplicaError
from domain.submission.submission import Developer
from services.arena.chat.contestants import Contestants, Draw
from services.context import Context
from services.serving.chat import answer_when_awake
from services.serving.query import Query

MAX_DRAWS = 3


class Choice:
    def __init__(
        self,
        context: Context,
        contestants: Contestants,
        caller: Developer,
        query: Query,
        preferred: str | None = None,
    ) -> None:
        self._context = context
        self._contestants = contestants
        self._caller = caller
        self._query = query
        self._preferred = preferred
        self._streamed = ""
        self._reply: Reply | None = None
        self.drawn: Draw

    async def generate(self, on_text: OnText | None = None) -> Reply:
        contestants = self._contestants
        failed: set[str] = set()
        async with contestants.queue(self._caller):
            self.drawn = await contestants.draw(self._preferred)
            while True:
                try:
                    self._reply = await self._ask(on_text)
                    return self._reply
                except Outage:
                    raise
                except PaddockError as error:
                    await self._report(error)
                    failed.add(self.drawn.submission.id)
                    may_retry = len(failed) < MAX_DRAWS and not self._streamed
                    if not (may_retry and (other := await contestants.draw_awake(failed))):
                        raise self._anonymous(error) from None
                    self.drawn = other

    def offer(self, index: int) -> Offer | None:
        """What the user has been sent, if anything."""
        if self._reply is None and not self._streamed:
            return None
        return Offer(
            submission_id=self.drawn.submission.id,
            pool=self.drawn.pool,
            text=self._reply.model_output if self._reply else self._streamed,
            choice=index,
            stopped=self._reply is None,
        )

    @property
    def has_streamed(self) -> bool:
        return bool(self._streamed)

    async def _ask(self, on_text: OnText | None) -> Reply:
        def forward(text: str) -> None:
            assert on_text
            self._streamed += text
            on_text(text)

        submission = self.drawn.submission
        self._query.check(submission, self._context.settings.engine)
        reply = await answer_when_awake(self._context, submission, self._query, on_text and forward)
        self._contestants.absences.answered(submission.id)
        return reply

    async def _report(self, error: PaddockError) -> None:
        """The user cannot be told which model failed, so its developer is."""
        if isinstance(error, InvalidInput | Overloaded):
            return
        submission = self.drawn.submission
        entry = f"It gave no reply as the model arena: {error.cause}"
        if submission.is_endpoint:
            entry += self._contestants.absences.after(submission.id, error)
        await run_sync(self._context.ledger.logs.write, [submission.id], "WARNING", entry)

    def _anonymous(self, error: PaddockError) -> PaddockError:
        if isinstance(error, InvalidInput | Overloaded):
            cause = error.cause.replace(self.drawn.submission.id, "the contestant")
            kind = InvalidInput if isinstance(error, InvalidInput) else Overloaded
            return kind(cause, error.remedy)
        return ReplicaError(
            "A contestant failed to reply. Its log has the reason.",
            "Try again: this does not count as a swipe.",
        )
