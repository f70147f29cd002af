import itertools
import json
import shutil
from concurrent.futures import ThreadPoolExecutor, wait
from types import SimpleNamespace
from uuid import uuid4

import pytest
from alembic import command, config
from cryptography.fernet import Fernet
from filelock import FileLock
from sqlalchemy import create_engine, select

from blocks.ledger.sql import schema
from blocks.ledger.sql.database import now
from blocks.settings import Settings
from domain.arena.battle import Battle
from domain.chat.conversation import Conversation
from domain.chat.formatter import Formatter
from domain.deployment.artifact import Manifest, ModelFacts
from domain.deployment.source import Source
from domain.errors import Conflict, InvalidInput, StorageError
from domain.review.review import Vote
from domain.submission.endpoint import EndpointSpec
from domain.submission.lifecycle import Status
from domain.submission.plan import Part, Plan
from domain.submission.submission import ADMIN, Developer
from paddock.local.launcher import LOCK_FILE
from services.backup.backup import back_up, restore
from services.backup.folder import MARKER
from services.context import Context
from tests.support.ledger import move, review_pair, stored_review, submit
from tests.support.platform import HELLO, PADDOCK, paddock

FACTS = ModelFacts(architecture="Llama", num_parameters=1000, context_length=None, s0_bytes=1000)
FILES = ("config.json", "model.safetensors")
CHECKPOINT = "checkpoint-reward-v2-10"


def store(context, key):
    for name in FILES:
        (file := context.settings.home / name).write_text(f"{name} of {key}")
        context.store.put(key, file)
        file.unlink()
    sizes = {name: len(f"{name} of {key}") for name in FILES}
    context.store.commit(key, Manifest(quantization="s0", source_key=key, facts=FACTS, files=sizes))


def stored_part(context, name, profile="s0"):
    source = Source(repo=name, revision="1", key=f"source-{name}", files=FILES)
    part = Part(source=source, facts=FACTS, quantization=profile)
    store(context, part.artifact)
    return part


def planned(context, name, *statuses):
    submission = submit(context.ledger, model_repo=f"o/{name}", hf_auth_token="hf_secret")
    formats = {"formatter": Formatter(), "reward_formatter": Formatter()}
    gpu_class = list(context.slots)[-1]
    plan = Plan(model=stored_part(context, name), ranker=None, gpu_class=gpu_class, **formats)
    context.ledger.submissions.update(submission.id, plan=plan)
    for key in (plan.model.artifact, plan.replica.key):
        context.ledger.claims.claim(submission, key)
        context.ledger.claims.mark_ready(key)
    move(context.ledger, submission, *statuses)
    return context.ledger.submissions.get(submission.id)


def vote(context):
    names = dict.fromkeys(("developer_uid", "voter", "conversation_id", "reply_a", "reply_b"), "x")
    battle = Battle(
        id=uuid4().hex, timestamp=now(), conversation=Conversation(**HELLO), a="a", b="b", **names
    )
    context.ledger.arena.open(battle)
    context.ledger.arena.vote(battle.id, "x", "a")


def installation(settings):
    settings.home.mkdir()
    context = Context.configured(settings)
    ledger = context.ledger
    ledger.migrate()
    deployed, pending = planned(context, "live", Status.DEPLOYED), planned(context, "new")
    ledger.aliases.point("production", deployed, ADMIN)
    ledger.rankers.create([], "base", "ann")
    ranker = stored_part(context, "trained", "ranker")
    ledger.rankers.update(1, outcome="completed", part=ranker, promoted=True)
    ledger.rankers.create([], "base", "ann")
    store(context, CHECKPOINT)
    ledger.rankers.update(2, checkpoint=CHECKPOINT)
    vote(context)
    review = stored_review(ledger, [review_pair("x")])
    ledger.reviews.vote(review.id, Vote(1, "ann", "a", now()))
    key = ledger.api_keys.create(Developer(uid="ada")).key
    return SimpleNamespace(
        context=context, settings=settings, deployed=deployed, pending=pending, key=key
    )


