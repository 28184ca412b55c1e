"""Templates and sandboxes for a run of many trials, which queue instead of failing."""

import asyncio
import json
import logging
import math
import re
import shutil
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import TypeVar, Unpack
from weakref import WeakKeyDictionary

from fireyard.client.network import Network
from fireyard.client.platform import AsyncClient
from fireyard.client.sandbox import AsyncSandbox, SandboxOptions
from fireyard.client.templates import BuildOptions
from fireyard.client.transport import Backoff
from fireyard.model.builds import DOCKER_TEMPLATE
from fireyard.model.errors import Code, FireyardError, NotFoundError
from fireyard.model.ids import derived_id
from fireyard.model.tenancy import Organisation

log = logging.getLogger(__name__)

Result = TypeVar("Result")

DEFAULT_LIFETIME_SECONDS = 900

_RENEWALS_PER_LIFETIME = 4

_builds: WeakKeyDictionary[asyncio.AbstractEventLoop, dict[str, asyncio.Task[str]]]
_builds = WeakKeyDictionary()


async def widest_network(client: AsyncClient) -> Network:
    """Return the whole internet, or the organisation's maximum network policy if it has one."""
    return (await _own_organisation(client)).network_ceiling or {"mode": "internet"}


async def build_template(client: AsyncClient, label: str, **options: Unpack[BuildOptions]) -> str:
    """Build a template once for each run, and return `name@version`. Unchanged steps are cached."""
    name = _template_name(label, options)
    return await _once(name, lambda: _build(client, name, options))


async def build_compose_template(
    client: AsyncClient,
    label: str,
    folder: Path,
    files: Mapping[str, str | None],
    ignored: Sequence[str] = (),
    **options: Unpack[BuildOptions],
) -> str:
    """Like `build_template`, for the Compose project in `folder`.

    `files` names the Compose files in order. Each value is the file's text, or None for a file that
    is already in the folder. Names that match a pattern in `ignored` are left out.
    """
    name = _template_name(label, [folder.resolve(), files, options])

    async def build() -> str:
        await _once(DOCKER_TEMPLATE, lambda: _ensure_docker_template(client))
        with tempfile.TemporaryDirectory() as scratch:
            staged = Path(scratch, "project")
            ignore = shutil.ignore_patterns(*ignored)
            await asyncio.to_thread(shutil.copytree, folder, staged, True, ignore, _copy_file)
            for file, text in files.items():
                if text is not None:
                    (staged / file).write_text(text)
            compose = [staged / file for file in files]
            return await _build(client, name, options | {"context": staged, "compose": compose})

    return await _once(name, build)


@asynccontextmanager
async def leased_sandbox(
    client: AsyncClient, template: str, **options: Unpack[SandboxOptions]
) -> AsyncIterator[AsyncSandbox]:
    """Create a sandbox as soon as there is room, and delete it after the block.

    The sandbox's `lifetime` is renewed during the block, so the sandbox outlives a killed process
    by at most that long.
    """
    lifetime = options["lifetime"] = options.get("lifetime") or DEFAULT_LIFETIME_SECONDS

    async def renew() -> None:
        while True:
            await asyncio.sleep(lifetime / _RENEWALS_PER_LIFETIME)
            with suppress(FireyardError):  # The trial's next call reports anything that lasts.
                await box.update(lifetime=lifetime)

    options["wait"] = math.inf
    box = await AsyncSandbox.create(template, client=client, **options)
    renewing = asyncio.create_task(renew())
    try:
        yield box
    finally:
        renewing.cancel()
        await asyncio.shield(box.delete())


async def keep_history_if_failed(box: AsyncSandbox, scores: Sequence[float]) -> None:
    """Delete a deleted sandbox's history if its trial was scored, and every score is at least 1."""
    if scores and all(score >= 1 for score in scores):
        await box.history.delete()
    else:
        log.warning("A trial's history was kept. Run `fireyard sandbox history %s`.", box.id)


async def _own_organisation(client: AsyncClient) -> Organisation:
    return await client.get_organisation((await client.identity()).organisation)


async def _when_there_is_room(call: Callable[[], Awaitable[Result]]) -> Result:
    backoff = Backoff(math.inf)
    while True:
        try:
            return await call()
        except FireyardError as error:
            if error.code != Code.RATE_LIMITED:
                raise
            await backoff.wait_or_raise(error)


async def _once(name: str, build: Callable[[], Awaitable[str]]) -> str:
    """Share a build between trials. It outlasts a cancelled trial, and a failure is retried."""
    builds = _builds.setdefault(asyncio.get_running_loop(), {})
    if name not in builds or (builds[name].done() and builds[name].exception()):
        builds[name] = asyncio.ensure_future(build())
    return await asyncio.shield(builds[name])


async def _build(client: AsyncClient, name: str, options: BuildOptions) -> str:
    started = await _when_there_is_room(lambda: client.templates.start_build(name, **options))
    return f"{name}@{(await client.templates.wait(started.id)).release_id}"


async def _ensure_docker_template(client: AsyncClient) -> str:
    with suppress(NotFoundError):
        return (await client.templates.get(DOCKER_TEMPLATE)).name
    return await _build(client, DOCKER_TEMPLATE, {"recipe": DOCKER_TEMPLATE})


def _copy_file(source: str, destination: str) -> None:
    if Path(source).is_file():  # A project's folder may also hold sockets and pipes.
        shutil.copy2(source, destination)


def _template_name(label: str, inputs: object) -> str:
    digest = derived_id(json.dumps(inputs, default=str))[:12]
    return f"{re.sub('[^a-z0-9]+', '-', label.lower())[:50]}-{digest}"
