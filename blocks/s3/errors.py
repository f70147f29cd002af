"""What S3 answers, sorted into causes that last and causes that pass."""

from collections.abc import Iterator
from contextlib import contextmanager

from botocore import exceptions
from s3transfer.exceptions import RetriesExceededError

from domain.errors import Outage, PaddockError, StorageError, first_line

_FULL = {"QuotaExceeded", "XMinioAdminBucketQuotaExceeded", "XMinioStorageFull"}
_ABSENT = {"404", "NoSuchBucket", "NoSuchKey", "NoSuchUpload"}
_CHECKSUMS = {"NotImplemented", "MissingContentLength", "XAmzContentSHA256Mismatch"}
_PASSING = {"BadDigest", "OperationAborted", "RequestTimeout", "SlowDown"}
_CREDENTIALS = "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, and their rights to the bucket."


class Absent(StorageError): ...


@contextmanager
def explaining(bucket: str) -> Iterator[None]:
    try:
        yield
    except exceptions.ClientError as error:
        raise _refusal(bucket, error) from None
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
            "Check the setting s3_endpoint, and that the server runs.",
        ) from None


def _refusal(bucket: str, error: exceptions.ClientError) -> PaddockError:
    problem = error.response.get("Error", {})
    code, status = problem.get("Code", ""), error.response["ResponseMetadata"]["HTTPStatusCode"]
    said = f"{problem.get('Message', '').rstrip('.')} ({code})".strip()
    if code in _FULL or status == 507:
        return StorageError(
            f"The bucket {bucket} has reached its quota: {said}.",
            "Raise the quota, or tear down submissions, and resubmit.",
        )
    if code in _ABSENT:
        return Absent(f"The bucket {bucket} has lost a file, or is gone: {said}.")
    if code in _CHECKSUMS or (code.startswith("Invalid") and "checksum" in said.lower()):
        return StorageError(
            f"The server of the bucket {bucket} refuses boto3's checksums: {said}.",
            "Set s3_checksums to when_required.",
        )
    if code in _PASSING or status == 429 or status >= 500:
        return Outage(f"The bucket {bucket} answered {status}: {said}.")
    remedy = _CREDENTIALS if status in (401, 403) else "Check the s3 settings."
    return StorageError(f"The bucket {bucket} refused {error.operation_name}: {said}.", remedy)
