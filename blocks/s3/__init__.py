"""Artifacts in an S3 bucket."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import boto3
from boto3.s3.transfer import TransferConfig
from botocore.config import Config
from prefect.blocks.core import Block
from pydantic import Field

from blocks.host.files import sha256
from blocks.model_cache import ModelCache
from blocks.s3.errors import Missing, translate_errors
from domain.deployment.artifact import MANIFEST, Manifest
from domain.errors import Conflict, StorageError, Unavailable

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client
    from mypy_boto3_s3.type_defs import MultipartUploadTypeDef

Checksums = Literal["when_supported", "when_required"]

OWNER = ".owner"
STREAMS = 16
CHUNK_BYTES = 2**20
PART_BYTES = 16 * 2**20
_TRANSFER = TransferConfig(
    multipart_threshold=PART_BYTES, multipart_chunksize=PART_BYTES, max_concurrency=STREAMS
)


class S3Store(Block):
    """Keeps artifacts in an S3 bucket. Credentials come from the usual AWS variables and roles."""

    _block_type_name = "Paddock S3 Store"

    bucket: str
    prefix: str = Field(default="artifacts/", description="Paddock owns everything under it.")
    endpoint: str | None = Field(default=None, description="For a server other than Amazon's.")
    region: str = "us-east-1"
    checksums: Checksums = "when_supported"
    cache: Path = Field(description="The folder that models are downloaded to.")
    cache_gb: float = 200

    def prepare(self) -> None:
        with suppress(Missing), self._s3() as s3:
            s3.head_bucket(Bucket=self.bucket)
            return
        with self._s3() as s3, suppress(s3.exceptions.BucketAlreadyOwnedByYou):
            if self.region == "us-east-1":  # S3 rejects this region as a LocationConstraint.
                s3.create_bucket(Bucket=self.bucket)
            else:
                location = {"LocationConstraint": self.region}
                s3.create_bucket(Bucket=self.bucket, CreateBucketConfiguration=location)  # type: ignore[arg-type]

    def mark_owner(self, installation: str) -> None:
        mark = self.prefix + OWNER
        owner = None
        with suppress(Missing), self._s3() as s3:
            owner = s3.get_object(Bucket=self.bucket, Key=mark)["Body"].read().decode()
        if owner is None:
            self.prepare()
            with self._s3() as s3:
                s3.put_object(Bucket=self.bucket, Key=mark, Body=installation)
        elif owner != installation:
            raise Conflict(
                f"s3://{self.bucket}/{self.prefix} belongs to another Paddock installation.",
                f"Choose another s3_prefix. If that one is gone, delete {mark}.",
            )

    def put(self, key: str, file: Path) -> None:
        """The server checks each part's checksum, and an upload that fails is aborted."""
        self.prepare()
        extra = {"Metadata": {"sha256": sha256(file)}}
        with self._s3() as s3, file.open("rb") as content:
            name = self._folder(key) + file.name
            s3.upload_fileobj(content, self.bucket, name, ExtraArgs=extra, Config=_TRANSFER)

    def recover(self, key: str, folder: Path, report: Callable[[str], None]) -> None:
        for source in self._objects(self._folder(key)):
            target = folder / source.rpartition("/")[2]
            if target.suffix == ".safetensors" and not target.exists():
                report(f"downloading {target.name} from the store")
                folder.mkdir(parents=True, exist_ok=True)
                with self._s3() as s3:  # It writes a temporary file, and renames that.
                    s3.download_file(self.bucket, source, str(target), Config=_TRANSFER)

    def commit(self, key: str, manifest: Manifest) -> None:
        """Check that every file is fully uploaded, then store the manifest with checksums."""
        checksums = {}
        for name, size in manifest.files.items():
            with suppress(Missing), self._s3() as s3:
                head = s3.head_object(Bucket=self.bucket, Key=self._folder(key) + name)
                if head["ContentLength"] == size:
                    metadata = {field.lower(): value for field, value in head["Metadata"].items()}
                    checksums[name] = metadata["sha256"]
            if name not in checksums:
                raise StorageError(
                    f"The bucket {self.bucket} does not hold {name} as it was uploaded.",
                    "Check that nothing else writes to it, and resubmit.",
                )
        self._abort_uploads(key)  # A killed run may have left some.
        content = manifest.model_copy(update={"sha256": checksums}).model_dump_json(indent=2)
        with self._s3() as s3:
            s3.put_object(Bucket=self.bucket, Key=self._folder(key) + MANIFEST, Body=content)

    def manifest(self, key: str) -> Manifest | None:
        with suppress(Missing), self._s3() as s3:
            found = s3.get_object(Bucket=self.bucket, Key=self._folder(key) + MANIFEST)
            return Manifest.read(found["Body"].read())
        return None

    def uri(self, key: str) -> str:
        return f"s3://{self.bucket}/{self._folder(key)}"

    @contextmanager
    def local(self, uri: str, report: Callable[[str], None]) -> Iterator[Path]:
        key = uri.rstrip("/").rpartition("/")[2]
        if (manifest := self.manifest(key)) is None:
            raise StorageError(f"{uri} holds no artifact.", "Resubmit the model.")

        def download(folder: Path) -> None:
            for name in manifest.files:
                report(f"downloading {name} from the store")
                with self._s3() as s3, (folder / name).open("wb") as file:
                    source = self._folder(key) + name
                    s3.download_fileobj(self.bucket, source, file, Config=_TRANSFER)
                if sha256(folder / name) != manifest.sha256[name]:
                    raise Unavailable(f"{uri}{name} does not match its checksum.")

        with self._cache.hold(key, sum(manifest.files.values()), download) as folder:
            yield folder

    def read(self, key: str, name: str) -> Iterator[bytes]:
        with self._s3() as s3:
            found = s3.get_object(Bucket=self.bucket, Key=self._folder(key) + name)
            with closing(found["Body"]) as body:
                yield from body.iter_chunks(CHUNK_BYTES)

    def stored(self) -> set[str]:
        names = self._objects(self.prefix) + [each["Key"] for each in self._uploads(self.prefix)]
        return {name.removeprefix(self.prefix).partition("/")[0] for name in names} - {OWNER}

    def remove(self, key: str) -> None:
        self._cache.remove(key)
        self._abort_uploads(key)
        manifest_first = sorted(self._objects(self._folder(key)), key=lambda n: MANIFEST not in n)
        with self._s3() as s3:
            for name in manifest_first:  # A bulk delete needs a checksum that some servers refuse.
                s3.delete_object(Bucket=self.bucket, Key=name)

    @property
    def _cache(self) -> ModelCache:
        return ModelCache(self.cache, int(self.cache_gb * 1e9))

    def _folder(self, key: str) -> str:
        return f"{self.prefix}{key}/"

    def _objects(self, prefix: str) -> list[str]:
        with suppress(Missing), self._s3() as s3:
            pages = s3.get_paginator("list_objects_v2").paginate(Bucket=self.bucket, Prefix=prefix)
            return [each["Key"] for page in pages for each in page.get("Contents", ())]
        return []

    def _uploads(self, prefix: str) -> "list[MultipartUploadTypeDef]":
        with suppress(Missing), self._s3() as s3:  # MinIO lists none if given a folder prefix.
            pages = s3.get_paginator("list_multipart_uploads").paginate(Bucket=self.bucket)
            uploads = [upload for page in pages for upload in page.get("Uploads", ())]
            return [upload for upload in uploads if upload["Key"].startswith(prefix)]
        return []

    def _abort_uploads(self, key: str) -> None:
        for upload in self._uploads(self._folder(key)):
            with suppress(Missing), self._s3() as s3:
                s3.abort_multipart_upload(
                    Bucket=self.bucket, Key=upload["Key"], UploadId=upload["UploadId"]
                )

    @contextmanager
    def _s3(self) -> Iterator["S3Client"]:
        with translate_errors(self.bucket):
            yield _client(self.endpoint, self.region, self.checksums)


@cache
def _client(endpoint: str | None, region: str, checksums: Checksums) -> "S3Client":
    config = Config(
        max_pool_connections=2 * STREAMS,  # A download and an upload may overlap.
        retries={"mode": "standard", "max_attempts": 3},
        connect_timeout=10,
        request_checksum_calculation=checksums,
        response_checksum_validation=checksums,
        s3={"addressing_style": "path" if endpoint else "auto"},
    )
    return boto3.Session().client("s3", region, endpoint_url=endpoint, config=config)
