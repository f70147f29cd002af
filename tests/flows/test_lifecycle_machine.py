"""Runs of the flows, cut into their single steps and interleaved in any order.

A run is a generator that yields wherever another process could get in. The ledger and the store
are real; sources and replicas are kept in the store too, and a lock is an entry in a set.
"""

import shutil
import tempfile
from collections import namedtuple
from contextlib import suppress
from functools import partial
from itertools import pairwise
from pathlib import Path

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from blocks.ledger.sql.database import connect
from blocks.store import FolderStore
from domain.deployment.artifact import Manifest, ModelFacts
from domain.deployment.resources import State
from domain.errors import Cancelled, Conflict, StorageError
from domain.submission.lifecycle import Failure, Status
from tests.support.ledger import open_ledger, submit

PLANS = [
    ("source-1", "artifact-1", "replica-1"),
    ("source-1", "artifact-1", "replica-2"),
    ("source-1", "artifact-2", "replica-3"),
]
KEYS = sorted({key for plan in PLANS for key in plan})
PENDING, DEPLOYED, INACTIVE, FAILED, TORNDOWN = Status
LIFECYCLE = {
    (PENDING, DEPLOYED),
    (PENDING, FAILED),
    (DEPLOYED, INACTIVE),
    (INACTIVE, PENDING),
    *((status, TORNDOWN) for status in (PENDING, DEPLOYED, INACTIVE, FAILED)),
}
FACTS = ModelFacts(architecture="LlamaForCausalLM", num_parameters=7, context_length=2048)
MANIFEST = Manifest(quantization="s0", source_key="source-1", facts=FACTS, files={})
FAILURE = Failure(stage="quantize", cause="The disk is full.", remedy="")
WAITING = "waiting"

Run = namedtuple("Run", "steps again")
plans, picks = st.sampled_from(PLANS), st.integers(0, 11)


