from fastapi import APIRouter, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.types import ASGIApp

from fireyard.control.api.dependencies import TheServices
from fireyard.control.metrics import count_request
from fireyard.serving.requests import ObserveRequests

router = APIRouter(tags=["health"], default_response_class=PlainTextResponse)

_ROUTINE = r"^/(internal/|healthz$|readyz$|metrics$|console)"


@router.get("/healthz")
async def is_alive() -> str:
    return "ok"


@router.get("/readyz")
async def is_ready(services: TheServices) -> str:
    """Ready means that the database answers."""
    await services.database.value("SELECT 1")
    return "ok"


@router.get("/metrics")
async def show_metrics() -> Response:
    return Response(generate_latest(), media_type=CONTENT_TYPE_LATEST)


class MeasureResponses(ObserveRequests):
    def __init__(self, app: ASGIApp) -> None:
        super().__init__(app, _ROUTINE, count_request)
