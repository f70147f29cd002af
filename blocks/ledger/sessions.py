"""The console's sessions, and the one-time links that open one. Each lasts as long as its key."""

import secrets
from datetime import timedelta

from sqlalchemy import Connection, select

from blocks.ledger.database import Database, now
from blocks.ledger.keys import valid_key
from blocks.ledger.schema import keys, sessions
from domain.errors import Unauthenticated
from domain.keys import digest
from domain.submission import Developer

SESSION_LIFE = timedelta(days=30)
LINK_LIFE = timedelta(hours=1)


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
    token, expires = secrets.token_urlsafe(32), now() + (LINK_LIFE if is_link else SESSION_LIFE)
    db.execute(sessions.delete().where(sessions.c.expires < now()))
    row = {"digest": digest(token), "key_id": key_id, "is_link": is_link, "expires": expires}
    db.execute(sessions.insert().values(row))
    return token
