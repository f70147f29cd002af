"""Submissions, and their status transitions."""

import json
from collections.abc import Collection
from typing import Any

from cryptography.fernet import Fernet, InvalidToken
from pydantic import BaseModel, SecretStr
from sqlalchemy import Connection, RowMapping, func, select

from blocks.ledger import aliases, claims, logs, runs
from blocks.ledger.listings import update_listing
from blocks.ledger.sql.database import SUBMISSIONS, Database, now
from blocks.ledger.sql.schema.submissions import listings, receipts, submissions, transitions
from domain import ids
from domain.arena.standing import Retirement
from domain.deployment.endpoint_address import Address
from domain.deployment.latency import Profile
from domain.deployment.source import Access
from domain.errors import Cancelled, Conflict, InvalidInput, NotFound, StorageError
from domain.submission.endpoint import EndpointSpec
from domain.submission.lifecycle import RELEASES, Failure, Status, Transition, check_transition
from domain.submission.spec import Spec
from domain.submission.submission import AnySpec, Developer, Submission


class Submissions:
    def __init__(self, database: Database, encryption_key: SecretStr) -> None:
        self._database = database
        self._cipher = Fernet(encryption_key.get_secret_value())

    def create(
        self,
        spec: AnySpec,
        developer: Developer,
        revision: str | None = None,
        *,
        idempotency_key: str | None = None,
        max_live: int | None = None,
    ) -> Submission:
        """A developer's calls with the same `idempotency_key` get the same submission."""
        stem, description = _stem_and_description(spec)
        slug = ids.slug(stem)
        token = getattr(spec, "hf_auth_token", None)
        secret = self._encrypt(token.get_secret_value()) if token else None
        address = None
        if isinstance(spec, EndpointSpec):
            address = self._encrypt(json.dumps({"url": spec.url, "api_key": spec.address.key}))
        with self._database.write(SUBMISSIONS) as db:
            if idempotency_key:
                earlier = _earlier_submission(db, developer, idempotency_key, spec)
                if earlier:
                    return earlier
            _check_quota(db, developer, max_live)
            latest = select(func.max(submissions.c.version)).where(submissions.c.slug == slug)
            version = (db.scalar(latest) or 0) + 1
            # Two long names can be truncated to the same id (a chance of 1 in 100,000).
            while _row(db, name := ids.submission_id(stem, version)):
                version += 1
            db.execute(
                submissions.insert().values(
                    id=name,
                    slug=slug,
                    version=version,
                    developer_uid=developer.uid,
                    admin=developer.admin,
                    timestamp=now(),
                    spec=spec.model_dump(mode="json"),
                    status=Status.PENDING,
                    attempt=1,
                    hub_token=secret,
                    endpoint_address=address,
                    revision=revision,
                )
            )
            if idempotency_key:
                receipt = {
                    "developer_uid": developer.uid,
                    "key": idempotency_key,
                    "submission_id": name,
                }
                db.execute(receipts.insert().values(receipt))
            submission = _on_status_change(db, name, developer.uid, f"submitted {description}")
            for warning in spec.warnings():
                logs.write(db, [name], "WARNING", warning)
            return submission

    def get(self, name: str) -> Submission:
        """By its id or by an alias. Every other method takes only an id."""
        with self._database.read() as db:
            if row := _row(db, name):
                return parse(row)
            if alias := aliases.find(db, name):
                return _get(db, alias.submission_id)
        raise unknown(name)

    def visible_to(
        self, developer: Developer, limit: int | None = None, offset: int = 0
    ) -> list[Submission]:
        """Newest first."""
        query = select(submissions).order_by(submissions.c.timestamp.desc(), submissions.c.id)
        if not developer.admin:
            query = query.where(submissions.c.developer_uid == developer.uid)
        with self._database.read() as db:
            return [parse(row) for row in db.execute(query.limit(limit).offset(offset)).mappings()]

    def with_status(self, status: Status) -> list[Submission]:
        query = select(submissions).filter_by(status=status).order_by(submissions.c.timestamp)
        with self._database.read() as db:
            return [parse(row) for row in db.execute(query).mappings()]

    def ids_with_status(self, status: Status) -> list[str]:
        with self._database.read() as db:
            return list(db.scalars(select(listings.c.id).filter_by(status=status)))

    def scored(self, ids: Collection[str]) -> set[str]:
        query = select(listings.c.id).where(listings.c.id.in_(ids), listings.c.method.is_not(None))
        with self._database.read() as db:
            return set(db.scalars(query))

    def pinned(self) -> set[str]:
        with self._database.read() as db:
            return set(db.scalars(select(submissions.c.id).where(submissions.c.pinned)))

    def last_transition(self) -> int:
        """A counter that increases whenever any submission's status changes."""
        with self._database.read() as db:
            return db.scalar(select(func.max(transitions.c.id))) or 0

    def names(self, ids: Collection[str]) -> dict[str, str]:
        """Display names, for those of `ids` that are submissions."""
        query = select(submissions.c.id, submissions.c.spec).where(submissions.c.id.in_(ids))
        with self._database.read() as db:
            return {row.id: row.spec.get("model_name") or row.id for row in db.execute(query)}

    def owners(self) -> dict[str, str]:
        with self._database.read() as db:
            rows = db.execute(select(submissions.c.id, submissions.c.developer_uid))
            return {row.id: row.developer_uid for row in rows}

    def transition(
        self,
        submission_id: str,
        status: Status,
        actor: str,
        reason: str,
        *,
        attempt: int | None = None,
        failure: Failure | None = None,
        retirement: Retirement | None = None,
        max_live: int | None = None,
    ) -> Submission:
        """Compare-and-set the status, release claims and queue flows, in one transaction."""
        with self._database.write(SUBMISSIONS, logs.log_lock(submission_id)) as db:
            old = _get(db, submission_id)
            if attempt not in (None, old.attempt):
                raise Cancelled(f"{submission_id} has been redeployed since.")
            check_transition(submission_id, old.status, status)
            # The Hub token is only needed while the submission is pending.
            changes: dict[str, Any] = {"status": status, "hub_token": None}
            if status is Status.PENDING:
                _check_quota(db, old.developer, max_live)
                claims.retry_failed(db, submission_id)
                changes["attempt"] = old.attempt + 1
            if status in (Status.FAILED, Status.TORNDOWN):
                changes["endpoint_address"] = None
            if failure:
                changes["failure"] = failure.model_dump()
            if retirement:
                changes["retirement"] = retirement.model_dump()
            db.execute(submissions.update().where(submissions.c.id == old.id).values(changes))
            return _on_status_change(db, submission_id, actor, reason)

    def update(self, submission_id: str, **fields: BaseModel | str | bool | None) -> None:
        """Store a stage's results: `revision`, `plan`, `fidelity`, `profile` and so on."""
        values = {
            name: value.model_dump(mode="json") if isinstance(value, BaseModel) else value
            for name, value in fields.items()
        }
        with self._database.write(SUBMISSIONS) as db:
            db.execute(submissions.update().where(submissions.c.id == submission_id).values(values))
            update_listing(db, _get(db, submission_id))

    def save_profile(self, submission_id: str, gpu_class: str, profile: Profile) -> None:
        with self._database.write(SUBMISSIONS) as db:
            submission = _get(db, submission_id)
            document = profile.model_dump(mode="json")
            if gpu_class == submission.single.plan.gpu_class:
                values = {"profile": document}
            else:
                others = submission.model_dump(mode="json")["other_profiles"] or {}
                values = {"other_profiles": others | {gpu_class: document}}
            db.execute(submissions.update().filter_by(id=submission_id).values(values))
            update_listing(db, _get(db, submission_id))

    def access(self, submission: Submission) -> Access:
        with self._database.read() as db:
            query = select(submissions.c.hub_token).where(submissions.c.id == submission.id)
            secret = db.scalar(query)
        try:
            token = SecretStr(self._cipher.decrypt(secret).decode()) if secret else None
        except InvalidToken:
            raise StorageError(
                "The Hub token was stored under another encryption key.", "Submit the token again."
            ) from None
        return Access(token=token, admin=submission.developer.admin)

    def address(self, submission: Submission) -> Address:
        """An endpoint's whole URL, and its key."""
        with self._database.read() as db:
            secret = db.scalar(select(submissions.c.endpoint_address).filter_by(id=submission.id))
        if secret is None:
            raise Conflict(f"The URL and key of {submission.id} have been deleted.", "Resubmit it.")
        try:
            return Address.model_validate_json(self._cipher.decrypt(secret))
        except InvalidToken:
            raise StorageError(
                f"The URL and key of {submission.id} were stored under another encryption key.",
                "Submit the endpoint again.",
            ) from None

    def history(self, submission_id: str) -> list[Transition]:
        query = select(transitions).where(transitions.c.submission_id == submission_id)
        with self._database.read() as db:
            rows = db.execute(query.order_by(transitions.c.id)).mappings()
            return [Transition.model_validate(row) for row in rows]

    def _encrypt(self, secret: str) -> str:
        return self._cipher.encrypt(secret.encode()).decode()


