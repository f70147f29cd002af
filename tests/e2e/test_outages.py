"""The fault matrix's rows that need PostgreSQL and S3: outages, and no space left."""

import resource

import pytest

from tests.support.faults import FaultPlatform
from tests.support.platform import until

pytestmark = pytest.mark.cluster

BUCKET = "outages"
UPLOAD = "quantize: download, quantize, upload"


@pytest.fixture(scope="module")
def faulty(tmp_path_factory, hub_server, postgres, minio):
    settings = {
        "PADDOCK_DATABASE_URL": postgres.new_database(),
        "PADDOCK_S3_BUCKET": BUCKET,
        "PADDOCK_S3_ENDPOINT": minio.url,
    }
    folder = tmp_path_factory.mktemp("outages")
    with FaultPlatform(
        folder, hub_server, lambda: minio.leftovers(BUCKET), **settings
    ).running() as up:
        yield up


def test_a_build_survives_an_s3_outage_and_chats_still_work(faulty, minio):
    faulty.pause_at(f"before {UPLOAD}")
    name = faulty.submit_new()
    try:
        with faulty.paused():
            minio.stop()
        until(lambda: "resumes in" in faulty.log(name), seconds=300)  # Every retry is used up.
        assert faulty.chat(faulty.bystander).status_code == 200
    finally:
        minio.start()
    faulty.assert_recovers(name)
    faulty.tear_down(name)
    faulty.assert_gone(name)


def test_a_deployment_survives_a_database_outage(faulty, postgres):
    faulty.pause_at("before deploy: stress check")
    name = faulty.submit_new()
    try:
        with faulty.paused() as run:
            postgres.stop()
        run.wait(timeout=300)
        refused = faulty.chat(faulty.bystander)
        assert (refused.status_code, "ledger" in refused.text) == (503, True)
    finally:
        postgres.start()
    faulty.assert_recovers(name)
    faulty.tear_down(name)
    faulty.assert_gone(name)


@pytest.mark.parametrize(("full", "cause"), [("disk", "no space left"), ("bucket", "its quota")])
def test_no_space_left_fails_at_once_and_leaves_nothing(faulty, minio, full, cause):
    faulty.pause_at(f"before {UPLOAD}")
    name = faulty.submit_new()
    try:
        with faulty.paused() as run:
            if full == "disk":
                run.rlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
            else:
                minio.set_quota(BUCKET, 1000)
        info = faulty.settled(name)
    finally:
        minio.set_quota(BUCKET, 10**10)
    assert (info["status"], cause in info["failure"]["cause"]) == ("failed", True), info["failure"]
    assert faulty.log(name).count(f"{UPLOAD} failed") == 1
    assert len({key.split("/")[1] for key in minio.leftovers(BUCKET)}) == 1  # the bystander's
    assert list(faulty.home.glob("building/*")) == []
    faulty.tear_down(name)
    faulty.assert_gone(name)
