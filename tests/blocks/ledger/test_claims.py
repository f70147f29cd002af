import pytest

from domain.deployment.resources import State
from domain.errors import Cancelled
from domain.submission.lifecycle import Failure, Status
from tests.support.ledger import move, submit

KEY = "artifact-1"
FAILURE = Failure(stage="quantize", cause="The disk is full.", remedy="")


def claimant(ledger, *keys):
    submission = submit(ledger)
    for key in keys:
        ledger.claims.claim(submission, key)
    return submission


def test_a_second_claim_reuses_what_is_ready(ledger):
    first = claimant(ledger, KEY, KEY)
    ledger.claims.mark_ready(KEY)
    second = claimant(ledger, KEY)
    assert ledger.claims.resource(KEY).state is State.READY
    assert ledger.claims.claimants(KEY) == [first.id, second.id]


def test_only_the_last_release_marks_a_resource_for_deletion(ledger):
    first, last = claimant(ledger, KEY), claimant(ledger, KEY)
    move(ledger, first, Status.TORNDOWN)
    assert ledger.claims.resource(KEY).state is State.WANTED
    move(ledger, last, Status.TORNDOWN)
    assert ledger.claims.resource(KEY).state is State.DELETING
    assert (ledger.claims.released_by(first.id), ledger.claims.released_by(last.id)) == ([], [KEY])
    ledger.claims.forget(KEY)
    assert ledger.claims.resource(KEY) is None


def test_an_existing_claimant_sees_a_failed_build_and_a_redeploy_retries_it(ledger):
    submission = claimant(ledger, KEY)
    failure = Failure(stage="gate", cause="Too far.", remedy="")
    ledger.claims.mark_failed(KEY, ledger.claims.resource(KEY).build, failure)
    ledger.claims.claim(submission, KEY)
    assert ledger.claims.resource(KEY).failure == failure
    move(ledger, submission, Status.DEPLOYED, Status.INACTIVE, Status.PENDING)
    assert ledger.claims.resource(KEY).state is State.WANTED


@pytest.mark.parametrize(
    ("statuses", "released"),
    [
        ([Status.DEPLOYED], []),
        ([Status.FAILED], ["replica-1", "profile-1", "artifact-1", "source-1"]),
        ([Status.DEPLOYED, Status.INACTIVE], ["replica-1"]),
        ([Status.TORNDOWN], ["replica-1", "profile-1", "artifact-1", "source-1"]),
    ],
)
def test_a_status_releases_its_claims_in_the_order_of_deletion(ledger, statuses, released):
    submission = claimant(ledger, "source-1", "artifact-1", "replica-1", "profile-1")
    move(ledger, submission, *statuses)
    assert ledger.claims.released_by(submission.id) == released


def test_a_claim_during_deletion_starts_a_new_build(ledger):
    first = claimant(ledger, KEY)
    ledger.claims.mark_ready(KEY, FAILURE)
    old = ledger.claims.resource(KEY)
    move(ledger, first, Status.TORNDOWN)
    claimant(ledger, KEY)
    ledger.claims.forget(KEY)
    new = ledger.claims.resource(KEY)
    assert (new.state, new.result) == (State.WANTED, None)
    assert new.build != old.build


def test_a_late_builder_cannot_revive_an_unclaimed_resource(ledger):
    move(ledger, claimant(ledger, KEY), Status.TORNDOWN)
    ledger.claims.mark_ready(KEY)
    ledger.claims.rebuild(KEY, ledger.claims.resource(KEY).build)
    assert ledger.claims.resource(KEY).state is State.DELETING


def test_a_new_claim_retries_a_failed_build_and_ignores_its_late_failure(ledger):
    claimant(ledger, KEY)
    build = ledger.claims.resource(KEY).build
    ledger.claims.mark_failed(KEY, build, FAILURE)
    assert ledger.claims.resource(KEY).failure == FAILURE
    claimant(ledger, KEY)
    ledger.claims.mark_failed(KEY, build, FAILURE)
    retried = ledger.claims.resource(KEY)
    assert (retried.state, retried.failure) == (State.WANTED, None)


@pytest.mark.parametrize(
    "since", [[Status.TORNDOWN], [Status.DEPLOYED, Status.INACTIVE, Status.PENDING]]
)
def test_a_stale_run_claims_nothing(ledger, since):
    stale = submit(ledger)
    move(ledger, stale, *since)
    with pytest.raises(Cancelled):
        ledger.claims.claim(stale, KEY)
    assert ledger.claims.resource(KEY) is None
