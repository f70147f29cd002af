"""Health checks. They need no key."""

from fastapi import APIRouter, Request

from domain.errors import Outage
from domain.values import Value
from paddock.api.errors import Error

# Naming the model here also puts `Error` into the OpenAPI schema, where every route refers to it.
router = APIRouter(tags=["platform"], responses={503: {"model": Error}})


class Health(Value):
    status: str
    version: str


@router.get("/health")
def health(request: Request) -> Health:
    """Health check. Returns 503 while the ledger (the database) is not writable."""
    if error := request.app.state.ledger_check.error():
        raise Outage(error.cause, error.remedy)
    return alive(request)


@router.get("/health/live")
def alive(request: Request) -> Health:
    """Liveness probe. It needs a free worker thread, but not the ledger."""
    return Health(status="ok", version=request.app.version)
