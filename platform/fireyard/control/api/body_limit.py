import re

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fireyard.model import limits
from fireyard.model.errors import Code, TooLargeError
from fireyard.serving.problems import problem_response

_FILE_CONTENT = re.compile(r"/v1/(sandboxes/[^/]+/files|uploads/[^/]+)")


class LimitBodies:
    """Refuse a long body by its header if it has one, and otherwise as soon as it is too long."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or _is_file_upload(scope):
            return await self._app(scope, receive, send)
        if int(Headers(scope=scope).get("content-length", 0)) > limits.BODY_BYTES:
            return await problem_response(_too_large())(scope, receive, send)
        received = 0

        async def counting() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if received > limits.BODY_BYTES:
                raise _too_large()
            return message

        return await self._app(scope, counting, send)


def _is_file_upload(scope: Scope) -> bool:
    """An upload is streamed, and has a limit of its own."""
    return scope["method"] == "PUT" and _FILE_CONTENT.fullmatch(scope["path"]) is not None


def _too_large() -> TooLargeError:
    detail = f"body: the limit is {limits.BODY_BYTES} bytes. Send large data as a file."
    return TooLargeError(Code.BODY_TOO_LARGE, detail, "body")
