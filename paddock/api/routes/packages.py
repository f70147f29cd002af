"""Routes from which `paddock package` downloads a submission's weights."""

from fastapi import APIRouter
from fastapi.responses import StreamingResponse

from domain.packaging.package import CHECKSUM_HEADER, ServedModel
from paddock.api.auth import ContextDep, OwnedSubmission
from services.submissions import packages

router = APIRouter(prefix="/models/{submission_id}/files", tags=["packages"])

_BINARY = "application/octet-stream"
_FILE = {"content": {_BINARY: {"schema": {"type": "string", "format": "binary"}}}}


@router.get("")
def list_files(submission: OwnedSubmission, context: ContextDep) -> ServedModel:
    """List a submission's stored files, with the settings that they are served with."""
    return packages.served_model(context, submission)


@router.get("/{file_name}", response_class=StreamingResponse, responses={200: _FILE})
def download_file(
    file_name: str, submission: OwnedSubmission, context: ContextDep
) -> StreamingResponse:
    """Stream one stored file. The header `X-Checksum-Sha256` has its checksum."""
    file = packages.stored_file(context, submission, file_name)
    headers = {"Content-Length": str(file.size), CHECKSUM_HEADER: file.sha256}
    return StreamingResponse(file.chunks, media_type=_BINARY, headers=headers)
