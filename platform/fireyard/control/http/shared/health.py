"""Health checks, metrics, and the middleware that measures requests."""

from fastapi import APIRouter, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.types import ASGIApp

from fireyard.control.http.shared.dependencies import Bearer, TheServices
from fireyard.control.runtime.metrics import count_request
from fireyard.model.errors import AuthenticationError, Code, ForbiddenError
from fireyard.serving.requests import ObserveRequests

router = APIRouter(tags=["health"], default_response_class=PlainTextResponse)

_NEEDS_OPERATOR = "On this port, /metrics needs an operator's key. Scrape the metrics port instead."
_ROUTINE = r"^/(internal/|healthz$|readyz$|metrics$|console)"


@router.get("/healthz")
async def is_alive() -> str:
    """Check that the process is running."""
    return "ok"


@router.get("/readyz")
async def is_ready(services: TheServices) -> str:
    """Check that the control plane can reach its database."""
    await services.database.value("SELECT 1")
    return "ok"


@router.get("/metrics")
async def show_metrics(services: TheServices, bearer: Bearer) -> Response:
    """Get the control plane's Prometheus metrics.

    This route needs an operator's key, unless the control plane listens only on loopback and has no
    public URL.
    """
    settings = services.settings
    if settings.listen_address != "127.0.0.1" or settings.tls_listen_address or settings.public_url:
        if bearer is None:
            raise AuthenticationError(Code.UNAUTHENTICATED, _NEEDS_OPERATOR)
        if not (await services.callers.admit_key(bearer.credentials)).is_operator:
            raise ForbiddenError(Code.FORBIDDEN, _NEEDS_OPERATOR)
    return Response(generate_latest(), media_type=CONTENT_TYPE_LATEST)


class MeasureResponses(ObserveRequests):
    """Middleware that logs and counts the control plane's requests."""

    def __init__(self, app: ASGIApp) -> None:
        super().__init__(app, _ROUTINE, count_request)
