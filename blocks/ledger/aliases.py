"""Aliases. Nothing else in the ledger stores one: other tables hold only real ids."""

from collections import defaultdict
from collections.abc import Collection

from sqlalchemy import Connection, select

from blocks.ledger import logs
from blocks.ledger.sql.database import SUBMISSIONS, Database, now
from blocks.ledger.sql.schema.submissions import aliases, submissions
from domain.errors import Conflict, NotFound
from domain.submission.alias import MAX_ALIASES, Alias, check_name
from domain.submission.lifecycle import Status
from domain.submission.submission import Developer, Submission


class Aliases:
    def __init__(self, database: Database) -> None:
        self._database = database

    def resolve(self, name: str) -> str:
        """The id that an alias stands for. Any other name is returned as it is."""
        with self._database.read() as db:
            alias = find(db, name)
        return alias.submission_id if alias else name

    def visible_to(self, developer: Developer) -> list[Alias]:
        """The aliases of the submissions that the developer can access, by name."""
        query = select(aliases).join(submissions).order_by(aliases.c.name)
        if not developer.admin:
            query = query.where(submissions.c.developer_uid == developer.uid)
        with self._database.read() as db:
            return [Alias.model_validate(row) for row in db.execute(query).mappings()]

    def protected(self) -> set[str]:
        """The ids that an admin's alias keeps from retirement. Like a pin, this is for admins."""
        with self._database.read() as db:
            return set(db.scalars(select(aliases.c.submission_id).where(aliases.c.admin)))

    def point(self, name: str, target: Submission, developer: Developer) -> Alias:
        """Create or move an alias, and note that in both submissions' logs."""
        check_name(name)
        developer.require_access(target)
        if target.status in (Status.FAILED, Status.TORNDOWN):
            raise Conflict(f"{target.id} is {target.status}.", "Resubmit it, and name the new id.")
        with self._database.write(SUBMISSIONS) as db:
            old = find(db, name)
            previous_id = None
            if old:
                old.require_owner(developer)
                moved = old.submission_id != target.id
                previous_id = old.submission_id if moved else old.previous_id
                db.execute(aliases.delete().filter_by(name=name))
            if len(names_by_submission(db, [target.id])[target.id]) >= MAX_ALIASES:
                raise Conflict(f"{target.id} has {MAX_ALIASES} aliases.", "Remove one first.")
            alias = Alias(
                name=name,
                submission_id=target.id,
                developer_uid=developer.uid,
                admin=developer.admin,
                timestamp=now(),
                previous_id=previous_id,
            )
            db.execute(aliases.insert().values(alias.model_dump()))
        affected = {target.id, old.submission_id} if old else {target.id}
        self._log(affected, f"The alias {name} now names {target.id}", developer)
        return alias

    def remove(self, name: str, developer: Developer) -> Alias:
        with self._database.write(SUBMISSIONS) as db:
            alias = find(db, name)
            if alias is None:
                raise NotFound(f"There is no alias {name!r}.", "`paddock alias` lists them.")
            alias.require_owner(developer)
            db.execute(aliases.delete().filter_by(name=name))
        self._log([alias.submission_id], f"The alias {name} was removed", developer)
        return alias

    def _log(self, ids: Collection[str], entry: str, developer: Developer) -> None:
        logs.Logs(self._database).write(sorted(ids), "INFO", f"{entry} (by {developer.uid})")


def find(db: Connection, name: str) -> Alias | None:
    row = db.execute(select(aliases).filter_by(name=name)).mappings().first()
    return Alias.model_validate(row) if row else None


def names_by_submission(db: Connection, ids: Collection[str]) -> dict[str, list[str]]:
    query = select(aliases).where(aliases.c.submission_id.in_(ids)).order_by(aliases.c.name)
    names = defaultdict(list)
    for row in db.execute(query):
        names[row.submission_id].append(row.name)
    return names
