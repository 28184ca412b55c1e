"""Keeps the routes for workers and gateways off a listener that serves only clients."""

from starlette.types import ASGIApp, Receive, Scope, Send

from fireyard.model.errors import Code, NotFoundError
from fireyard.serving.problems import problem_response


class HideWorkerRoutes:
    """Middleware that serves `/internal/` only on the workers' listener, an address and a port."""

    def __init__(self, app: ASGIApp, workers_listener: tuple[str, int]) -> None:
        self._app = app
        self._workers_listener = workers_listener

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Answer 404 to a request for a worker's route that arrived on another listener."""
        is_for_workers = scope["type"] == "http" and scope["path"].startswith("/internal/")
        if is_for_workers and tuple(scope["server"]) != self._workers_listener:
            error = NotFoundError(Code.NOT_FOUND, "This address does not serve /internal/.")
            return await problem_response(error)(scope, receive, send)
        return await self._app(scope, receive, send)
