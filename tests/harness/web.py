"""What the test hosts serve over HTTP, whichever name they are asked by."""

import asyncio
import base64
import gzip
import hashlib
import json
import os
import random
from collections import defaultdict
from dataclasses import dataclass

import httpx
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.responses import (
    FileResponse,
    JSONResponse,
    PlainTextResponse,
    RedirectResponse,
    Response,
    StreamingResponse,
)
from starlette.routing import Route, WebSocketRoute
from starlette.websockets import WebSocketDisconnect

from harness.small_image import MANIFEST_TYPE

METHODS = ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "TRACE", "CONNECT"]
GIT_USER = "x-access-token"


def noise(size):
    return random.Random(size).randbytes(size)


@dataclass(frozen=True)
class Request:
    address: str
    version: str
    method: str
    path: str
    headers: Headers

    @property
    def host(self):
        return self.headers["host"]


class WebHosts:
    def __init__(self, folder):
        self.folder = folder
        self.requests = []
        self.git_password = None
        self.received = defaultdict(bytes)
        self.released = set()
        self.mirrored = set()
        """Package registries whose real content is served under their names."""
        routes = [
            Route("/noise/{size:int}", _noise),
            Route("/hash", _hash, methods=METHODS),
            Route("/sink/{name}", self._sink, methods=METHODS),
            Route("/events/{name}", self._events),
            Route("/redirect", lambda request: RedirectResponse(request.query_params["to"])),
            Route("/echo/{how}", self._echo),
            Route("/git/{path:path}", self._git, methods=METHODS),
            Route("/public/{path:path}", self._public_git, methods=METHODS),
            WebSocketRoute("/socket", _socket),
            Route("/{path:path}", self._file, methods=METHODS),
        ]
        self._app = Starlette(routes=routes)

    async def __call__(self, scope, receive, send):
        if scope["type"] == "lifespan":
            return
        self.requests.append(
            Request(
                scope["server"][0],
                scope["http_version"],
                scope.get("method", "GET"),
                scope["raw_path"].decode(),
                Headers(scope=scope),
            )
        )
        if scope.get("path") == "/trailers":
            await send({"type": "http.response.start", "status": 200, "trailers": True})
            await send({"type": "http.response.body", "body": b"body"})
            await send({"type": "http.response.trailers", "headers": [(b"grpc-status", b"0")]})
        elif (host := Headers(scope=scope)["host"]) in self.mirrored:
            await (await _from_registry(host, scope))(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _file(self, request):
        path = self.folder / request.path_params["path"]
        path = path / "index.html" if path.is_dir() else path
        if path.is_file():
            is_manifest = path.parent.name == "manifests"
            return FileResponse(path, media_type=MANIFEST_TYPE if is_manifest else None)
        return PlainTextResponse("hello\n", 404 if "debian" in path.parts else 200)

    async def _sink(self, request):
        async for part in request.stream():
            self.received[request.path_params["name"]] += part
        return Response()

    def _events(self, request):
        async def events():
            yield b"data: first\n\n"
            while request.path_params["name"] not in self.released:
                await asyncio.sleep(0.05)
            yield b"data: last\n\n"

        return StreamingResponse(events(), media_type="text/event-stream")

    def _echo(self, request):
        sent = request.headers.get("authorization", "")
        match request.path_params["how"]:
            case "json":
                return JSONResponse({"sent": sent}, headers={"X-Sent": sent})
            case "gzip":
                return Response(gzip.compress(sent.encode()), headers={"Content-Encoding": "gzip"})
            case "brotli":
                return Response(sent.encode().hex(), headers={"Content-Encoding": "br"})
            case "base64":
                return Response(base64.b64encode(sent.encode()))
            case "decoded":
                return Response(base64.b64decode(sent.split()[1]))
            case "bytewise":
                return StreamingResponse(iter(bytes([byte]) for byte in sent.encode()))
            case "earlier":
                return JSONResponse([seen.headers.get("authorization") for seen in self.requests])

    async def _git(self, request):
        expected = base64.b64encode(f"{GIT_USER}:{self.git_password}".encode()).decode()
        if request.headers.get("authorization") != f"Basic {expected}":
            return Response(status_code=401, headers={"WWW-Authenticate": 'Basic realm="git"'})
        return await self._public_git(request)

    async def _public_git(self, request):
        cgi = {
            "PATH": os.environ["PATH"],
            "GIT_PROJECT_ROOT": str(self.folder),
            "GIT_HTTP_EXPORT_ALL": "1",
            "REMOTE_USER": GIT_USER,
            "REQUEST_METHOD": request.method,
            "PATH_INFO": "/" + request.path_params["path"],
            "QUERY_STRING": request.url.query,
            "CONTENT_TYPE": request.headers.get("content-type", ""),
            "HTTP_CONTENT_ENCODING": request.headers.get("content-encoding", ""),
        }
        pipe = asyncio.subprocess.PIPE
        git = await asyncio.create_subprocess_exec(
            "git", "http-backend", env=cgi, stdin=pipe, stdout=pipe
        )
        head, _, body = (await git.communicate(await request.body()))[0].partition(b"\r\n\r\n")
        return Response(
            body, headers=dict(line.split(": ", 1) for line in head.decode().split("\r\n"))
        )


async def _from_registry(host, scope):
    accept = {"Accept": Headers(scope=scope).get("accept", "*/*")}
    async with httpx.AsyncClient(timeout=300, follow_redirects=True) as client:
        url = f"{scope['scheme']}://{host}{scope['raw_path'].decode()}"
        reply = await client.get(url, headers=accept)
    return Response(reply.content, reply.status_code, media_type=reply.headers.get("content-type"))


def _noise(request):
    headers = {"Connection": "close"} if "close" in request.query_params else {}
    return Response(noise(request.path_params["size"]), headers=headers)


async def _hash(request):
    return PlainTextResponse(hashlib.sha256(await request.body()).hexdigest())


async def _socket(websocket):
    await websocket.accept()
    await websocket.send_text(json.dumps({"sent": websocket.headers.get("authorization")}))
    try:
        while True:
            await websocket.send_bytes((await websocket.receive_bytes())[::-1])
    except WebSocketDisconnect:
        pass
