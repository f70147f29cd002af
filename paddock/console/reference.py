"""The OpenAPI document as a page. FastAPI's own would load its viewer from a CDN."""

from collections import defaultdict

from fastapi import APIRouter, Response

from paddock.console.pages import page
from paddock.console.visitor import Anyone

router = APIRouter()


@router.get("/docs")
def reference(visitor: Anyone) -> Response:
    document, topics = visitor.request.app.openapi(), defaultdict(list)
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            topics[operation["tags"][0]].append((method.upper(), path, operation))
    return page(visitor, "reference", topics=topics, schemas=document["components"]["schemas"])
