"""The E2B API's application. It is separate, so that no E2B request can reach a native route."""

import fnmatch
import re

from fastapi import FastAPI
from starlette.datastructures import State
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from fireyard.control.http.e2b.common.dependencies import identify_caller
from fireyard.control.http.e2b.common.errors import render_error
from fireyard.control.http.e2b.common.wire import NEXT_PAGE_HEADER, PORT_HEADERS
from fireyard.control.http.e2b.envd import filesystem, health, processes, transfers, watches
from fireyard.control.http.e2b.network import routes as network_routes
from fireyard.control.http.e2b.network import secrets
from fireyard.control.http.e2b.sandboxes import create, metrics, snapshots
from fireyard.control.http.e2b.sandboxes import routes as sandbox_routes
from fireyard.control.http.e2b.templates import builds
from fireyard.control.http.e2b.templates import routes as template_routes
from fireyard.control.http.e2b.volumes import content
from fireyard.control.http.e2b.volumes import routes as volume_routes
from fireyard.control.http.ports.addressing import PortRequest
from fireyard.control.http.shared.body_limit import LimitBodies
from fireyard.control.http.shared.health import MeasureResponses
from fireyard.control.wiring import Services
from fireyard.model.e2b import DAEMON_PORT, PATHS
from fireyard.model.errors import FireyardError
from fireyard.serving.problems import answer_errors_with_problems
from fireyard.store.lifecycle import ports

_PATHS = re.compile("|".join(map(fnmatch.translate, PATHS)))
_STREAMED = (
    r"POST /(files|process\.Process/StreamInput)|PUT /(templates/files|volumecontent/[^/]+/file)"
)


def create_e2b_app(state: State) -> FastAPI:
    """Create the E2B application, which shares the native application's state."""
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.state = state
    answer_errors_with_problems(
        app, render_error, "Fireyard serves the routes that E2B's SDKs call."
    )
    for module in (
        *(create, sandbox_routes, metrics, snapshots),
        *(network_routes, secrets),
        *(builds, template_routes),
        *(volume_routes, content),
        *(health, processes, filesystem, watches, transfers),
    ):
        app.include_router(module.router)
    app.add_middleware(LimitBodies, _STREAMED, identify_caller, render_error)
    app.add_middleware(MeasureResponses)
    # For pages that use a signed URL. No route here takes a cookie.
    app.add_middleware(
        CORSMiddleware,
        allow_origins=["*"],
        allow_methods=["*"],
        allow_headers=["*"],
        expose_headers=[NEXT_PAGE_HEADER],
    )
    return app


class RouteE2b:
    """Middleware that sends E2B's requests to the E2B application."""

    def __init__(self, app: ASGIApp, e2b: ASGIApp) -> None:
        self._app = app
        self._e2b = e2b

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Pass the request to the E2B application or to the native application."""
        is_e2b = scope["type"] == "http" and await _is_for_e2b(scope["app"].state.services, scope)
        await (self._e2b if is_e2b else self._app)(scope, receive, send)


async def _is_for_e2b(services: Services, scope: Scope) -> bool:
    try:
        request = PortRequest.recognise(scope, services.settings.ports_url, PORT_HEADERS)
        if request is None:
            return bool(_PATHS.match(scope["path"]))
        # The native API may expose that port like any other.
        return request.port == DAEMON_PORT and (
            request.address_headers == PORT_HEADERS
            or not await ports.find(services.database, request.sandbox_id, request.port)
        )
    except FireyardError:  # `RoutePorts` gets the same error, and reports it.
        return False
