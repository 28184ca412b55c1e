"""Errors in the formats that E2B's clients parse."""

from fnmatch import fnmatchcase

from fastapi import Request, Response
from fastapi.responses import JSONResponse

from fireyard.control.http.e2b.common import connect
from fireyard.model.e2b import DAEMON_PATHS
from fireyard.model.errors import QUOTA_IS_FULL, Code, Problem


def at_capacity(things: str, detail: str) -> str:
    """Add the words by which Harbor knows to wait for a free place, instead of failing."""
    return f"You have reached the maximum number of concurrent {things}. {detail}"


def render_error(request: Request, problem: Problem, headers: dict[str, str]) -> Response:
    """Render a problem in its route's format: Connect, volume content or plain JSON."""
    path = request.scope["path"]
    if any(fnmatchcase(path, pattern) for pattern in DAEMON_PATHS):
        problem = connect.to_envd_problem(problem)
    message = problem.detail.replace(": no such field.", ": Fireyard does not support this.")
    if path.startswith(connect.SERVICES):
        error = connect.error_of(problem.model_copy(update={"detail": message}))
        if request.headers.get("content-type", "").startswith(connect.STREAM_TYPE):
            return Response(connect.last_frame(error), media_type=connect.STREAM_TYPE)
        return JSONResponse(error, problem.status, headers)
    if problem.code == Code.QUOTA_EXCEEDED and problem.detail.startswith(QUOTA_IS_FULL):
        message = at_capacity("sandboxes", message)
    if problem.code == Code.NOT_FOUND and "endpoint" not in request.scope:
        # Without these words, a client takes a missing route for a missing template.
        message = f"validation error: {message}"
    code = problem.code if path.startswith("/volumecontent/") else problem.status
    return JSONResponse({"code": code, "message": message}, problem.status, headers)
