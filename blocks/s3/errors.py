"""Translates S3 errors, and classifies them as permanent or transient."""

from collections.abc import Iterator
from contextlib import contextmanager

from botocore import exceptions
from s3transfer.exceptions import RetriesExceededError

from domain.errors import Outage, PaddockError, StorageError, first_line

_FULL = {"QuotaExceeded", "XMinioAdminBucketQuotaExceeded", "XMinioStorageFull"}
_MISSING = {"404", "NoSuchBucket", "NoSuchKey", "NoSuchUpload"}
_CHECKSUMS = {"NotImplemented", "MissingContentLength", "XAmzContentSHA256Mismatch"}
_TRANSIENT = {"BadDigest", "OperationAborted", "RequestTimeout", "SlowDown"}
_CREDENTIALS = (
    "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, and their permissions on the bucket."
)


class Missing(StorageError):
    """The bucket, object or upload does not exist."""


@contextmanager
def translate_errors(bucket: str) -> Iterator[None]:
    try:
        yield
    except exceptions.ClientError as error:
        raise _from_client_error(bucket, error) from None
    except (exceptions.NoCredentialsError, exceptions.PartialCredentialsError):
        raise StorageError(
            f"There are no credentials for the bucket {bucket}.", _CREDENTIALS
        ) from None
    except (exceptions.SSLError, exceptions.ParamValidationError) as error:
        raise StorageError(
            f"The bucket {bucket} cannot be used: {first_line(error)}", "Check the s3 settings."
        ) from None
    except (exceptions.BotoCoreError, RetriesExceededError) as error:
        raise Outage(
            f"The bucket {bucket} cannot be reached: {first_line(error)}",
            "Check the setting s3_endpoint, and that the server is running.",
        ) from None


def _from_client_error(bucket: str, error: exceptions.ClientError) -> PaddockError:
    problem = error.response.get("Error", {})
    code = problem.get("Code", "")
    status = error.response["ResponseMetadata"]["HTTPStatusCode"]
    detail = f"{problem.get('Message', '').rstrip('.')} ({code})".strip()
    if code in _FULL or status == 507:
        return StorageError(
            f"The bucket {bucket} has reached its quota: {detail}.",
            "Raise the quota, or tear down submissions, and resubmit.",
        )
    if code in _MISSING:
        return Missing(f"The bucket {bucket} or a file in it is missing: {detail}.")
    if code in _CHECKSUMS or (code.startswith("Invalid") and "checksum" in detail.lower()):
        return StorageError(
            f"The server of the bucket {bucket} rejects boto3's checksums: {detail}.",
            "Set s3_checksums to when_required.",
        )
    if code in _TRANSIENT or status == 429 or status >= 500:
        return Outage(f"The bucket {bucket} answered {status}: {detail}.")
    remedy = _CREDENTIALS if status in (401, 403) else "Check the s3 settings."
    return StorageError(f"The bucket {bucket} refused {error.operation_name}: {detail}.", remedy)
