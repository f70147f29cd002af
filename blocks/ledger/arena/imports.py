"""Imports vote files in many short transactions. The votes count only after the last one."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from uuid import uuid4

from sqlalchemy import ColumnElement, Connection, select, true

from blocks.ledger.locks import Locks
from blocks.ledger.sql.database import Database, now
from blocks.ledger.sql.schema.arena import imports, unfinished_imports, votes
from domain.arena.votes import Vote, already_imported, fingerprints
from domain.errors import Interrupted, PaddockError
from domain.formats.vote_file import VoteFile

LOCK = "import of votes"
_PAGE = 4000  # votes per transaction: about a quarter of a second


class Imports:
    def __init__(self, database: Database, pseudonym: Callable[[str, str], str]) -> None:
        self._database = database
        self._pseudonym = pseudonym

    def add(self, file: VoteFile) -> int:
        """Atomically add the votes that no earlier file contained, and return their count."""
        file_fingerprints = fingerprints(file.rows)
        import_id = uuid4().hex[:12]
        with self._lock():
            with self._database.read() as db:
                prefixes = {
                    row.fingerprint: row.cluster_prefix for row in db.execute(select(imports))
                }
            count, earlier = already_imported(file.rows, file_fingerprints, prefixes)
            # Conversation 1 of one file is not conversation 1 of another.
            prefix = prefixes[earlier] if earlier else f"{import_id}/"
            with self._database.write() as db:
                db.execute(unfinished_imports.insert().values(id=import_id))
            try:
                self._insert(import_id, file.votes[count:], prefix)
                self._finish(import_id, file_fingerprints - prefixes.keys(), prefix)
            except BaseException:
                with suppress(PaddockError):  # If this fails too, `reconcile` cleans up.
                    self._discard(import_id)
                raise
        return len(file.votes) - count

    def abandoned(self) -> list[str]:
        """The imports whose process was killed."""
        with self._database.read() as db:
            found = _unfinished(db)
        return [] if found and LOCK in Locks(self._database).held() else found

    def discard_abandoned(self) -> list[str]:
        if not self.abandoned():
            return []
        with self._lock():
            with self._database.read() as db:
                found = _unfinished(db)
            for import_id in found:
                self._discard(import_id)
        return found

    def _lock(self) -> AbstractContextManager[None]:
        return Locks(self._database).hold(LOCK, "another import of votes")

    def _insert(self, import_id: str, new: Sequence[Vote], prefix: str) -> None:
        names = {vote.voter for vote in new} - {""}
        voters = {name: self._pseudonym("file", name) for name in names}
        shared = {"import_id": import_id, "timestamp": now()}
        for start in range(0, len(new), _PAGE):
            page = [
                {
                    **vote._asdict(),
                    **shared,
                    "voter": voters.get(vote.voter, ""),
                    "conversation": vote.conversation and prefix + vote.conversation,
                }
                for vote in new[start : start + _PAGE]
            ]
            with self._database.write_in_background(LOCK) as db:
                _require_unfinished(db, import_id)
                db.execute(votes.insert(), page)

    def _finish(self, import_id: str, new_fingerprints: set[str], prefix: str) -> None:
        with self._database.write(LOCK) as db:
            _require_unfinished(db, import_id)
            db.execute(unfinished_imports.delete().filter_by(id=import_id))
            for fingerprint in new_fingerprints:
                row = {"fingerprint": fingerprint, "cluster_prefix": prefix, "timestamp": now()}
                db.execute(imports.insert().values(row))

    def _discard(self, import_id: str) -> None:
        with self._database.write(LOCK) as db:
            mark = unfinished_imports.update().filter_by(id=import_id).values(discarded=True)
            if not db.execute(mark).rowcount:  # It has finished after all.
                return
        with self._database.read() as db:
            ids = db.scalars(select(votes.c.id).filter_by(import_id=import_id)).all()
        for start in range(0, len(ids), _PAGE):
            with self._database.write_in_background() as db:
                db.execute(votes.delete().where(votes.c.id.in_(ids[start : start + _PAGE])))
        with self._database.write() as db:
            db.execute(unfinished_imports.delete().filter_by(id=import_id))


def counted(db: Connection) -> ColumnElement[bool]:
    """A filter that excludes unfinished imports. It is a constant if there are none."""
    if unfinished := _unfinished(db):
        return votes.c.import_id.is_(None) | votes.c.import_id.not_in(unfinished)
    return true()


def _unfinished(db: Connection) -> list[str]:
    return list(db.scalars(select(unfinished_imports.c.id)))


def _require_unfinished(db: Connection, import_id: str) -> None:
    """An import that was suspended for longer than its lease may have been discarded."""
    if not db.scalar(select(unfinished_imports.c.id).filter_by(id=import_id, discarded=False)):
        raise Interrupted("The import was interrupted, and added nothing.", "Send the file again.")
