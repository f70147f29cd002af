"""Completed comparisons, written to the ledger without running a flow."""

from domain.chat.conversation import Conversation
from domain.evaluation.exchange import StoredReply
from domain.evaluation.judging import JudgingRequest, Ruling
from domain.submission.submission import Outcome
from services.evaluation import judge_requests


def chats(count):
    return [Conversation().followed_by("user", f"Question {number}?") for number in range(count)]


def compared(context, developer, replies, conversations=None, judge="the-judge", calls=None):
    """`replies` has a list for each contestant, with None for a failed request.

    `calls` has the judge's verdict for each conversation. By default the first contestant wins.
    """
    judge_runs = context.ledger.judge_runs
    count = len(next(iter(replies.values())))
    request = JudgingRequest(submissions=list(replies), conversations=conversations or chats(count))
    judging = judge_requests.record(context, request, developer)
    for name, texts in zip(judging.submissions, replies.values(), strict=True):
        stored = [
            StoredReply(failure="It timed out.") if text is None else StoredReply(text=text)
            for text in texts
        ]
        judge_runs.save_replies(name, dict(zip(judging.conversations, stored, strict=True)))
    a, b = judging.submissions
    for key, call in zip(judging.conversations, calls or ["a"] * count, strict=True):
        reasons = {"forward_reason": "=It is kinder.", "backward_reason": "=It is kinder."}
        ruling = Ruling(conversation=key, a=a, b=b, forward=call, backward=call, **reasons)
        judge_runs.save_ruling(judge, ruling.seen_from(min(a, b)))
    judge_runs.update(judging.id, outcome=Outcome.COMPLETED, judge=judge)
    return judge_runs.get(judging.id)
