import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.command import upgrade
from alembic.config import Config
from alembic.migration import MigrationContext
from sqlalchemy import create_engine, text

from blocks.ledger.sql.schema import metadata
from domain.errors import (
    Cancelled,
    Conflict,
    InvalidInput,
    NotFound,
    PaddockError,
    StorageError,
    Unauthenticated,
    Unavailable,
)
from domain.submission.friendliness import Sample
from domain.submission.lifecycle import Status
from domain.submission.spec import Spec
from domain.submission.submission import ADMIN, Developer, Outcome
from tests.support.ledger import move, open_ledger, submit
from tests.support.servers import ROOT, Postgres, programs

ANN = Developer(uid="ann")
TOKEN = "hf_verysecret"


@pytest.fixture
def sql(ledger):
    engine = create_engine(ledger.url.get_secret_value(), isolation_level="AUTOCOMMIT")
    with engine.connect() as connection:
        yield connection
    engine.dispose()


def stored(url):
    if url.startswith("sqlite"):
        folder = Path(url.removeprefix("sqlite:///")).parent
        return b"".join(path.read_bytes() for path in folder.glob("ledger.db*"))
    return subprocess.check_output([programs() / "pg_dump", url])


def test_the_migrations_build_the_schema(sql):
    assert compare_metadata(MigrationContext.configure(sql), metadata) == []


def test_a_restart_keeps_the_submissions(ledger, database_url):
    submission = submit(ledger, formatter="chatml", generation_params={"top_k": 7})
    assert open_ledger(database_url).submissions.get("o-m_v1") == submission


@contextmanager
def old_ledger(url, version):
    engine = create_engine(url)
    with engine.begin() as connection:
        settings = Config(attributes={"connection": connection})
        settings.set_main_option("script_location", "blocks.ledger:migrations")
        upgrade(settings, version)
        yield connection
    engine.dispose()


def test_a_training_that_was_running_in_the_released_format_is_queued_again(database_url):
    with old_ledger(database_url, "0007") as connection:
        connection.exec_driver_sql(
            "INSERT INTO trainings (version, timestamp, actor, base, outcome, detail, promoted, "
            "checkpoint) VALUES (1, '2025-01-02 03:04:05', 'ann', 'o/m', 'running', '', false, 'c')"
        )
    ledger = open_ledger(database_url)
    run = ledger.runs.of_training(1).get()
    assert (run.outcome, run.restarts, ledger.rankers.get(1).checkpoint) == ("queued", 0, "c")


def test_a_ledger_of_the_first_format_opens_whole(database_url):
    with old_ledger(database_url, "0001") as connection:
        connection.exec_driver_sql(
            "INSERT INTO submissions (id, slug, version, developer_uid, admin, timestamp, spec, "
            "status, attempt) VALUES ('o-m_v1', 'o-m', 1, 'ann', false, '2025-01-02 03:04:05', "
            """'{"model_repo": "o/m", "formatter": "chatml"}', 'inactive', 2)"""
        )
    old = open_ledger(database_url).submissions.get("o-m_v1")
    assert (old.spec.formatter, old.attempt, old.pinned, old.retired) == ("chatml", 2, False, None)


def test_a_ledger_from_a_newer_paddock_is_refused(ledger, sql):
    sql.execute(text("UPDATE alembic_version SET version_num = '9999'"))
    with pytest.raises(StorageError, match="newer Paddock"):
        ledger.migrate()


def test_a_file_that_is_no_database_is_refused(tmp_path):
    (tmp_path / "ledger.db").write_text("not a database\n" * 100)
    with pytest.raises(StorageError, match="ledger cannot be used"):
        open_ledger(f"sqlite:///{tmp_path}/ledger.db")


@pytest.mark.cluster
def test_a_postgresql_that_is_down_is_a_transient_error_and_a_wrong_password_is_not():
    with Postgres() as server:
        ledger = open_ledger(url := server.new_database())
        with pytest.raises(StorageError, match="authentication failed") as raised:
            open_ledger(url.replace(server.PASSWORD, "mistyped"))
        assert "mistyped" not in str(raised.value)
        server.stop()
        with pytest.raises(Unavailable, match="database_url"):
            submit(ledger)
        server.start()
        assert submit(ledger).id == "o-m_v1"


