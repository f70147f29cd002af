"""Contract tests for both stores, then failures that only S3 can have."""

import os
import secrets
from types import SimpleNamespace

import pytest
from botocore.exceptions import ClientError

from blocks import s3
from blocks.s3 import S3Store
from blocks.s3.errors import translate_errors
from blocks.store import FolderStore
from domain.deployment.artifact import MANIFEST, Manifest, ModelFacts
from domain.errors import StorageError, Unavailable

FACTS = ModelFacts(architecture="LlamaForCausalLM", num_parameters=7, context_length=2048)
COMPLETE = Manifest(quantization="s0", source_key="source-1", facts=FACTS, files={"shard": 7})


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
    store.commit(key, COMPLETE.model_copy(update={"files": {file.name: file.stat().st_size}}))


def read(store, key):
    with store.local(store.uri(key), print) as folder:
        return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != MANIFEST}


def test_an_artifact_exists_only_once_its_manifest_does(store, shard):
    assert (store.manifest("m-v1"), store.stored()) == (None, set())
    store.put("m-v1", shard)
    assert (store.manifest("m-v1"), store.stored()) == (None, {"m-v1"})
    store.commit("m-v1", COMPLETE)
    assert store.manifest("m-v1").model_copy(update={"sha256": {}}) == COMPLETE


def test_a_repeated_upload_leaves_one_file_that_outlasts_its_source(store, shard):
    store.put("m-v1", shard)
    save(store, "m-v1", shard)
    shard.unlink()
    assert read(store, "m-v1") == {"shard": b"weights"}


def test_a_file_is_streamed_in_chunks(store, shard):
    shard.write_bytes(secrets.token_bytes(3_000_000))
    save(store, "m-v1", shard)
    chunks = list(store.read("m-v1", "shard"))
    assert (len(chunks) > 1, b"".join(chunks)) == (True, shard.read_bytes())


def test_the_weights_of_an_interrupted_build_are_recovered_on_another_machine(store, shard):
    for name in ("part.safetensors", "config.json"):
        shard = shard.rename(shard.with_name(name))
        store.put("m-v1", shard)
    for key in ("m-v1", "m-v2"):
        store.recover(key, shard.parent / "new", print)
    recovered = {path.name: path.read_text() for path in shard.parent.glob("new/*")}
    assert recovered == {"part.safetensors": "weights"}


def test_a_multipart_file_round_trips(store, shard):
    shard.write_bytes(os.urandom(2 * s3.PART_BYTES + 5))
    save(store, "m-v1", shard)
    assert read(store, "m-v1") == {"shard": shard.read_bytes()}


def test_removal_is_idempotent_clears_the_cache_and_keeps_similar_keys(store, shard, tmp_path):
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
    def test_a_full_quota_is_a_permanent_error_that_names_the_bucket(self, bucket, minio, shard):
        bucket.prepare()
        minio.set_quota(bucket.bucket, 1000)
        shard.write_bytes(bytes(2 * s3.PART_BYTES))
        with pytest.raises(StorageError, match=f"bucket {bucket.bucket} has reached its quota"):
            bucket.put("m-v1", shard)
        assert minio.leftovers(bucket.bucket) == []

    @pytest.mark.parametrize("finish", [S3Store.remove, lambda s, key: s.commit(key, COMPLETE)])
    def test_the_upload_of_a_killed_run_is_aborted(self, bucket, minio, shard, finish):
        bucket.put("m-v1", shard)
        for key in ("m-v1", "m-v10"):
            minio.s3.create_multipart_upload(Bucket=bucket.bucket, Key=f"artifacts/{key}/half")
        assert bucket.stored() == {"m-v1", "m-v10"}
        finish(bucket, "m-v1")
        uploads = [key for key in minio.leftovers(bucket.bucket) if "half" in key]
        assert uploads == ["artifacts/m-v10/half"]
        bucket.remove("m-v10")  # MinIO would list its upload in every bucket.

    def test_no_manifest_is_written_if_a_file_is_missing(self, bucket, shard):
        bucket.put("m-v1", shard)
        with pytest.raises(StorageError, match="does not hold other"):
            bucket.commit("m-v1", COMPLETE.model_copy(update={"files": {"shard": 7, "other": 1}}))
        assert bucket.manifest("m-v1") is None

    def test_a_corrupted_file_is_not_cached(self, bucket, minio, shard):
        save(bucket, "m-v1", shard)
        minio.s3.put_object(Bucket=bucket.bucket, Key="artifacts/m-v1/shard", Body=b"wEights")
        with pytest.raises(Unavailable, match="shard does not match its checksum"):
            read(bucket, "m-v1")
        assert list(bucket.cache.iterdir()) == []

    @pytest.mark.parametrize("setting", ["when_supported", "when_required"])
    def test_checksums_are_sent_unless_the_setting_says_otherwise(self, bucket, shard, setting):
        store = bucket.model_copy(update={"checksums": setting})
        sent = []
        events = s3._client(store.endpoint, store.region, setting).meta.events
        events.register(
            "before-send.s3.PutObject", lambda request, **_: sent.append(request.headers)
        )
        save(store, "m-v1", shard)
        expected = setting == "when_supported"
        assert ["x-amz-checksum-crc32" in headers for headers in sent] == [expected, expected]

    def test_wrong_keys_are_a_permanent_error(self, bucket, shard, monkeypatch):
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong-secret")
        monkeypatch.setattr(s3, "_client", s3._client.__wrapped__)
        with pytest.raises(StorageError, match="AWS_SECRET_ACCESS_KEY") as raised:
            bucket.put("m-v1", shard)
        assert "wrong-secret" not in str(raised.value)


def test_a_server_that_is_down_is_a_transient_error(tmp_path, monkeypatch):
    from tests.support.servers import free_port

    monkeypatch.setattr("botocore.endpoint.time", SimpleNamespace(sleep=lambda _: None))
    store = S3Store(bucket="b-1", endpoint=f"http://127.0.0.1:{free_port()}", cache=tmp_path)
    with pytest.raises(Unavailable, match="bucket b-1 cannot be reached"):
        store.manifest("m-v1")


@pytest.mark.parametrize(
    ("status", "code", "kind", "words"),
    [
        (403, "QuotaExceeded", StorageError, "quota"),
        (507, "XMinioStorageFull", StorageError, "quota"),
        (501, "NotImplemented", StorageError, "when_required"),
        (400, "XAmzContentSHA256Mismatch", StorageError, "when_required"),
        (403, "AccessDenied", StorageError, "permissions"),
        (503, "SlowDown", Unavailable, "503"),
        (400, "RequestTimeout", Unavailable, "400"),
    ],
)
def test_errors_of_other_s3_servers_are_classified(status, code, kind, words):
    answer = {"Error": {"Code": code}, "ResponseMetadata": {"HTTPStatusCode": status}}
    with pytest.raises(kind, match=words), translate_errors("b-1"):
        raise ClientError(answer, "PutObject")
