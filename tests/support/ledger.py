"""A real ledger."""

from cryptography.fernet import Fernet

from blocks.ledger import Ledger
from domain.spec import Spec
from domain.submission import ADMIN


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
