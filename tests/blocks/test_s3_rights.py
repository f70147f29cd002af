"""The policy in the operator's guide, enforced by MinIO."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import boto3
import pytest

from blocks import s3
from domain.errors import StorageError
from tests.support.homes import store_model

pytestmark = pytest.mark.cluster

ROOT = Path(__file__).parents[2]
BUCKET = "rights"


@pytest.fixture
def allow(minio, monkeypatch):
    """Switches to temporary keys with the guide's policy, or with only some of its actions."""
    minio.s3.create_bucket(Bucket=BUCKET)
    sts = boto3.Session().client("sts", "us-east-1", endpoint_url=minio.url)
    [text] = re.findall(r"```json\n(.*?)```", (ROOT / "docs/cluster.md").read_text(), re.DOTALL)

    def switch(*only):
        policy = json.loads(text.replace("BUCKET", BUCKET))
        for statement in policy["Statement"]:
            statement["Action"] = [each for each in statement["Action"] if each in only or not only]
        role = {"RoleArn": "arn:minio:iam:::role/unused", "RoleSessionName": "paddock"}
        keys = sts.assume_role(**role, Policy=json.dumps(policy))["Credentials"]
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", keys["AccessKeyId"])
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", keys["SecretAccessKey"])
        monkeypatch.setenv("AWS_SESSION_TOKEN", keys["SessionToken"])
        s3._client.cache_clear()

    yield switch
    s3._client.cache_clear()


def test_the_guides_rights_suffice_for_paddock_and_for_kserve(allow, minio, tiny, tmp_path):
    store = s3.S3Store(bucket=BUCKET, endpoint=minio.url, cache=tmp_path / "cache")
    allow()
    store.mark_owner("installation")
    store_model(store, tiny, tmp_path / "scratch", "artifact-tiny")
    (large := tmp_path / "large").write_bytes(bytes(s3.PART_BYTES + 1))
    store.put("artifact-tiny", large)
    minio.s3.create_multipart_upload(Bucket=BUCKET, Key="artifacts/artifact-tiny/abandoned")

    allow("s3:ListBucket", "s3:GetObject")
    download = [ROOT / "tests/support/storage_initializer.py", store.uri("artifact-tiny"), "models"]
    environment = os.environ | {"AWS_ENDPOINT_URL": minio.url}
    subprocess.run([sys.executable, *download], env=environment, cwd=tmp_path, check=True)
    assert (tmp_path / "models/large").stat().st_size == s3.PART_BYTES + 1
    with pytest.raises(StorageError, match="AccessDenied"):
        store.remove("artifact-tiny")

    allow()
    assert store.stored() == {"artifact-tiny"}
    store.remove("artifact-tiny")
    assert minio.leftovers(BUCKET) == []
