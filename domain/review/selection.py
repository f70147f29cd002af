"""Which review a comparison belongs to, and which of its exchanges people vote on."""

from domain.evaluation.comparison import Comparison
from domain.evaluation.exchange import Exchange
from domain.evaluation.judging import conversation_key
from domain.ids import content_key
from domain.review.review import Pair


def review_id(comparison: Comparison, developer_uid: str) -> str:
    """The same for the same contestants and conversations, in any order and with any judge."""

    def case(exchange: Exchange) -> list[str]:
        # Every log is called `logged`, so only its replies identify it.
        sides = ((comparison.a, exchange.reply_a), (comparison.b, exchange.reply_b))
        logged = [reply for side, reply in sides if side.record is None]
        return [conversation_key(exchange.conversation), *logged]

    names = sorted([comparison.a.name, comparison.b.name])
    cases = sorted(map(case, comparison.exchanges))
    return content_key("review", developer_uid, names, cases)[-12:]


def is_identical(exchange: Exchange) -> bool:
    return not exchange.failed and exchange.reply_a.strip() == exchange.reply_b.strip()


def differing(comparison: Comparison) -> list[Exchange]:
    """The exchanges in which there is something to choose."""
    return [each for each in comparison.exchanges if not (each.failed or is_identical(each))]


def pair_of(exchange: Exchange, swapped: bool) -> Pair:
    """Replies are stripped, since a space that only one side starts with would give it away."""
    replies = [exchange.reply_a.strip(), exchange.reply_b.strip()]
    score = exchange.score
    if swapped:
        replies.reverse()
        score = None if score is None else 1 - score
    conversation_id = conversation_key(exchange.conversation)
    return Pair(
        key=content_key("pair", conversation_id, replies),
        conversation_id=conversation_id,
        conversation=exchange.conversation,
        reply_a=replies[0],
        reply_b=replies[1],
        score=score,
    )
