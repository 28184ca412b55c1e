"""The HTTP interface. Errors are plain text, because the clients show an error's body as it is."""

import asyncio
import json
import os
import uuid
from collections.abc import AsyncIterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, TypeVar

from aiohttp import web
from pydantic import BaseModel, Field, ValidationError

from . import events
from .contexts import LANGUAGES, Context
from .events import Event
from .kernel import KernelEndedError
from .python import PythonKernel

_BODY_BYTES = 64 * 1024 * 1024
_DEFAULT_LANGUAGE = "python"
_CONTEXTS = web.AppKey("contexts", dict[str, Context])

_Body = TypeVar("_Body", bound=BaseModel)
_VariableName = Annotated[str, Field(pattern=r"^[^=\x00]+$")]
_Text = Annotated[str, Field(pattern=r"^[^\x00]*$")]


class _Execute(BaseModel):
    code: str
    context_id: str | None = None
    language: str | None = None
    env_vars: dict[_VariableName, _Text] | None = None


class _CreateContext(BaseModel):
    language: str | None = None
    cwd: _Text | None = None


def create_app() -> web.Application:
    """Return the application, which starts a default Python context before it serves."""
    app = web.Application(client_max_size=_BODY_BYTES)
    app.cleanup_ctx.append(_with_contexts)
    app.router.add_post("/execute", _execute)
    app.router.add_get("/contexts", _list_contexts)
    app.router.add_post("/contexts", _create_context)
    app.router.add_delete("/contexts/{id}", _remove_context)
    app.router.add_post("/contexts/{id}/restart", _restart_context)
    return app


async def _with_contexts(app: web.Application) -> AsyncIterator[None]:
    """The port opens only after this yields, so a template is saved with a warm kernel."""
    kernel, home = PythonKernel(), str(Path.home())
    await kernel.start(home)
    await kernel.warm_up()
    default = Context(_DEFAULT_LANGUAGE, _DEFAULT_LANGUAGE, home, kernel)
    contexts = app[_CONTEXTS] = {default.id: default}
    yield
    await asyncio.gather(*(context.close() for context in contexts.values()))


async def _execute(request: web.Request) -> web.StreamResponse:
    asked = await _read(request, _Execute)
    if asked.context_id and asked.language:
        raise web.HTTPBadRequest(text="Give a context or a language, not both.")
    if asked.context_id:
        context = _find(request, asked.context_id)
    else:
        # A language's default context has its name for an id.
        language = _known(asked.language)
        default = Context(language, language, str(Path.home()))
        context = request.app[_CONTEXTS].setdefault(language, default)
    response = web.StreamResponse(headers={"Content-Type": "application/x-ndjson"})
    await response.prepare(request)

    async def send(event: Event) -> None:
        # Only ASCII: the Python client also splits lines at Unicode's separators.
        with suppress(ConnectionError):
            await response.write(json.dumps(event, ensure_ascii=True).encode() + b"\n")

    try:
        await context.execute(asked.code, asked.env_vars or {}, send)
    except KernelEndedError as error:
        await send(events.error("KernelEnded", str(error)))
    return response


async def _list_contexts(request: web.Request) -> web.Response:
    return web.json_response([context.describe() for context in request.app[_CONTEXTS].values()])


async def _create_context(request: web.Request) -> web.Response:
    asked = await _read(request, _CreateContext)
    language, cwd = _known(asked.language), os.path.join(Path.home(), asked.cwd or Path.home())
    try:
        os.makedirs(cwd, exist_ok=True)
    except OSError as error:
        raise web.HTTPBadRequest(text=f"Cannot work in {cwd}: {error.strerror}.") from error
    context = Context(str(uuid.uuid4()), language, cwd)
    await _restart(context)
    request.app[_CONTEXTS][context.id] = context
    return web.json_response(context.describe())


async def _remove_context(request: web.Request) -> web.Response:
    context = _find(request, request.match_info["id"])
    del request.app[_CONTEXTS][context.id]
    await asyncio.shield(context.close())
    return web.Response(status=204)


async def _restart_context(request: web.Request) -> web.Response:
    await _restart(_find(request, request.match_info["id"]))
    return web.Response(status=204)


async def _restart(context: Context) -> None:
    try:
        await context.restart()
    except KernelEndedError as error:
        raise web.HTTPInternalServerError(text=str(error)) from error


async def _read(request: web.Request, kind: type[_Body]) -> _Body:
    try:
        return kind.model_validate_json(await request.read())
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or "body"
        raise web.HTTPBadRequest(text=f"{place}: {first['msg']}.") from error


def _find(request: web.Request, context_id: str) -> Context:
    if context := request.app[_CONTEXTS].get(context_id):
        return context
    raise web.HTTPNotFound(text=f"There is no context {context_id!r}.")


def _known(language: str | None) -> str:
    if (name := (language or _DEFAULT_LANGUAGE).lower()) in LANGUAGES:
        return name
    there_are = " and ".join(LANGUAGES)
    raise web.HTTPBadRequest(text=f"This template cannot run {language!r}. It has {there_are}.")
