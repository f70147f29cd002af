"""The route that Prometheus scrapes."""

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import generate_latest

from paddock.api.auth import ApiKey, identify
from paddock.api.metrics import Metrics

router = APIRouter(tags=["platform"])


@router.get("/metrics", response_class=PlainTextResponse)
def scrape(request: Request, key: ApiKey) -> Response:
    """Prometheus metrics. Any valid key may read them."""
    metrics: Metrics = request.app.state.metrics
    metrics.authorize_scrape(key, identify(request, key))
    return Response(generate_latest(metrics.registry), media_type="text/plain; version=0.0.4")
