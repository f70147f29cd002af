"""One contract for both stores, and then what only S3 can do wrong."""

import os
import secrets
from pathlib import Path

import pytest
from botocore.exceptions import ClientError

from blocks import s3
from blocks.s3 import S3Store
from blocks.s3.errors import explaining
from blocks.store import FolderStore
from domain.deployment.artifact import MANIFEST, Manifest, ModelFacts
from domain.errors import StorageError, Unavailable

FACTS = ModelFacts(architecture="LlamaForCausalLM", num_parameters=7, context_length=2048)
WHOLE = Manifest(quantization="s0", source_key="source-1", facts=FACTS, files={"shard": 7})


@pytest.fixture
def bucket(minio, tmp_path):
    return S3Store(bucket=f"b-{secrets.token_hex(4)}", endpoint=minio.url, cache=tmp_path / "cache")


@pytest.fixture(params=["folder", pytest.param("s3", marks=pytest.mark.cluster)])
def store(request, tmp_path):
    if request.param == "s3":
        return request.getfixturevalue("bucket")
    return FolderStore(root=tmp_path / "store")


@pytest.fixture
def shard(tmp_path):
    (tmp_path / "shard").write_text("weights")
    return tmp_path / "shard"


def save(store, key, file):
    store.put(key, file)
    store.commit(key, WHOLE.model_copy(update={"files": {file.name: file.stat().st_size}}))


def read(store, key):
    with store.local(store.uri(key), print) as folder:
        return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != MANIFEST}


def test_an_artifact_exists_only_once_its_manifest_does(store, shard):
    assert (store.manifest("m-v1"), store.stored()) == (None, set())
    store.put("m-v1", shard)
    assert (store.manifest("m-v1"), store.stored()) == (None, {"m-v1"})
    store.commit("m-v1", WHOLE)
    assert store.manifest("m-v1").model_copy(update={"sha256": {}}) == WHOLE


def test_a_repeated_upload_leaves_one_file_that_outlasts_its_source(store, shard):
    store.put("m-v1", shard)
    save(store, "m-v1", shard)
    shard.unlink()
    assert read(store, "m-v1") == {"shard": b"weights"}


def test_the_weights_of_an_interrupted_build_are_recovered_on_another_machine(store, shard):
    for name in ("part.safetensors", "config.json"):
        store.put("m-v1", shard := shard.rename(shard.with_name(name)))
    for key in ("m-v1", "m-v2"):
        store.recover(key, shard.parent / "new", print)
    assert {p.name: p.read_text() for p in shard.parent.glob("new/*")} == {
        "part.safetensors": "weights"
    }


def test_a_file_of_several_parts_comes_back_whole(store, shard):
    shard.write_bytes(os.urandom(2 * s3.PART_BYTES + 5))
    save(store, "m-v1", shard)
    assert read(store, "m-v1") == {"shard": shard.read_bytes()}


def test_deleting_m_v1_even_twice_leaves_m_v10_and_no_copy(store, shard, tmp_path):
    store.remove("m-v1")
    for key in ("m-v1", "m-v10"):
        save(store, key, shard)
        read(store, key)
    store.remove("m-v1")
    store.remove("m-v1")
    assert (store.stored(), list(tmp_path.rglob("m-v1"))) == ({"m-v10"}, [])
    assert read(store, "m-v10") == {"shard": b"weights"}


def test_a_manifest_from_a_newer_paddock_is_refused(store, tmp_path):
    (tmp_path / MANIFEST).write_text('{"format_version": 99}')
    store.put("m-v1", tmp_path / MANIFEST)
    with pytest.raises(StorageError, match="Upgrade Paddock"):
        store.manifest("m-v1")