def rows(context):
    with context.ledger._database.read() as db:
        tables = schema.metadata.tables
        return {name: sorted(db.execute(select(t)), key=str) for name, t in tables.items()}


def artifacts(context):
    found = {}
    for key in context.store.stored():
        with context.store.local(context.store.uri(key), quiet) as folder:
            found[key] = [(folder / name).read_text() for name in context.store.manifest(key).files]
    return found


def files(folder):
    return {p: p.is_file() and (p.read_bytes(), p.stat().st_mtime_ns) for p in folder.rglob("*")}


def quiet(line):
    pass


def cli(settings, *args, **options):
    return paddock(*args, home=settings.home, **options, **settings.as_environment())


def refusal(done):
    assert (done.returncode, done.stdout, "Traceback" in done.stderr) == (1, "", False)
    return done.stderr


@pytest.fixture
def one_machine(tmp_path):
    return lambda name, **fields: Settings(home=tmp_path / name, **fields)


@pytest.fixture
def cluster(one_machine, postgres, minio):
    key = Fernet.generate_key().decode()
    return lambda name, **fields: one_machine(
        name,
        namespace="paddock",
        image="paddock",
        database_url=postgres.new_database(),
        s3_bucket=f"backup-{uuid4().hex}",
        s3_endpoint=minio.url,
        **{"encryption_key": key} | fields,
    )