@pytest.mark.cluster
@pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)
def test_a_postgresql_that_may_only_be_read_is_a_transient_error_with_a_remedy(ledger, postgres):
    ledger.check_writable()
    name = ledger.url.get_secret_value().rpartition("/")[2]
    postgres._execute(f"ALTER DATABASE {name} SET default_transaction_read_only = on")
    ledger._database._engine.dispose()
    with pytest.raises(Unavailable, match=r"cannot be written.*names the primary"):
        ledger.check_writable()


def test_processes_that_start_and_submit_at_once_get_distinct_versions(database_url):
    code = (
        "import sys; from tests.support.ledger import open_ledger, submit\n"
        "print(flush=True); input(); ledger = open_ledger(sys.argv[1])\n"
        "print(*(submit(ledger).id for _ in range(20)))"
    )
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": ROOT}
    racers = [
        subprocess.Popen([sys.executable, "-c", code, database_url], **options) for _ in "123"
    ]
    for racer in racers:
        racer.stdout.readline()
    for racer in racers:
        print(file=racer.stdin, flush=True)
    made = [name for racer in racers for name in racer.communicate()[0].split()]
    assert sorted(made) == sorted(f"o-m_v{version}" for version in range(1, 61))


def test_a_nul_character_is_a_clear_error_in_an_id_and_is_dropped_from_a_log(ledger):
    with pytest.raises(PaddockError) as raised:
        ledger.submissions.get("a\0b")
    assert raised.value.http_status < 500
    ledger.logs.write([name := submit(ledger).id], "INFO", "a\0b")
    assert ledger.logs.lines(name)[-1].entry == "ab"


def test_concurrent_submissions_of_one_slug_get_distinct_versions(ledger):
    with ThreadPoolExecutor(8) as pool:
        made = pool.map(lambda repo: submit(ledger, model_repo=repo).id, ["o/m", "O/M"] * 8)
        assert set(made) == {f"o-m_v{version}" for version in range(1, 17)}


def test_an_unknown_id_is_not_found(ledger):
    with pytest.raises(NotFound, match="o-m_v1"):
        ledger.submissions.get("o-m_v1")


def test_developers_see_their_own_submissions_and_admins_all(ledger):
    anns, admins = submit(ledger, ANN), submit(ledger)
    assert ledger.submissions.visible_to(ANN) == [anns]
    assert ledger.submissions.visible_to(ADMIN) == [admins, anns]


def test_only_one_of_several_racing_changes_wins(ledger):
    submission = submit(ledger)
    with ThreadPoolExecutor(8) as pool:
        racers = [
            pool.submit(move, ledger, submission, status)
            for status in [Status.DEPLOYED, Status.FAILED] * 4
        ]
    assert sum(isinstance(racer.exception(), Conflict) for racer in racers) == 7
    _, change = ledger.submissions.history(submission.id)
    assert (change.actor, change.reason) == ("ann", "why")
    assert change.status is ledger.submissions.get(submission.id).status


def test_a_late_run_of_an_earlier_deployment_changes_nothing(ledger):
    first = submit(ledger)
    second = move(ledger, first, Status.DEPLOYED, Status.INACTIVE, Status.PENDING)
    with pytest.raises(Cancelled):
        move(ledger, first, Status.FAILED, attempt=first.attempt)
    assert move(ledger, second, Status.DEPLOYED, attempt=second.attempt).status is Status.DEPLOYED


def test_a_restart_owes_the_flows_that_never_ended(ledger):
    submission = submit(ledger)
    ledger.runs.of_submission(submission.id, "deploy").begin("run-1")
    move(ledger, submission, Status.DEPLOYED)
    ledger.runs.of_submission(submission.id, "deploy").end("run-1", Outcome.COMPLETED)
    ledger.runs.of_submission(submission.id, "score").begin("run-2")
    ledger.runs.requeue_interrupted()
    still_open = {run.flow: (run.outcome, run.restarts) for _, run in ledger.runs.open_runs()}
    assert still_open == dict.fromkeys(("profile", "score"), (Outcome.QUEUED, 0))


