"""What `reconcile` removes, and what it must not."""

import shutil
from contextlib import suppress

import pytest

from blocks.settings import Settings
from domain.errors import Cancelled, Conflict
from domain.lifecycle import Status
from domain.slots import Capacity, Occupant, Want
from flows import orphans
from flows.world import World
from tests.support.homes import home_with_a_submission
from tests.support.ledger import move, submit

STRAY = "0" * 24


@pytest.fixture(scope="module")
def pattern(tmp_path_factory, tiny):
    world, submission = home_with_a_submission(tmp_path_factory.mktemp("pattern"), tiny)
    world.ledger._database._engine.dispose()
    return world.settings.home, submission


@pytest.fixture
def world(pattern, tmp_path):
    return World.configured(Settings(home=shutil.copytree(pattern[0], tmp_path / "home")))


def sweep(world):
    return list(orphans.remove_orphans(world, lambda _: suppress(Cancelled)))


def leave(world, *paths):
    files = [world.settings.home / path for path in paths]
    for file in files:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text('{"pid": 1, "mark": "of a process long gone"}')
    return files


def test_what_nobody_claims_goes_and_all_else_stays(world, monkeypatch):
    monkeypatch.setattr(orphans, "PARTIAL_SECONDS", -1)
    [claimed] = world.store.stored()
    litter = leave(
        world,
        f"artifacts/artifact-{STRAY}/model.safetensors",
        "artifacts/checkpoint-reward-v1-20/state",
        f"building/{claimed}/model.safetensors",
        f"sources/source-{STRAY}/config.json",
        f"replicas/replica-{STRAY}.json",
        f"replicas/profile-{STRAY}.json",
        ".url.1234.partial",
    )
    foreign = leave(world, "artifacts/my-notes/todo", f"artifacts/artifact-{STRAY}0/model")
    with world.ledger.slots.use(
        Want(name=f"replica-{'1' * 24}", gpu_class="local", purpose="a replica"),
        Capacity(1),
        print,
        print,
    ):
        world.ledger.slots.mark(f"replica-{'1' * 24}", Occupant.AWAKE)

    assert sweep(world)
    assert [file for file in litter + foreign if file.exists()] == foreign
    assert world.ledger.slots.of("local") == ([], [])
    assert world.store.manifest(claimed)
    assert sweep(world) == []


def test_a_thing_is_left_while_somebody_holds_its_lock(world):
    [file] = leave(world, f"building/artifact-{STRAY}/model.safetensors")
    with world.ledger.locks.hold(f"artifact-{STRAY}", "a build"):
        assert (sweep(world), file.exists()) == ([], True)
    assert (sweep(world), file.exists()) == ([f"artifact-{STRAY}"], False)


def test_a_half_made_artifact_goes_only_when_no_deployment_waits_for_it(world):
    waiting, key = submit(world.ledger), f"artifact-{STRAY}"
    world.ledger.claims.claim(waiting, key)
    leave(world, f"artifacts/{key}/model.safetensors")
    [part] = leave(world, f"building/{key}/model.safetensors")
    assert (sweep(world), part.exists()) == ([], True)
    move(world.ledger, waiting, Status.FAILED)
    world.ledger.journal.drop_run(waiting.id, "teardown")
    assert sweep(world) == [key]


def test_a_teardown_that_gave_up_is_finished(world, pattern):
    move(world.ledger, pattern[1], Status.TORNDOWN)
    assert sweep(world) == []  # It is still the teardown's to do.
    world.ledger.journal.drop_run(pattern[1].id, "teardown")
    assert len(sweep(world)) == 2
    assert (world.store.stored(), world.ledger.claims.states()) == (set(), {})


def test_an_empty_ledger_condemns_nothing(tmp_path):
    world = World.configured(Settings(home=tmp_path))
    world.ledger.migrate()
    [file] = leave(world, f"artifacts/artifact-{STRAY}/model.safetensors")
    assert (sweep(world), file.exists()) == ([], True)


@pytest.mark.cluster
def test_uploads_are_aborted_but_never_in_another_installations_prefix(request, tmp_path, minio):
    def installation(name, **more):
        (tmp_path / name).mkdir()
        place = {"s3_bucket": "orphans", "s3_endpoint": minio.url, **more}
        world = World.configured(Settings(home=tmp_path / name, **place))
        world.ledger.migrate()
        submit(world.ledger)
        return world

    ours, theirs = installation("ours"), installation("theirs")
    ours.store.adopt(ours.installation)
    keys = [f"artifacts/{nested}artifact-{STRAY}/model" for nested in ("", "nested/")]
    *_, nested = [minio.s3.create_multipart_upload(Bucket="orphans", Key=key) for key in keys]
    # MinIO lists an upload in every bucket, so none may be left to other tests.
    place = {name: nested[name] for name in ("Bucket", "Key", "UploadId")}
    request.addfinalizer(lambda: minio.s3.abort_multipart_upload(**place))
    with pytest.raises(Conflict, match="another Paddock installation"):
        sweep(theirs)
    assert sorted(minio.leftovers("orphans")) == keys
    assert sweep(ours) == [f"artifact-{STRAY}"]
    assert minio.leftovers("orphans") == keys[1:]
