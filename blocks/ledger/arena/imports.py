"""Imports vote files in many short transactions. The votes count only after the last one."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from datetime import datetime
from typing import NamedTuple
from uuid import uuid4

from sqlalchemy import Connection, select

from blocks.ledger.locks import Locks
from blocks.ledger.sql.database import Database, now
from blocks.ledger.sql.schema.arena import finished_imports, imports, unfinished_imports, votes
from domain.arena.votes import Vote, VoteImport, already_imported, fingerprints
from domain.errors import Conflict, Interrupted, NotFound, PaddockError
from domain.formats.votes.file import VoteFile

LOCK = "import of votes"
_PAGE = 4000  # votes per transaction: about a quarter of a second


class _Overlap(NamedTuple):
    """What a file shares with earlier imports: undone ones, and the longest one that counts."""

    undone: set[str]
    rows: int = 0
    import_id: str | None = None
    prefix: str | None = None


class Imports:
    def __init__(self, database: Database, pseudonym: Callable[[str, str], str]) -> None:
        self._database = database
        self._pseudonym = pseudonym

    def add(self, file: VoteFile, name: str | None = None) -> int:
        """Atomically add the votes that no earlier file contained, and return their count.

        The rows of an undone import are added again, and that import is marked as replaced.
        """
        own = fingerprints(file.rows)
        import_id = uuid4().hex[:12]
        with self._lock():
            overlap = self._overlap(file, own)
            # Conversation 1 of one file is not conversation 1 of another.
            prefix = f"{import_id}/" if overlap.prefix is None else overlap.prefix
            new = file.votes[overlap.rows :]
            entry = VoteImport(
                id=import_id,
                timestamp=now(),
                file_name=name,
                votes=len(new),
                extends=overlap.import_id,
            )
            with self._database.write() as db:
                db.execute(unfinished_imports.insert().values(id=import_id))
            try:
                self._insert(import_id, new, prefix)
                self._finish(entry, own, prefix, overlap.undone)
            except BaseException:
                with suppress(PaddockError):  # If this fails too, `reconcile` cleans up.
                    self._discard(import_id)
                raise
        return len(new)

    def all(self) -> list[VoteImport]:
        """Newest first."""
        with self._database.read() as db:
            return list(_finished(db).values())

    def undo(self, import_id: str) -> VoteImport:
        """Stop counting an import's votes. They stay stored."""
        with self._lock(), self._database.write(LOCK) as db:
            entry = _get(db, import_id)
            for later in _finished(db).values():
                if later.extends == entry.id and not later.undone:
                    raise Conflict(
                        f"The import {later.id} added later rows of the same file.",
                        "Undo that one first.",
                    )
            return _set_undone(db, entry, entry.undone or now())

    def restore(self, import_id: str) -> VoteImport:
        with self._lock(), self._database.write(LOCK) as db:
            entry = _get(db, import_id)
            if entry.replaced_by:
                raise Conflict(
                    f"The file was imported again as {entry.replaced_by}.",
                    "Use that import, so that no vote counts twice.",
                )
            if entry.extends and _get(db, entry.extends).undone:
                raise Conflict(
                    f"The file's earlier rows are in {entry.extends}, which is undone.",
                    "Restore that one first, or import the file again.",
                )
            return _set_undone(db, entry, None)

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

    def _overlap(self, file: VoteFile, own: set[str]) -> _Overlap:
        with self._database.read() as db:
            known = {row.fingerprint: row for row in db.execute(select(imports))}
            undone_votes = {each.id: each.votes for each in _finished(db).values() if each.undone}
        rows = already_imported(file.rows, own, known)
        undone = undone_votes.keys() & {known[each].import_id for each in rows}
        overlap = _Overlap(undone)
        if current := [each for each in rows if known[each].import_id not in undone]:
            longest = known[max(current, key=rows.__getitem__)]
            overlap = _Overlap(
                undone, rows[longest.fingerprint], longest.import_id, longest.cluster_prefix
            )
        # Only rows after those that count can be added, so they must be the undone ones.
        if undone and overlap.rows + sum(map(undone_votes.__getitem__, undone)) != max(
            rows.values()
        ):
            raise Conflict(
                f"Only some rows of this file are in the undone import {min(undone)}.",
                f"Run `paddock imports restore {min(undone)}` first, so that each counts once.",
            )
        return overlap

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

    def _finish(self, entry: VoteImport, own: set[str], prefix: str, replaced: set[str]) -> None:
        owner = entry.id if entry.votes else entry.extends
        with self._database.write(LOCK) as db:
            _require_unfinished(db, entry.id)
            db.execute(unfinished_imports.delete().filter_by(id=entry.id))
            if entry.votes:
                db.execute(finished_imports.insert().values(entry.model_dump()))
            old = finished_imports.update().where(finished_imports.c.id.in_(replaced))
            db.execute(old.values(replaced_by=owner))
            db.execute(imports.delete().where(imports.c.import_id.in_(replaced)))
            for fingerprint in own - set(db.scalars(select(imports.c.fingerprint))):
                row = {"fingerprint": fingerprint, "cluster_prefix": prefix, "import_id": owner}
                db.execute(imports.insert().values(**row, timestamp=now()))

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


def _finished(db: Connection) -> dict[str, VoteImport]:
    rows = db.execute(select(finished_imports).order_by(finished_imports.c.timestamp.desc()))
    return {row["id"]: VoteImport.model_validate(row) for row in rows.mappings()}


def _get(db: Connection, import_id: str) -> VoteImport:
    if entry := _finished(db).get(import_id):
        return entry
    raise NotFound(f"There is no import {import_id!r}.", "`paddock imports` shows the ids.")


def _set_undone(db: Connection, entry: VoteImport, undone: datetime | None) -> VoteImport:
    db.execute(finished_imports.update().filter_by(id=entry.id).values(undone=undone))
    return entry.model_copy(update={"undone": undone})


def _unfinished(db: Connection) -> list[str]:
    return list(db.scalars(select(unfinished_imports.c.id)))


def _require_unfinished(db: Connection, import_id: str) -> None:
    """An import that was suspended for longer than its lease may have been discarded."""
    if not db.scalar(select(unfinished_imports.c.id).filter_by(id=import_id, discarded=False)):
        raise Interrupted("The import was interrupted, and added nothing.", "Send the file again.")