@pytest.fixture(params=["one_machine", pytest.param("cluster", marks=pytest.mark.cluster)])
def place(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "back up?"


@pytest.fixture
def old(one_machine):
    return installation(one_machine("old"))


@pytest.fixture
def fresh(one_machine):
    (settings := one_machine("new")).home.mkdir()
    return settings


def test_a_backup_taken_under_votes_restores_one_moment_whole(place, folder):
    old, target = installation(place("old")), place("new")
    before, finished = rows(old.context), artifacts(old.context)
    (half := old.settings.home / "half").write_text("of a build")
    old.context.store.put("artifact-unfinished", half)
    with ThreadPoolExecutor() as pool, FileLock(old.settings.home / LOCK_FILE):
        backup = pool.submit(cli, old.settings, "backup", folder)
        while wait([backup], timeout=0.005).not_done:
            vote(old.context)
    assert "2 submission(s) and 4 artifact(s)" in backup.result().stdout, backup.result().stderr
    assert {p.name for p in folder.iterdir()} == {
        "artifacts",
        "encryption.key",
        "ledger.db",
        MARKER,
    }
    assert [p.stat().st_mode & 0o777 for p in (folder, folder / "encryption.key")] == [0o700, 0o600]

    kept = files(folder)
    done = cli(target, "restore", folder)
    assert (done.returncode, files(folder)) == (0, kept), done.stderr
    new = Context.configured(target)
    after, growing = rows(new), {"votes": [], "battles": []}
    assert after | growing == before | growing
    votes = sorted(after["votes"])
    assert len(votes) > 1 and votes == sorted(rows(old.context)["votes"])[: len(votes)]
    assert len(after["battles"]) - len(votes) in (0, 1)
    assert artifacts(new) == finished
    assert new.ledger.api_keys.authenticate(old.key).uid == "ada"
    assert new.ledger.submissions.access(old.pending).token.get_secret_value() == "hf_secret"
    assert new.ledger.arena.pseudonym("ann") == old.context.ledger.arena.pseudonym("ann")
    vote(new)
    with pytest.raises(Conflict, match="holds submissions or votes already"):
        restore(target, folder, quiet)


@pytest.mark.cluster
def test_plans_move_to_classes_that_the_target_has(cluster, fresh, folder, tmp_path):
    old = installation(cluster("old"))
    name, runs = old.deployed.id, old.context.ledger.runs
    runs.of_submission(name, "profile@l40s").begin("a-run")
    back_up(old.settings, folder, quiet)

    def restored(target, backup):
        target.home.mkdir(exist_ok=True)
        restore(target, backup, quiet)
        new = Context.configured(target)
        plans = [each.plan for each in new.ledger.submissions.visible_to(ADMIN)]
        assert new.ledger.claims.claimants(plans[1].replica.key) == [name]
        assert new.ledger.claims.resource(old.deployed.plan.replica.key) is None
        assert "profile@l40s" not in [run.flow for _, run in new.ledger.runs.open_runs()]
        assert artifacts(new) == artifacts(old.context)
        return [plan.gpu_class for plan in plans]

    assert restored(fresh, folder) == ["local", "local"]
    back_up(fresh, tmp_path / "second", quiet)
    small = {"h100": {"name": "H100", "memory_gb": 1e-9}}
    with pytest.raises(Conflict, match="fits no GPU class"):
        restored(cluster("small", gpu_classes=small), tmp_path / "second")
    assert restored(cluster("again"), tmp_path / "second") == ["l40s", "l40s"]


def test_what_is_built_or_removed_meanwhile_does_not_break_a_backup(old, fresh, folder):
    context, late = old.context, {}

    def meddle(line):
        if line == "copying the ledger":
            late.update(
                {name: planned(context, name, Status.DEPLOYED) for name in ("kept", "gone")}
            )
        elif late and line == f"copying {late['gone'].plan.model.artifact}/{FILES[1]}":
            context.store.remove(late["gone"].plan.model.artifact)
        elif line == f"copying {CHECKPOINT}/{FILES[1]}":
            context.store.remove(CHECKPOINT)

    assert back_up(old.settings, folder, meddle).incomplete == ["o-gone_v1"]
    done = cli(fresh, "restore", folder)
    assert (done.returncode, "lacks the model or ranker of o-gone_v1" in done.stderr) == (0, True)
    new = Context.configured(fresh)
    assert artifacts(new) == artifacts(context)
    assert new.ledger.rankers.get(2).checkpoint is None


def test_an_artifact_that_goes_halfway_is_left_out_but_a_damaged_one_is_an_error(place, folder):
    old = installation(place("old"))
    context = old.context
    first = min(context.store.stored())

    def tear_down(line):
        if FILES[1] in line and context.store.manifest(first):
            context.store.remove(first)

    assert back_up(old.settings, folder, tear_down).artifacts == 3
    assert not (folder / "artifacts" / first).exists()
    shutil.rmtree(folder)

    if context.on_cluster:
        with context.store._s3() as s3:
            s3.delete_object(Bucket=context.store.bucket, Key=f"artifacts/{CHECKPOINT}/{FILES[1]}")
    else:
        (context.store.root / CHECKPOINT / FILES[1]).unlink()
    with pytest.raises(StorageError, match="No backup was made"):
        back_up(old.settings, folder, quiet)
    assert not folder.exists()


def test_artifacts_on_the_same_disk_are_linked(old, folder):
    back_up(old.settings, folder, quiet)
    path = f"artifacts/{CHECKPOINT}/{FILES[1]}"
    assert (folder / path).samefile(old.settings.home / path)


def test_a_disk_without_room_leaves_nothing(old, folder):
    folder.mkdir()
    capped = ("-c", 'ulimit -f 64; exec "$@"', "bash", PADDOCK, "backup", folder)
    said = refusal(cli(old.settings, *capped, executable="bash"))
    assert "No backup was made." in said and "its disk has room" in said
    assert list(folder.iterdir()) == []


def test_a_backup_needs_an_empty_folder_and_a_current_ledger_with_its_key(old, fresh, folder):
    with pytest.raises(InvalidInput, match="no ledger to back up"):
        back_up(fresh, folder, quiet)
    home = old.settings.home
    for taken in (home, home / "ledger.db"):
        with pytest.raises(Conflict, match="not an empty folder"):
            back_up(old.settings, taken, quiet)
    with old.context.ledger._database.write() as db:
        db.exec_driver_sql("UPDATE alembic_version SET version_num = '0005'")
    with pytest.raises(Conflict, match="has version 0005"):
        back_up(old.settings, folder, quiet)
    (home / "encryption.key").unlink()
    with pytest.raises(InvalidInput, match=r"holds no encryption\.key"):
        back_up(old.settings, folder, quiet)
    assert not folder.exists() and not any(fresh.home.iterdir())


def test_only_a_whole_backup_of_a_known_version_is_restored(old, fresh, folder):
    def refused(kind, words):
        with pytest.raises(kind, match=words):
            restore(fresh, folder, quiet)

    refused(InvalidInput, "not a folder")
    back_up(old.settings, folder, quiet)
    (folder / "artifacts" / CHECKPOINT / FILES[1]).unlink()
    refused(StorageError, f"damaged.*{CHECKPOINT}")
    (folder / MARKER).write_text('{"format_version": 2}')
    refused(StorageError, "Upgrade Paddock")
    (folder / MARKER).write_text("{")
    refused(InvalidInput, "not a finished backup")
    (folder / MARKER).unlink()
    refused(InvalidInput, "not a finished backup")
    assert not any(fresh.home.iterdir())


def test_a_restore_refuses_a_running_platform_and_another_key(old, one_machine, fresh, folder):
    back_up(old.settings, folder, quiet)
    kept = files(folder)
    with FileLock(fresh.home / LOCK_FILE):
        assert "Stop it first" in refusal(cli(fresh, "restore", folder))
    assert "is inside the backup" in refusal(cli(one_machine(folder), "restore", folder))
    assert files(folder) == kept

    other = one_machine("new", encryption_key=Fernet.generate_key().decode())
    used = Context.configured(fresh)
    for target in (other, fresh):
        with pytest.raises(Conflict, match=r"Set encryption_key to .*/encryption\.key"):
            restore(target, folder, quiet)
    assert used.store.stored() == set()


def test_an_interrupted_restore_is_run_again(old, fresh, folder):
    back_up(old.settings, folder, quiet)
    for steps in (3, 6):
        lines = itertools.count()

        def interrupt(line, steps=steps, lines=lines):
            if next(lines) == steps:
                raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            restore(fresh, folder, interrupt)
        Context.configured(fresh).ledger.require_empty()
    (leftover := fresh.home / ".restoring-killed").mkdir()
    restore(fresh, folder, quiet)
    new = Context.configured(fresh)
    assert (rows(new), artifacts(new)) == (rows(old.context), artifacts(old.context))
    assert not leftover.exists()


def test_an_older_backup_is_migrated_in_a_copy(old, fresh, folder):
    back_up(old.settings, folder, quiet)
    file = fresh.home / "older.db"
    settings = config.Config()
    settings.set_main_option("script_location", "blocks.ledger:migrations")
    with (engine := create_engine(f"sqlite:///{file}")).begin() as db:
        settings.attributes["connection"] = db
        command.upgrade(settings, "0005")
        db.execute(schema.arena.imports.insert().values(fingerprint="mark", timestamp=now()))
    engine.dispose()
    file.replace(folder / "ledger.db")
    marker = json.loads((folder / MARKER).read_text())
    marker["files"]["ledger.db"] = (folder / "ledger.db").stat().st_size
    (folder / MARKER).write_text(json.dumps(marker))

    kept = files(folder)
    restore(fresh, folder, quiet)
    assert (len(rows(Context.configured(fresh))["imports"]), files(folder)) == (1, kept)


def test_an_endpoint_keeps_its_key_through_a_backup(one_machine, tmp_path):
    old = installation(one_machine("old"))
    spec = EndpointSpec(url="http://host/v1?v=1", model="prod", api_key="sk-0123456789")
    endpoint = old.context.ledger.submissions.create(spec, ADMIN)
    move(old.context.ledger, endpoint, Status.DEPLOYED)
    assert back_up(old.settings, tmp_path / "backup", quiet).incomplete == []
    assert b"sk-0123456789" not in (tmp_path / "backup/ledger.db").read_bytes()

    new = one_machine("new")
    new.home.mkdir()
    restore(new, tmp_path / "backup", quiet)
    assert Context.configured(new).ledger.submissions.address(endpoint) == spec.address