def test_a_key_makes_one_submission_for_each_developer_however_many_race(ledger):
    def create(developer=ANN, repo="o/m"):
        spec = Spec.parse({"model_repo": repo})
        return ledger.submissions.create(spec, developer, idempotency_key="key", max_live=1).id

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(lambda _: create(), range(8))) == {"o-m_v1"}
    assert create(Developer(uid="somebody else")) == "o-m_v2"
    with pytest.raises(InvalidInput, match="made o-m_v1, from another spec"):
        create(repo="o/other")


def test_neither_a_submit_nor_a_redeploy_exceeds_a_developers_live_submissions(ledger):
    spec = Spec.parse({"model_repo": "o/m"})
    resting = move(ledger, submit(ledger, ANN), Status.DEPLOYED, Status.INACTIVE)
    ledger.submissions.create(spec, ANN, max_live=1)
    with pytest.raises(Conflict, match="max_live_submissions"):
        ledger.submissions.create(spec, ANN, max_live=1)
    with pytest.raises(Conflict, match="max_live_submissions"):
        move(ledger, resting, Status.PENDING, max_live=1)


def test_a_log_holds_only_its_own_lines(ledger):
    one, other = submit(ledger).id, submit(ledger).id
    ledger.logs.write([other], "INFO", "theirs")
    ledger.logs.write([one, other], "INFO", "100%s shared")
    lines = ledger.logs.lines(one, after=1)
    assert [(line.number, line.entry) for line in lines] == [(2, "100%s shared")]


def test_a_sample_taken_again_replaces_the_first(ledger):
    name = submit(ledger).id
    failed = Sample(number=0, probe_id="p", provoking=False, outcome="failed", text="")
    replied = failed.model_copy(update={"outcome": "replied", "text": "Hi"})
    ledger.samples.save(name, "v1", failed, replied)
    assert (ledger.samples.of(name, "v1"), ledger.samples.of(name, "v2")) == ([replied], [])


def test_a_token_is_encrypted_at_rest(ledger, database_url):
    submission = submit(ledger, hf_auth_token=TOKEN)
    assert ledger.submissions.access(submission).token.get_secret_value() == TOKEN
    with pytest.raises(StorageError, match="another encryption key"):
        open_ledger(database_url).submissions.access(submission)
    assert submission.id.encode() in stored(database_url)
    assert TOKEN.encode() not in stored(database_url)


@pytest.mark.parametrize("status", [Status.DEPLOYED, Status.FAILED, Status.TORNDOWN])
def test_a_token_is_dropped_once_the_build_is_over(ledger, status):
    submission = move(ledger, submit(ledger, hf_auth_token=TOKEN), status)
    assert ledger.submissions.access(submission).token is None


def test_only_a_keys_hash_is_stored(ledger, database_url):
    new = ledger.api_keys.create(ANN)
    assert ledger.api_keys.authenticate(new.key) == ANN
    assert new.id.encode() in stored(database_url)
    assert new.key[-32:].encode() not in stored(database_url)


def test_revoked_and_unknown_keys_are_refused(ledger):
    revoked, valid = ledger.api_keys.create(ANN), ledger.api_keys.create(ANN)
    ledger.api_keys.revoke(revoked.id)
    for key in (revoked.key, valid.key[:-1], ""):
        with pytest.raises(Unauthenticated):
            ledger.api_keys.authenticate(key)


def test_the_last_admin_key_cannot_be_revoked(ledger):
    first, last = ledger.api_keys.create(ADMIN), ledger.api_keys.create(ADMIN)
    ledger.api_keys.revoke(first.id)
    with pytest.raises(Conflict, match="last admin key"):
        ledger.api_keys.revoke(last.id)
    assert ledger.api_keys.authenticate(last.key) == ADMIN
