import pytest
from sqlalchemy import select

from blocks.ledger.sql import schema
from blocks.settings import Settings
from domain.errors import Conflict
from domain.formats.votes.file import read_votes
from services.backup.home_import import import_home
from services.context import Context
from tests.support.homes import home_with_a_submission
from tests.support.ledger import submit

pytestmark = pytest.mark.cluster


def rows(context):
    with context.ledger._database.read() as db:
        return {
            name: sorted(db.execute(select(t)), key=str)
            for name, t in schema.metadata.tables.items()
        }


def test_every_row_and_artifact_arrives_once_and_the_ledger_goes_on(
    tmp_path, tiny, postgres, minio
):
    old, submission = home_with_a_submission(home := tmp_path / "old", tiny)
    votes = "winner,loser\n" + "".join(f"m{n % 7},{submission.id}\n" for n in range(12_000))
    old.ledger.imports.add(read_votes(votes.encode(), "votes", None))
    places = {
        "database_url": postgres.new_database(),
        "s3_bucket": "moved",
        "s3_endpoint": minio.url,
    }
    with pytest.raises(Conflict, match="another key"):
        import_home(home, Context.configured(Settings(home=tmp_path, **places)), print)

    new = Context.configured(
        Settings(home=tmp_path, encryption_key=old.ledger.encryption_key, **places)
    )
    assert import_home(home, new, print) == 1
    assert rows(new) == rows(old)
    key = submission.plan.model.artifact
    assert new.store.manifest(key).files == old.store.manifest(key).files
    assert submit(new.ledger, model_repo="old/model").id == "old-model_v2"
    with pytest.raises(Conflict, match="holds submissions or votes already"):
        import_home(home, new, print)

    submit(old.ledger)
    with pytest.raises(Conflict, match="o-m_v1 has an unfinished deploy run"):
        import_home(home, new, print)
