"""API keys, console sessions and sign-in links. Only their hashes are stored."""

import secrets
from datetime import timedelta

from sqlalchemy import Connection, select

from blocks.ledger.sql.database import Database, now
from blocks.ledger.sql.schema.auth import keys, sessions
from domain.errors import Conflict, NotFound, Unauthenticated
from domain.keys import KeyInfo, NewKey, digest
from domain.submission.submission import Developer

SESSION_LIFETIME = timedelta(days=30)
LINK_LIFETIME = timedelta(hours=1)


class Keys:
    def __init__(self, database: Database) -> None:
        self._database = database

    def create(self, developer: Developer) -> NewKey:
        info = KeyInfo(
            id=secrets.token_hex(4),
            developer_uid=developer.uid,
            admin=developer.admin,
            created=now(),
        )
        key = f"pk_{info.id}_{secrets.token_urlsafe(32)}"
        with self._database.write() as db:
            db.execute(keys.insert().values(**info.model_dump(), digest=digest(key)))
        return NewKey(**info.model_dump(), key=key)

    def register(self, key: str, developer: Developer) -> None:
        """Add a key that was generated elsewhere. A revoked key stays revoked."""
        info = {"developer_uid": developer.uid, "admin": developer.admin, "created": now()}
        with self._database.write("keys") as db:
            if not db.execute(select(keys).filter_by(digest=digest(key))).first():
                db.execute(
                    keys.insert().values(id=secrets.token_hex(4), digest=digest(key), **info)
                )

    def authenticate(self, key: str) -> Developer:
        with self._database.read() as db:
            found = valid_key(db, key)
        return Developer(uid=found.developer_uid, admin=found.admin)

    def all(self) -> list[KeyInfo]:
        with self._database.read() as db:
            rows = db.execute(select(keys).order_by(keys.c.created)).mappings()
            return [KeyInfo.model_validate(row) for row in rows]

    def revoke(self, key_id: str) -> KeyInfo:
        with self._database.write("keys") as db:
            db.execute(keys.update().filter_by(id=key_id, revoked=None).values(revoked=now()))
            row = db.execute(select(keys).filter_by(id=key_id)).mappings().first()
            if row is None:
                raise NotFound(f"There is no key {key_id!r}.", "`paddock keys list` shows the ids.")
            if row["admin"] and not db.scalar(select(keys).filter_by(admin=True, revoked=None)):
                raise Conflict("That is the last admin key.", "Create another one first.")
            return KeyInfo.model_validate(row)


def valid_key(db: Connection, key: str) -> KeyInfo:
    query = select(keys).filter_by(digest=digest(key), revoked=None)
    if row := db.execute(query).mappings().first():
        return KeyInfo.model_validate(row)
    raise Unauthenticated("The key is unknown or revoked.", "Ask an admin for a new one.")


class Sessions:
    def __init__(self, database: Database) -> None:
        self._database = database

    def make_link(self, key: str) -> str:
        with self._database.write() as db:
            return _issue(db, valid_key(db, key).id, is_link=True)

    def open_with_key(self, key: str) -> str:
        with self._database.write() as db:
            return _issue(db, valid_key(db, key).id, is_link=False)

    def open_with_link(self, token: str) -> str:
        link = sessions.delete().filter_by(digest=digest(token), is_link=True)
        with self._database.write() as db:
            key_id = db.scalar(link.where(sessions.c.expires > now()).returning(sessions.c.key_id))
            if key_id is None:
                raise Unauthenticated(
                    "That link has been used, or has expired.",
                    "`paddock sign-in` prints a new one.",
                )
            if db.scalar(select(keys.c.revoked).filter_by(id=key_id)):
                raise Unauthenticated(
                    "That link was made with a key that has since been revoked.",
                    "Ask an admin for a new key.",
                )
            return _issue(db, key_id, is_link=False)

    def developer(self, token: str) -> Developer | None:
        live = (sessions.c.expires > now()) & ~sessions.c.is_link & keys.c.revoked.is_(None)
        query = select(keys).join(sessions).where(live, sessions.c.digest == digest(token))
        with self._database.read() as db:
            row = db.execute(query).first()
        return Developer(uid=row.developer_uid, admin=row.admin) if row else None

    def close(self, token: str) -> None:
        with self._database.write() as db:
            db.execute(sessions.delete().filter_by(digest=digest(token)))


def _issue(db: Connection, key_id: str, is_link: bool) -> str:
    token = secrets.token_urlsafe(32)
    expires = now() + (LINK_LIFETIME if is_link else SESSION_LIFETIME)
    db.execute(sessions.delete().where(sessions.c.expires < now()))
    row = {"digest": digest(token), "key_id": key_id, "is_link": is_link, "expires": expires}
    db.execute(sessions.insert().values(row))
    return token
