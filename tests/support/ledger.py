"""A real ledger."""

from cryptography.fernet import Fernet

from blocks.ledger import Ledger
from blocks.ledger.sql.database import now
from domain.arena.battle import Battle
from domain.chat.conversation import Conversation
from domain.evaluation.judging import Judging
from domain.review.review import Pair, Review
from domain.submission.spec import Spec
from domain.submission.submission import ADMIN


def open_ledger(url):
    ledger = Ledger(url=url, encryption_key=Fernet.generate_key().decode())
    ledger.migrate()
    return ledger


def submit(ledger, developer=ADMIN, **fields):
    return ledger.submissions.create(Spec.parse({"model_repo": "o/m", **fields}), developer)


def move(ledger, submission, *statuses, **options):
    for status in statuses:
        submission = ledger.submissions.transition(submission.id, status, "ann", "why", **options)
    return submission


def complete_run(ledger, submission_id, flow):
    state = ledger.runs.of_submission(submission_id, flow)
    state.begin(flow)
    state.end(flow, "completed")


def fight(ledger, name, label=None, **changes):
    fields = {"a": "x", "b": "y", "reply_a": "Aye.", "reply_b": "Nay.", "conversation_id": "c"}
    who = {"developer_uid": "ann", "voter": "v", "timestamp": now()}
    ledger.arena.open(Battle(id=name, conversation=Conversation(), **who | fields | changes))
    return ledger.arena.vote(name, "ann", label) if label else ledger.arena.battle(name, "ann")


def review_pair(key, score=None):
    replies = {"reply_a": "Aye.", "reply_b": "Nay."}
    return Pair(key=key, conversation_id="c", conversation=Conversation(), score=score, **replies)


def stored_review(ledger, pairs):
    common = {"id": "1", "timestamp": now(), "developer_uid": "ann"}
    judging = Judging(**common, submissions=["x", "y"], conversations=[], judge_repo=None)
    ledger.judge_runs.create(judging, {})
    ledger.judge_runs.update(judging.id, outcome="completed")
    review = Review(
        **common,
        judging_id=judging.id,
        a="x",
        b="y",
        judge="j",
        votes_per_pair=3,
        identical_pairs=0,
        failed_pairs=0,
        link="/review/token",
    )
    ledger.reviews.save(review, pairs)
    return review
