"""The control plane's ASGI application: its routers and the order of its middleware."""

from importlib.metadata import version
from typing import Any

from fastapi import FastAPI

from fireyard.control.http import internal
from fireyard.control.http.api import (
    approvals,
    builds,
    commands,
    credentials,
    events,
    files,
    fleet,
    history,
    hosts,
    key_activity,
    lifecycle,
    load,
    network,
    pools,
    ports,
    quarantine,
    records,
    sandboxes,
    storage,
    templates,
    tenancy,
    tunnels,
    volumes,
)
from fireyard.control.http.console import pages
from fireyard.control.http.console.origin import GuardOrigin
from fireyard.control.http.e2b.app import RouteE2b, create_e2b_app
from fireyard.control.http.e2b.network.header_rules import fill_in
from fireyard.control.http.e2b.network.ports import E2bPorts
from fireyard.control.http.ports.routing import RoutePorts
from fireyard.control.http.shared import health
from fireyard.control.http.shared.body_limit import LimitBodies
from fireyard.control.http.shared.dependencies import identify_caller
from fireyard.control.http.shared.request_tracking import TrackRequests
from fireyard.model.errors import PROBLEM_MEDIA_TYPE, Problem
from fireyard.serving.problems import answer_errors_with_problems, as_problem_document

_FILE_UPLOADS = r"PUT /v1/(sandboxes/[^/]+/files(/archive)?|uploads/[^/]+)"
_PROBLEM: dict[str, Any] = {
    "description": "A problem document",
    "content": {PROBLEM_MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}},
}


class _Api(FastAPI):
    def openapi(self) -> dict[str, Any]:
        document = super().openapi()
        document["components"]["schemas"]["Problem"] = Problem.model_json_schema()
        return document


def create_app() -> FastAPI:
    """Create the application. The caller must put the `Services` in `app.state.services`."""
    app = _Api(
        title="Fireyard",
        version=version("fireyard"),
        responses={"4XX": _PROBLEM, "5XX": _PROBLEM},
        generate_unique_id_function=lambda route: route.name,
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
    )
    answer_errors_with_problems(app)
    # Routes are tried in order, and heartbeats are most of a large fleet's requests.
    app.include_router(internal.worker_router)
    app.include_router(internal.storage_router)
    for module in (
        sandboxes,
        lifecycle,
        commands,
        history,
        files,
        ports,
        tunnels,
        network,
        approvals,
        credentials,
        templates,
        builds,
        volumes,
        tenancy,
        quarantine,
        records,
        events,
        key_activity,
        load,
        hosts,
        fleet,
        pools,
        storage,
        health,
        pages,
    ):
        app.include_router(module.router)
    app.include_router(internal.create_gateway_router(render_rule=fill_in))
    # The middleware that is added last sees a request first.
    app.add_middleware(LimitBodies, _FILE_UPLOADS, identify_caller, as_problem_document)
    app.add_middleware(health.MeasureResponses)
    app.add_middleware(RoutePorts, extension=E2bPorts())
    app.add_middleware(RouteE2b, e2b=create_e2b_app(app.state))
    app.add_middleware(GuardOrigin)
    app.add_middleware(TrackRequests)
    return app
