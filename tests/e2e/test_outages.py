"""The fault matrix's rows that need PostgreSQL and S3: outages, and no space left."""

import resource

import pytest

from tests.support.faults import FaultPlatform
from tests.support.platform import until

pytestmark = pytest.mark.cluster

BUCKET = "outages"
UPLOAD = "quantize: download, quantize, upload"


@pytest.fixture(scope="module")
def victim(tmp_path_factory, hub_server, postgres, minio):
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


def test_a_build_waits_out_s3_and_chat_goes_on(victim, minio):
    victim.pause_at(f"before {UPLOAD}")
    name = victim.submit_new()
    try:
        with victim.paused():
            minio.stop()
        until(lambda: "resumes in" in victim.log(name), seconds=300)  # Every retry is used up.
        assert victim.chat(victim.resident).status_code == 200
    finally:
        minio.start()
    victim.assert_recovers(name)
    victim.tear_down(name)
    victim.assert_gone(name)


def test_a_deployment_outlasts_the_database(victim, postgres):
    victim.pause_at("before deploy: stress check")
    name = victim.submit_new()
    try:
        with victim.paused() as run:
            postgres.stop()
        run.wait(timeout=300)
        refused = victim.chat(victim.resident)
        assert (refused.status_code, "ledger" in refused.text) == (503, True)
    finally:
        postgres.start()
    victim.assert_recovers(name)
    victim.tear_down(name)
    victim.assert_gone(name)


@pytest.mark.parametrize(("full", "cause"), [("disk", "no space left"), ("bucket", "its quota")])
def test_no_space_left_fails_at_once_and_leaves_nothing(victim, minio, full, cause):
    victim.pause_at(f"before {UPLOAD}")
    name = victim.submit_new()
    try:
        with victim.paused() as run:
            if full == "disk":
                run.rlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
            else:
                minio.set_quota(BUCKET, 1000)
        info = victim.settled(name)
    finally:
        minio.set_quota(BUCKET, 10**10)
    assert (info["status"], cause in info["failure"]["cause"]) == ("failed", True), info["failure"]
    assert victim.log(name).count(f"{UPLOAD} failed") == 1
    assert len({key.split("/")[1] for key in minio.leftovers(BUCKET)}) == 1  # the resident's
    assert list(victim.home.glob("building/*")) == []
    victim.tear_down(name)
    victim.assert_gone(name)