def _stem_and_description(spec: AnySpec) -> tuple[str, str]:
    """What its id is made from, and what its history calls it."""
    if isinstance(spec, Spec):
        return spec.model_repo, spec.model_repo
    if isinstance(spec, EndpointSpec):
        return spec.model, f"the endpoint {spec.model}"
    return spec.submission_type, f"a blend of {', '.join(spec.submissions)}"


def _on_status_change(db: Connection, submission_id: str, actor: str, reason: str) -> Submission:
    """Apply the side effects of the status that was just written."""
    submission = _get(db, submission_id)
    update_listing(db, submission)
    status = submission.status
    change = Transition(status=status, timestamp=now(), actor=actor, reason=reason)
    db.execute(transitions.insert().values(submission_id=submission_id, **change.model_dump()))
    level = "ERROR" if status is Status.FAILED else "INFO"
    logs.write(db, [submission_id], level, f"Status: {status} (by {actor}: {reason})")
    claims.release(db, submission_id, RELEASES[status])
    for flow in submission.due_flows:
        runs.queue_run(db, submission_id, flow)
    return submission


def _earlier_submission(
    db: Connection, developer: Developer, key: str, spec: AnySpec
) -> Submission | None:
    query = select(receipts.c.submission_id).filter_by(developer_uid=developer.uid, key=key)
    submission_id = db.scalar(query)
    if submission_id is None:
        return None
    earlier = _get(db, submission_id)
    if earlier.spec.model_dump(mode="json") != spec.model_dump(mode="json"):
        raise InvalidInput(
            f"This Idempotency-Key made {earlier.id}, from another spec.", "Send a new key."
        )
    return earlier


def _check_quota(db: Connection, developer: Developer, max_live: int | None) -> None:
    live = submissions.c.status.in_((Status.PENDING, Status.DEPLOYED))
    count = select(func.count()).where(live, submissions.c.developer_uid == developer.uid)
    if max_live and not developer.admin and db.execute(count).scalar_one() >= max_live:
        raise Conflict(
            f"{developer.uid} has {max_live} submissions pending or deployed, which is the limit.",
            "Deactivate one, or ask the operator to raise max_live_submissions.",
        )


def _row(db: Connection, submission_id: str) -> RowMapping | None:
    query = select(submissions).where(submissions.c.id == submission_id)
    return db.execute(query).mappings().first()


def _get(db: Connection, submission_id: str) -> Submission:
    if row := _row(db, submission_id):
        return parse(row)
    raise unknown(submission_id)


def unknown(submission_id: str) -> NotFound:
    return NotFound(f"There is no submission {submission_id!r}.", "`paddock list` shows the ids.")


def parse(row: RowMapping) -> Submission:
    developer = Developer(uid=row["developer_uid"], admin=row["admin"])
    return Submission.model_validate({**row, "developer": developer})
