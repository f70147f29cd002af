"""The ledger: the database that is the source of truth. Flows make everything else match it."""

from collections.abc import Mapping
from datetime import timedelta

from prefect.blocks.core import Block
from pydantic import Field, SecretStr

from blocks.ledger import copying
from blocks.ledger.aliases import Aliases
from blocks.ledger.arena.battles import Arena
from blocks.ledger.arena.feedback import Feedbacks
from blocks.ledger.arena.imports import Imports
from blocks.ledger.arena.keeps import Keeps
from blocks.ledger.arena.leaderboards import Leaderboards
from blocks.ledger.arena.voters import Voters
from blocks.ledger.auth import Keys, Sessions
from blocks.ledger.chats import Chats
from blocks.ledger.claims import Claims
from blocks.ledger.counts import Counts
from blocks.ledger.evaluation.judge_runs import JudgeRuns
from blocks.ledger.evaluation.rankers import Rankers
from blocks.ledger.evaluation.reviews import Reviews
from blocks.ledger.evaluation.safety_scores import Samples, Scoring
from blocks.ledger.gpu_slots import Crashes, Slots
from blocks.ledger.locks import Locks
from blocks.ledger.logs import Logs
from blocks.ledger.records import Records
from blocks.ledger.runs import Runs
from blocks.ledger.shared_leases import SharedLeases, of_this_process
from blocks.ledger.sql.database import LEASE_SECONDS, Database, DatabaseStatus, connect
from blocks.ledger.submissions import Submissions
from domain.submission.plan import BlendPlan, Plan
from domain.submission.record import Thresholds


class Ledger(Block):
    """The database of submissions, their claims, their logs, the votes, and the API's keys."""

    _block_type_name = "Paddock Ledger"

    url: SecretStr = Field(description="A SQLAlchemy URL.")
    encryption_key: SecretStr = Field(description="The Fernet key that encrypts Hub tokens.")
    lease_seconds: float = Field(
        default=LEASE_SECONDS, description="How long a dead process keeps its locks and slots."
    )

    def migrate(self) -> None:
        self._database.migrate()

    def status(self) -> DatabaseStatus:
        return self._database.status()

    def set_write_timeout(self, seconds: float) -> None:
        """Fail this process's writes that wait longer than `seconds` for a lock."""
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
    def aliases(self) -> Aliases:
        return Aliases(self._database)

    @property
    def claims(self) -> Claims:
        return Claims(self._database)

    @property
    def logs(self) -> Logs:
        return Logs(self._database)

    @property
    def runs(self) -> Runs:
        return Runs(self._database)

    @property
    def locks(self) -> Locks:
        return Locks(self._database)

    @property
    def slots(self) -> Slots:
        return Slots(self._database)

    @property
    def shared_leases(self) -> SharedLeases:
        return of_this_process(self._database)

    @property
    def crashes(self) -> Crashes:
        return Crashes(self._database)

    @property
    def arena(self) -> Arena:
        return Arena(self._database, self.encryption_key)

    @property
    def imports(self) -> Imports:
        return Imports(self._database, self.arena.pseudonym)

    @property
    def voters(self) -> Voters:
        return Voters(self._database, self.arena.pseudonym)

    @property
    def keeps(self) -> Keeps:
        return Keeps(self._database)

    @property
    def chats(self) -> Chats:
        return Chats(self._database)

    @property
    def leaderboards(self) -> Leaderboards:
        return Leaderboards(self._database)

    @property
    def judge_runs(self) -> JudgeRuns:
        return JudgeRuns(self._database)

    @property
    def reviews(self) -> Reviews:
        return Reviews(self._database)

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

    def records(self, thresholds: Thresholds) -> Records:
        return Records(self._database, thresholds)

    @property
    def _database(self) -> Database:
        database = connect(self.url.get_secret_value())
        database.lease = timedelta(seconds=self.lease_seconds)
        return database
