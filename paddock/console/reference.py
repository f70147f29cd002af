"""The API reference page. FastAPI's built-in /docs would load Swagger UI from a CDN."""

from collections import defaultdict

from fastapi import APIRouter, Response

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
    return page(visitor, "reference", topics=topics, schemas=document["components"]["schemas"])
