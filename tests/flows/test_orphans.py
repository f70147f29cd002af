"""What `reconcile` removes, and what it must not."""

import shutil

import pytest

from blocks.settings import Settings
from domain.deployment.gpu_slots import Capacity, Occupant, SlotRequest
from domain.errors import Conflict
from domain.submission.lifecycle import Status
from flows.support import orphans
from services.context import Context
from tests.support.homes import home_with_a_submission
from tests.support.ledger import move, submit

STRAY = "0" * 24


@pytest.fixture(scope="module")
def template(tmp_path_factory, tiny):
    context, submission = home_with_a_submission(tmp_path_factory.mktemp("template"), tiny)
    context.ledger._database._engine.dispose()
    return context.settings.home, submission


@pytest.fixture
def context(template, tmp_path):
    return Context.configured(Settings(home=shutil.copytree(template[0], tmp_path / "home")))


def sweep(context):
    removed = [key for key in orphans.find_orphans(context) if orphans.remove_orphan(context, key)]
    return removed + orphans.remove_partial_files(context.settings.home)


def leave(context, *paths):
    files = [context.settings.home / path for path in paths]
    for file in files:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text('{"pid": 1, "mark": "of a process long gone"}')
    return files


def test_only_unclaimed_resources_are_removed(context, monkeypatch):
    monkeypatch.setattr(orphans, "PARTIAL_SECONDS", -1)
    [claimed] = context.store.stored()
    orphaned = leave(
        context,
        f"artifacts/artifact-{STRAY}/model.safetensors",
        "artifacts/checkpoint-reward-v1-20/state",
        f"building/{claimed}/model.safetensors",
        f"sources/source-{STRAY}/config.json",
        f"replicas/replica-{STRAY}.json",
        f"replicas/profile-{STRAY}.json",
        ".url.1234.partial",
    )
    foreign = leave(context, "artifacts/my-notes/todo", f"artifacts/artifact-{STRAY}0/model")
    with context.ledger.slots.use(
        SlotRequest(name=f"replica-{'1' * 24}", gpu_class="local", purpose="a replica"),
        Capacity(1),
        print,
        print,
    ):
        context.ledger.slots.mark(f"replica-{'1' * 24}", Occupant.AWAKE)

    assert sweep(context)
    assert [file for file in orphaned + foreign if file.exists()] == foreign
    assert context.ledger.slots.of("local") == ([], [])
    assert context.store.manifest(claimed)
    assert sweep(context) == []


def test_a_locked_resource_is_not_removed(context):
    [file] = leave(context, f"building/artifact-{STRAY}/model.safetensors")
    with context.ledger.locks.hold(f"artifact-{STRAY}", "a build"):
        assert (sweep(context), file.exists()) == ([], True)
    assert (sweep(context), file.exists()) == ([f"artifact-{STRAY}"], False)


def test_a_partial_artifact_is_removed_only_when_no_deployment_waits_for_it(context):
    waiting, key = submit(context.ledger), f"artifact-{STRAY}"
    context.ledger.claims.claim(waiting, key)
    leave(context, f"artifacts/{key}/model.safetensors")
    [part] = leave(context, f"building/{key}/model.safetensors")
    assert (sweep(context), part.exists()) == ([], True)
    move(context.ledger, waiting, Status.FAILED)
    context.ledger.runs.of_submission(waiting.id, "teardown").cancel_queued()
    assert sweep(context) == [key]


def test_the_leftovers_of_a_cancelled_teardown_are_removed(context, template):
    move(context.ledger, template[1], Status.TORNDOWN)
    assert sweep(context) == []  # The queued teardown run will remove them.
    context.ledger.runs.of_submission(template[1].id, "teardown").cancel_queued()
    assert len(sweep(context)) == 2
    assert (context.store.stored(), context.ledger.claims.states()) == (set(), {})


def test_nothing_is_removed_while_the_ledger_is_empty(tmp_path):
    context = Context.configured(Settings(home=tmp_path))
    context.ledger.migrate()
    [file] = leave(context, f"artifacts/artifact-{STRAY}/model.safetensors")
    assert (sweep(context), file.exists()) == ([], True)


@pytest.mark.cluster
def test_uploads_are_aborted_but_never_in_another_installations_prefix(request, tmp_path, minio):
    def installation(name, **more):
        (tmp_path / name).mkdir()
        place = {"s3_bucket": "orphans", "s3_endpoint": minio.url, **more}
        context = Context.configured(Settings(home=tmp_path / name, **place))
        context.ledger.migrate()
        submit(context.ledger)
        return context

    ours, theirs = installation("ours"), installation("theirs")
    ours.store.mark_owner(ours.installation)
    keys = [f"artifacts/{nested}artifact-{STRAY}/model" for nested in ("", "nested/")]
    *_, nested = [minio.s3.create_multipart_upload(Bucket="orphans", Key=key) for key in keys]
    # MinIO lists an upload in all buckets, so abort this one before other tests see it.
    place = {name: nested[name] for name in ("Bucket", "Key", "UploadId")}
    request.addfinalizer(lambda: minio.s3.abort_multipart_upload(**place))
    with pytest.raises(Conflict, match="another Paddock installation"):
        sweep(theirs)
    assert sorted(minio.leftovers("orphans")) == keys
    assert sweep(ours) == [f"artifact-{STRAY}"]
    assert minio.leftovers("orphans") == keys[1:]
