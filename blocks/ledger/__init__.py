"""The database that is the truth about submissions. Everything else converges to it."""

from collections.abc import Mapping

from prefect.blocks.core import Block
from pydantic import Field, SecretStr

from blocks.ledger import copying
from blocks.ledger.arena import Arena
from blocks.ledger.boards import Boards
from blocks.ledger.claims import Claims
from blocks.ledger.counts import Counts
from blocks.ledger.database import Condition, Database, connect
from blocks.ledger.deaths import Deaths
from blocks.ledger.feedback import Feedbacks
from blocks.ledger.imports import Imports
from blocks.ledger.journal import Journal
from blocks.ledger.judgings import Judgings
from blocks.ledger.keys import Keys
from blocks.ledger.locks import Locks
from blocks.ledger.rankers import Rankers
from blocks.ledger.records import Records
from blocks.ledger.samples import Samples
from blocks.ledger.scoring import Scoring
from blocks.ledger.sessions import Sessions
from blocks.ledger.shared_uses import SharedUses, of_this_process
from blocks.ledger.slots import Slots
from blocks.ledger.submissions import Submissions
from domain.plan import BlendPlan, Plan
from domain.record import Standards


class Ledger(Block):
    """The database of submissions, their claims, their logs, the votes, and the API's keys."""

    _block_type_name = "Paddock Ledger"

    url: SecretStr = Field(description="A SQLAlchemy URL.")
    encryption_key: SecretStr = Field(description="The Fernet key that encrypts Hub tokens.")

    def migrate(self) -> None:
        self._database.migrate()

    def condition(self) -> Condition:
        return self._database.condition()

    def limit_waits(self, seconds: float) -> None:
        """In this process, a write that waits for longer fails."""
        self._database.wait_seconds = seconds

    def check_writable(self) -> None:
        self._database.raise_recent_failure()
        self.locks.probe()

    def require_empty(self) -> None:
        with self._database.read() as db:
            copying.require_empty(db)

    def copy_from(self, source: "Ledger", plans: Mapping[str, Plan | BlendPlan]) -> None:
        copying.copy(source._database, self._database, plans)

    @property
    def submissions(self) -> Submissions:
        return Submissions(self._database, self.encryption_key)

    @property
    def claims(self) -> Claims:
        return Claims(self._database)

    @property
    def journal(self) -> Journal:
        return Journal(self._database)

    @property
    def locks(self) -> Locks:
        return Locks(self._database)

    @property
    def slots(self) -> Slots:
        return Slots(self._database)

    @property
    def shared_uses(self) -> SharedUses:
        return of_this_process(self._database)

    @property
    def deaths(self) -> Deaths:
        return Deaths(self._database)

    @property
    def arena(self) -> Arena:
        return Arena(self._database, self.encryption_key)

    @property
    def imports(self) -> Imports:
        return Imports(self._database, self.arena.pseudonym)

    @property
    def boards(self) -> Boards:
        return Boards(self._database)

    @property
    def judgings(self) -> Judgings:
        return Judgings(self._database)

    @property
    def samples(self) -> Samples:
        return Samples(self._database)

    @property
    def api_keys(self) -> Keys:
        return Keys(self._database)

    @property
    def sessions(self) -> Sessions:
        return Sessions(self._database)

    @property
    def feedback(self) -> Feedbacks:
        return Feedbacks(self._database)

    @property
    def scoring(self) -> Scoring:
        return Scoring(self._database)

    @property
    def rankers(self) -> Rankers:
        return Rankers(self._database)

    @property
    def counts(self) -> Counts:
        return Counts(self._database)

    def records(self, standards: Standards) -> Records:
        return Records(self._database, standards)

    @property
    def _database(self) -> Database:
        return connect(self.url.get_secret_value())
