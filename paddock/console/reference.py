"""The API reference page. FastAPI's built-in /docs would load Swagger UI from a CDN."""

from collections import defaultdict

from fastapi import APIRouter, FastAPI, Response
from fastapi.dependencies.models import Dependant
from fastapi.routing import iter_route_contexts

from paddock.api.auth import require_admin
from paddock.console.pages import page
from paddock.console.visitor import AnyVisitor

router = APIRouter()


@router.get("/docs")
def reference(visitor: AnyVisitor) -> Response:
    document = visitor.request.app.openapi()
    topics = defaultdict(list)
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            topics[operation["tags"][0]].append((method.upper(), path, operation))
    return page(
        visitor,
        "reference",
        topics=topics,
        admin_only=_admin_only(visitor.request.app),
        schemas=document["components"]["schemas"],
    )


def _admin_only(app: FastAPI) -> set[tuple[str, str | None]]:
    """Methods and paths. They are found by the check itself, so that the marks cannot go stale."""
    return {
        (method, route.path_format)
        for route in iter_route_contexts(app.routes)
        if (dependant := getattr(route, "dependant", None)) and _requires_admin(dependant)
        for method in route.methods or ()
    }


def _requires_admin(dependant: Dependant) -> bool:
    return dependant.call is require_admin or any(map(_requires_admin, dependant.dependencies))
