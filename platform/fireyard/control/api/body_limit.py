import re

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fireyard.model import limits
from fireyard.model.errors import Code, TooLargeError
from fireyard.serving.problems import Render


class LimitBodies:
    """Refuse a long body by its header if it has one, and otherwise as soon as it is too long.

    `streamed` matches the method and path of those that have a limit of their own.
    """

    def __init__(self, app: ASGIApp, streamed: str, render: Render) -> None:
        self._app = app
        self._streamed = re.compile(streamed)
        self._render = render

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or self._streamed.fullmatch(
            f"{scope['method']} {scope['path']}"
        ):
            return await self._app(scope, receive, send)
        if int(Headers(scope=scope).get("content-length", 0)) > limits.BODY_BYTES:
            refusal = self._render(Request(scope), too_large().to_problem(), {})
            return await refusal(scope, receive, send)
        received = 0

        async def counting() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if received > limits.BODY_BYTES:
                raise too_large()
            return message

        return await self._app(scope, counting, send)


def too_large() -> TooLargeError:
    detail = f"body: the limit is {limits.BODY_BYTES} bytes. Send large data as a file."
    return TooLargeError(Code.BODY_TOO_LARGE, detail, "body")
