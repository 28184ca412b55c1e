"""Turn every error in a server into a problem document (RFC 9457)."""

import math
from collections.abc import Callable

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from fireyard.model.errors import (
    PROBLEM_MEDIA_TYPE,
    Code,
    FireyardError,
    InvalidRequestError,
    Problem,
)
from fireyard.model.fields import describe_invalid
from fireyard.serving import logs
from fireyard.serving.tracing import REQUEST_ID_HEADER

_DEFAULT_RETRY_SECONDS = 1


Render = Callable[[Request, Problem, dict[str, str]], Response]


def problem_response(error: FireyardError) -> Response:
    """Return the response for an error, for middleware that runs outside FastAPI's handlers."""
    return _respond(error.to_problem(), _headers_for(error))


def as_problem_document(_: Request, problem: Problem, headers: dict[str, str]) -> Response:
    """Render a problem as `application/problem+json`. This is the default `Render`."""
    return _respond(problem, headers)


def answer_errors_with_problems(
    app: FastAPI,
    render: Render = as_problem_document,
    routes_are_listed: str = "/openapi.json lists them all.",
) -> None:
    """Install handlers that answer every exception with `render`.

    `routes_are_listed` is the sentence that tells a caller of an unknown route where to look.
    """

    @app.exception_handler(FireyardError)
    async def known_error(request: Request, error: FireyardError) -> Response:
        logs.bind(code=error.code)
        return render(request, error.to_problem(), _headers_for(error))

    @app.exception_handler(RequestValidationError)
    async def invalid(request: Request, error: RequestValidationError) -> Response:
        return await known_error(request, _explain(error))

    @app.exception_handler(HTTPException)
    async def unrouted(request: Request, error: HTTPException) -> Response:
        if isinstance(error.__cause__, FireyardError):  # Raised while FastAPI read the body.
            return await known_error(request, error.__cause__)
        if error.status_code == 400:
            detail = "body: cannot be read as JSON in UTF-8."
            return await known_error(
                request, InvalidRequestError(Code.INVALID_REQUEST, detail, "body")
            )
        problem = Problem(
            title=error.detail,
            status=error.status_code,
            code=Code.METHOD_NOT_ALLOWED if error.status_code == 405 else Code.NOT_FOUND,
            detail=f"There is no such {request.method} route. {routes_are_listed}",
        )
        return render(request, problem, dict(error.headers or {}))

    @app.exception_handler(ClientDisconnect)
    async def abandoned(request: Request, error: ClientDisconnect) -> Response:
        return await known_error(
            request, InvalidRequestError(Code.INVALID_REQUEST, "The client disconnected.")
        )

    @app.exception_handler(Exception)
    async def crashed(request: Request, error: Exception) -> Response:
        detail = "Fireyard failed unexpectedly. The server's log has the cause."
        headers = {REQUEST_ID_HEADER: logs.request_id()}
        return render(request, FireyardError(Code.INTERNAL, detail).to_problem(), headers)


def _headers_for(error: FireyardError) -> dict[str, str]:
    if error.status in (429, 503):
        return {"Retry-After": str(math.ceil(error.retry_after or _DEFAULT_RETRY_SECONDS))}
    return {"WWW-Authenticate": "Bearer"} if error.status == 401 else {}


def _explain(error: RequestValidationError) -> InvalidRequestError:
    finding = error.errors()[0]
    place, *location = finding["loc"]
    if finding["type"] == "json_invalid":
        location, message = [], f"not JSON at character {location[0]}: {finding['ctx']['error']}"
    elif isinstance(finding.get("input"), bytes):
        message = "send JSON, with `Content-Type: application/json`"
    else:
        message = finding["msg"]
    field, detail = describe_invalid(tuple(location or [place]), message)
    return InvalidRequestError(Code.INVALID_REQUEST, detail, field)


def _respond(problem: Problem, headers: dict[str, str]) -> Response:
    body = problem.model_dump_json(exclude_none=True)
    return Response(body, problem.status, headers, PROBLEM_MEDIA_TYPE)