class Arena(RuleBasedStateMachine):
    def __init__(self, blank):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp(dir=blank.parent))
        self.url = f"sqlite:///{shutil.copy(blank, self.folder)}"
        self.ledger, self.store = open_ledger(self.url), FolderStore(root=self.folder / "store")
        self.claims, self.submissions = self.ledger.claims, self.ledger.submissions
        (self.folder / "shard").touch()
        self.plans, self.runs, self.locked, self.builds = {}, [], set(), set()

    # What people do, and what happens to processes.

    @initialize(plan=plans)
    def one_is_deployed(self, plan):
        self.submit(plan)
        self.drain()

    @rule(plan=plans)
    def submit(self, plan):
        submission = submit(self.ledger)
        self.plans[submission.id] = plan
        self.start(self.deploy, submission)

    @rule(pick=picks, status=st.sampled_from([TORNDOWN, INACTIVE, PENDING]))
    def ask_for(self, pick, status):
        self.move(list(self.plans)[pick % len(self.plans)], status)

    @rule(plan=plans, steps=st.integers(0, 12), more=st.integers(0, 12))
    def submit_while_all_is_being_torn_down(self, plan, steps, more):
        for name in self.plans:
            self.move(name, TORNDOWN)
        for run in list(self.runs):
            self.step(run, steps)
        self.submit(plan)
        self.step(self.runs[-1], more)

    @precondition(lambda self: self.runs)
    @rule(pick=picks, steps=st.integers(1, 8))
    def advance(self, pick, steps):
        self.step(self.runs[pick % len(self.runs)], steps)

    @precondition(lambda self: self.runs)
    @rule(pick=picks)
    def kill_and_resume(self, pick):
        run = self.runs.pop(pick % len(self.runs))
        run.steps.close()
        self.start(run.again)

    @precondition(lambda self: self.runs)
    @rule(pick=picks)
    def break_down(self, pick):
        run = self.runs.pop(pick % len(self.runs))
        try:
            run.steps.throw(StorageError(FAILURE.cause))
        except StorageError:  # It could not even record that.
            self.start(run.again)
        except StopIteration:
            pass

    @precondition(lambda self: self.runs)
    @rule(first=picks)
    def settle(self, first):
        self.runs.insert(0, self.runs.pop(first % len(self.runs)))
        self.drain()
        assert not self.submissions.with_status(PENDING)
        assert self.store.stored() <= {key for key in KEYS if self.claims.claimants(key)}

    # What must hold.

    @invariant()
    def a_deployed_submission_has_all_that_it_needs_and_an_inactive_one_its_artifact(self):
        for status, kept in ((DEPLOYED, 3), (INACTIVE, 2)):
            for each in self.submissions.with_status(status):
                for key in self.plans[each.id][:kept]:
                    assert each.id in self.claims.claimants(key)
                    assert self.claims.resource(key).state is State.READY
                    assert self.store.manifest(key)

    @invariant()
    def a_thing_is_marked_deleting_exactly_when_unclaimed_and_is_never_off_the_books(self):
        for key in KEYS:
            if resource := self.claims.resource(key):
                assert (resource.state is State.DELETING) == (not self.claims.claimants(key))
            else:
                assert not self.claims.claimants(key) and key not in self.store.stored()

    def teardown(self):
        try:
            for name in self.plans:
                self.move(name, TORNDOWN)
            self.drain()
            assert (self.store.stored(), list(filter(self.claims.resource, KEYS))) == (set(), [])
            for name in self.plans:
                statuses = [each.status for each in self.submissions.history(name)]
                assert (statuses[0], statuses[-1]) == (PENDING, TORNDOWN)
                assert set(pairwise(statuses)) <= LIFECYCLE
        finally:
            connect(self.url)._engine.dispose()
            shutil.rmtree(self.folder)

    # The flows.

    def deploy(self, seen):
        """`seen` goes stale when the submission is torn down or redeployed meanwhile."""
        source, artifact, replica = self.plans[seen.id]
        try:
            yield from self.make(seen, source)
            yield from self.await_artifact(seen, artifact)
            yield from self.make(seen, replica)
            self.claims.mark_ready(replica)
            yield
            self.move(seen.id, DEPLOYED, attempt=seen.attempt)
        except StorageError:
            self.move(seen.id, FAILED, attempt=seen.attempt, failure=FAILURE)

    def make(self, seen, key):
        def steps():
            self.check_wanted(seen)
            yield
            yield from self.write(key)
            if key.startswith("source"):
                self.claims.mark_ready(key)

        self.claims.claim(seen, key)
        yield
        yield from self.holding(key, steps())

    def await_artifact(self, seen, key):
        self.claims.claim(seen, key)
        yield
        while (resource := self.claims.resource(key)) and resource.state is not State.DELETING:
            if resource.failure:
                raise StorageError(resource.failure.cause)
            if resource.state is State.READY:
                return  # Unlike the flow, it takes the ledger's word, which is under test.
            self.check_wanted(seen)
            if new := resource.build not in self.builds:
                self.builds.add(resource.build)
                self.start(lambda: self.holding(key, self.quantize(key)))
            yield None if new else WAITING
        raise Cancelled("The artifact is no longer wanted.")

    def quantize(self, key):
        resource = self.claims.resource(key)
        if resource and resource.state is State.READY:
            return
        build = resource.build if resource else ""
        try:
            yield
            if not self.claims.claimants(key, PENDING):
                self.claims.rebuild(key, build)
                return
            yield
            yield from self.write(key)
            self.claims.mark_ready(key)
        except StorageError:
            self.store.remove(key)
            self.claims.mark_failed(key, build, FAILURE)

    def remove_leftovers(self, name):
        def steps(key):
            resource = self.claims.resource(key)
            if resource and resource.state is State.DELETING:
                yield
                self.store.remove(key)
                yield
                self.claims.forget(key)

        for key in self.claims.released_by(name):
            yield
            yield from self.holding(key, steps(key))

    def write(self, key):
        if not self.store.manifest(key):
            self.store.put(key, self.folder / "shard")
            yield
            self.store.commit(key, MANIFEST)
        yield

    def check_wanted(self, seen):
        now = self.submissions.get(seen.id)
        if (now.status, now.attempt) != (seen.status, seen.attempt):
            raise Cancelled("The work is no longer wanted.")

    def move(self, name, status, **options):
        with suppress(Conflict, Cancelled):
            moved = self.submissions.transition(name, status, "ann", "why", **options)
            if status is PENDING:
                self.start(self.deploy, moved)
            elif status is not DEPLOYED:
                self.start(self.remove_leftovers, name)

    # The scheduler.

    def holding(self, key, steps):
        while key in self.locked:
            yield WAITING
        self.locked.add(key)
        try:
            yield from steps
        finally:
            self.locked.remove(key)

    def start(self, flow, *arguments):
        again = partial(flow, *arguments)
        self.runs.append(Run(again(), again))

    def step(self, run, steps):
        """Whether it got anywhere."""
        for done in range(steps):
            try:
                if next(run.steps) == WAITING:
                    return done > 0
            except (StopIteration, Cancelled):
                self.runs.remove(run)
                break
        return True

    def drain(self):
        while self.runs:
            assert any(self.step(run, 100) for run in list(self.runs)), "All runs wait for ever."


def test_no_interleaving_of_runs_loses_or_leaks_a_shared_thing(tmp_path):
    blank = tmp_path / "ledger.db"
    open_ledger(f"sqlite:///{blank}")
    connect(f"sqlite:///{blank}")._engine.dispose()
    brief = settings(max_examples=10, stateful_step_count=15)
    run_state_machine_as_test(lambda: Arena(blank), settings=brief)
