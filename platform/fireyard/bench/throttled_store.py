"""A worker's download from a store that limits each connection's speed, as S3 does."""

import asyncio
import random
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import aiohttp
from aiohttp import web

from fireyard.model import limits
from fireyard.model.storage import STORAGE_PATH, Link, Located, PackLinks
from fireyard.packs.changes import compare
from fireyard.packs.saving import ChangedFile, Save
from fireyard.serving.process import listen
from fireyard.system.programs import HostError
from fireyard.worker.settings import WorkerSettings
from fireyard.worker.storage.download import Download
from fireyard.worker.storage.transfers import Requester, Transfers

BYTES_PER_SECOND = 5_000_000

_STEP_BYTES = 256 * limits.KIB


async def time_downloads(folder: Path, size: int) -> tuple[float, float]:
    """Return the seconds for a worker to fetch a file, and for one connection to read its packs."""
    content = random.Random(1).randbytes(size)
    objects, manifest = _pack(content)
    (folder / "token").touch()
    async with _serving(objects, manifest) as url, aiohttp.ClientSession() as session:
        settings = WorkerSettings.model_construct(
            host_name="bench", control_url=url, worker_token_file=folder / "token"
        )
        transfers = Transfers(settings, session)
        started = time.perf_counter()
        download = await Download.locate(transfers, "volume", "sample", Requester())
        await download.into_files(folder, ["file"], lambda _: [])
        fetched = time.perf_counter()
        for key in objects:
            async with session.get(f"{url}/{key}", raise_for_status=True) as response:
                await response.read()
        ended = time.perf_counter()
    if (folder / "file").read_bytes() != content:
        raise HostError("The file that was fetched differs from the file that was stored.")
    return fetched - started, ended - fetched


def _pack(content: bytes) -> tuple[dict[str, bytes], str]:
    def read(offset: int, length: int) -> bytes:
        return content[offset : offset + length]

    file = ChangedFile(len(content), read, compare(read, None, [(0, len(content))]))
    save = Save("sample", {"file": file}, None, prefix="packs/", is_shared=False)
    objects = dict(map(save.build, save.new_packs))
    manifest, objects[manifest] = save.finish()
    return objects, manifest


@asynccontextmanager
async def _serving(objects: dict[str, bytes], manifest: str) -> AsyncIterator[str]:
    """Serve the objects, and also hand out the links to them in place of control."""
    listener = listen("127.0.0.1", 0)
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    links = {key: Link(key=key, url=f"{url}/{key}") for key in objects}
    replies = {
        "locate": Located(link=links[manifest], is_manifest=True),
        "read": PackLinks(links=list(links.values())),
    }

    async def grant(request: web.Request) -> web.Response:
        return web.Response(text=replies[request.match_info["action"]].model_dump_json())

    async def send(request: web.Request) -> web.StreamResponse:
        wanted = memoryview(objects[request.match_info["key"]])[request.http_range]
        response = web.StreamResponse(status=206, headers={"Content-Length": str(len(wanted))})
        await response.prepare(request)
        started = time.perf_counter()
        for at in range(0, len(wanted), _STEP_BYTES):
            step = wanted[at : at + _STEP_BYTES]
            await asyncio.sleep(started + (at + len(step)) / BYTES_PER_SECOND - time.perf_counter())
            await response.write(step)
        return response

    app = web.Application()
    app.add_routes([web.post(STORAGE_PATH + "/{action}", grant), web.get("/{key:.+}", send)])
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    try:
        await web.SockSite(runner, listener).start()
        yield url
    finally:
        await runner.cleanup()
