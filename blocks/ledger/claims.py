"""Reference counts (claims) on shared resources, and each resource's build state.

    wanted ──> ready            the holder of the key's lock builds it
       └─────> failed
    any ─────> deleting         in the transaction that releases its last claim
    deleting, failed ──> wanted a new claim or a redeploy, with a new build id

Building and deleting both hold the lock named by the key, so they never overlap.
"""

from collections.abc import Collection
from typing import Any
from uuid import uuid4

from pydantic import BaseModel
from sqlalchemy import Connection, exists, select

from blocks.ledger.sql.database import SUBMISSIONS, Database
from blocks.ledger.sql.schema.resources import claims, resources
from blocks.ledger.sql.schema.submissions import submissions
from domain.deployment.resources import Kind, State
from domain.errors import Cancelled
from domain.submission.lifecycle import Failure, Status
from domain.submission.submission import Submission
from domain.values import Value


class Resource(Value):
    key: str
    state: State
    build: str
    result: dict[str, Any] | None
    failure: Failure | None


class Claims:
    def __init__(self, database: Database) -> None:
        self._database = database

    def claim(self, submission: Submission, key: str) -> None:
        """Claim a key, unless the submission's status or attempt has changed since it was read."""
        unchanged = exists().where(
            submissions.c.id == submission.id,
            submissions.c.status == submission.status,
            submissions.c.attempt == submission.attempt,
        )
        with self._database.write(SUBMISSIONS) as db:
            if not db.scalar(select(unchanged)):
                raise Cancelled(f"{submission.id} is no longer {submission.status}.")
            claim(db, submission.id, key)

    def resource(self, key: str) -> Resource | None:
        with self._database.read() as db:
            return _resource(db, key)

    def states(self) -> dict[str, State]:
        with self._database.read() as db:
            rows = db.execute(select(resources.c.key, resources.c.state))
            return {key: State(state) for key, state in rows}

    def claimants(self, key: str, status: Status | None = None) -> list[str]:
        query = select(claims.c.submission_id).join(submissions).where(claims.c.key == key)
        if status:
            query = query.where(submissions.c.status == status)
        with self._database.read() as db:
            return list(db.scalars(query.order_by(submissions.c.timestamp)))

    def mark_ready(self, key: str, result: BaseModel | None = None) -> None:
        """Has no effect on a resource that is marked for deletion."""
        document = result.model_dump(mode="json") if result else None
        self._update(key, resources.c.state != State.DELETING, state=State.READY, result=document)

    def mark_failed(self, key: str, build: str, failure: Failure) -> None:
        this_build = (resources.c.state == State.WANTED) & (resources.c.build == build)
        self._update(key, this_build, state=State.FAILED, failure=failure.model_dump())

    def rebuild(self, key: str, build: str) -> None:
        """Request a new build to replace `build`, whose work is lost."""
        this_build = (resources.c.state != State.DELETING) & (resources.c.build == build)
        self._update(key, this_build, **_new_build())

    def abandon(self, key: str, build: str) -> bool:
        """Like `rebuild`, but only if `build` is unfinished. Returns whether it was."""
        this_build = (resources.c.state == State.WANTED) & (resources.c.build == build)
        return self._update(key, this_build, **_new_build())

    def rebuild_interrupted(self) -> None:
        """Reset every unfinished build. Call it at startup, while nothing is running."""
        with self._database.write(SUBMISSIONS) as db:
            db.execute(resources.update().filter_by(state=State.WANTED).values(_new_build()))

    def released_by(self, submission_id: str) -> list[str]:
        """The keys whose last claim this submission released, in deletion order."""
        released = select(resources.c.key).filter_by(
            state=State.DELETING, released_by=submission_id
        )
        with self._database.read() as db:
            return sorted(db.scalars(released), key=Kind.order)

    def forget(self, key: str) -> None:
        """Drop the row of a deleted resource, unless it has been claimed again."""
        with self._database.write(SUBMISSIONS) as db:
            db.execute(resources.delete().filter_by(key=key, state=State.DELETING))

    def _update(self, key: str, condition: Any, **values: Any) -> bool:
        with self._database.write(SUBMISSIONS) as db:
            change = resources.update().filter_by(key=key).where(condition).values(values)
            return bool(db.execute(change).rowcount)


def claim(db: Connection, submission_id: str, key: str) -> None:
    resource = _resource(db, key)
    row = {"submission_id": submission_id, "key": key}
    is_new = not db.execute(select(claims).filter_by(**row)).first()
    if resource is None:
        db.execute(resources.insert().values(key=key, **_new_build()))
    elif resource.state is State.DELETING or (resource.state is State.FAILED and is_new):
        db.execute(resources.update().filter_by(key=key).values(_new_build()))
    if is_new:
        db.execute(claims.insert().values(row))


def retry_failed(db: Connection, submission_id: str) -> None:
    held = select(claims.c.key).filter_by(submission_id=submission_id)
    failed = resources.update().filter_by(state=State.FAILED).where(resources.c.key.in_(held))
    db.execute(failed.values(_new_build()))


def release(db: Connection, submission_id: str, kinds: Collection[Kind]) -> None:
    held = db.scalars(select(claims.c.key).filter_by(submission_id=submission_id))
    keys = [key for key in held if Kind.of(key) in kinds]
    db.execute(claims.delete().filter_by(submission_id=submission_id).where(claims.c.key.in_(keys)))
    unclaimed = resources.c.key.in_(keys) & ~exists().where(claims.c.key == resources.c.key)
    mark_deleting = resources.update().values(state=State.DELETING, released_by=submission_id)
    db.execute(mark_deleting.where(unclaimed))


def _new_build() -> dict[str, Any]:
    return {"state": State.WANTED, "build": uuid4().hex, "result": None, "failure": None}


def _resource(db: Connection, key: str) -> Resource | None:
    row = db.execute(select(resources).filter_by(key=key)).mappings().first()
    return Resource.model_validate(row) if row else None