@pytest.mark.cluster
class TestS3:
    def test_a_quota_is_a_lasting_cause_that_names_the_bucket(self, bucket, minio, shard):
        bucket.prepare()
        minio.set_quota(bucket.bucket, 1000)
        shard.write_bytes(bytes(2 * s3.PART_BYTES))
        with pytest.raises(StorageError, match=f"bucket {bucket.bucket} has reached its quota"):
            bucket.put("m-v1", shard)
        assert minio.leftovers(bucket.bucket) == []

    @pytest.mark.parametrize("finish", [S3Store.remove, lambda s, key: s.commit(key, WHOLE)])
    def test_the_upload_of_a_killed_run_is_aborted(self, bucket, minio, shard, finish):
        bucket.put("m-v1", shard)
        for key in ("m-v1", "m-v10"):
            minio.s3.create_multipart_upload(Bucket=bucket.bucket, Key=f"artifacts/{key}/half")
        assert bucket.stored() == {"m-v1", "m-v10"}
        finish(bucket, "m-v1")
        assert [k for k in minio.leftovers(bucket.bucket) if "half" in k] == [
            "artifacts/m-v10/half"
        ]
        bucket.remove("m-v10")  # MinIO would list its upload in every bucket.

    def test_no_manifest_is_written_over_a_missing_file(self, bucket, shard):
        bucket.put("m-v1", shard)
        with pytest.raises(StorageError, match="does not hold other"):
            bucket.commit("m-v1", WHOLE.model_copy(update={"files": {"shard": 7, "other": 1}}))
        assert bucket.manifest("m-v1") is None

    def test_a_changed_file_is_not_let_into_the_cache(self, bucket, minio, shard):
        save(bucket, "m-v1", shard)
        minio.s3.put_object(Bucket=bucket.bucket, Key="artifacts/m-v1/shard", Body=b"wEights")
        with pytest.raises(Unavailable, match="shard does not match its checksum"):
            read(bucket, "m-v1")
        assert list(bucket.cache.iterdir()) == []

    @pytest.mark.parametrize("setting", ["when_supported", "when_required"])
    def test_checksums_are_sent_unless_the_setting_says_otherwise(self, bucket, shard, setting):
        store, sent = bucket.model_copy(update={"checksums": setting}), []
        events = s3._client(store.endpoint, store.region, setting).meta.events
        events.register(
            "before-send.s3.PutObject", lambda request, **_: sent.append(request.headers)
        )
        save(store, "m-v1", shard)
        assert ["x-amz-checksum-crc32" in headers for headers in sent] == [
            setting == "when_supported"
        ] * 2

    def test_wrong_keys_are_a_lasting_cause(self, bucket, shard, monkeypatch):
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong-secret")
        monkeypatch.setattr(s3, "_client", s3._client.__wrapped__)
        with pytest.raises(StorageError, match="AWS_SECRET_ACCESS_KEY") as raised:
            bucket.put("m-v1", shard)
        assert "wrong-secret" not in str(raised.value)


def test_a_server_that_is_down_is_a_passing_cause(tmp_path):
    from tests.support.servers import free_port

    store = S3Store(bucket="b-1", endpoint=f"http://127.0.0.1:{free_port()}", cache=Path(tmp_path))
    with pytest.raises(Unavailable, match="bucket b-1 cannot be reached"):
        store.manifest("m-v1")


@pytest.mark.parametrize(
    ("status", "code", "kind", "words"),
    [
        (403, "QuotaExceeded", StorageError, "quota"),
        (507, "XMinioStorageFull", StorageError, "quota"),
        (501, "NotImplemented", StorageError, "when_required"),
        (400, "XAmzContentSHA256Mismatch", StorageError, "when_required"),
        (403, "AccessDenied", StorageError, "rights"),
        (503, "SlowDown", Unavailable, "503"),
        (400, "RequestTimeout", Unavailable, "400"),
    ],
)
def test_other_servers_answers_are_sorted(status, code, kind, words):
    answer = {"Error": {"Code": code}, "ResponseMetadata": {"HTTPStatusCode": status}}
    with pytest.raises(kind, match=words), explaining("b-1"):
        raise ClientError(answer, "PutObject")
