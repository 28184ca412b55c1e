"""A worker's transfers through links, against a server that fails in chosen ways."""

import asyncio
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from fireyard.model.limits import KIB, MIB
from fireyard.model.storage import Link
from fireyard.objects.s3 import S3Store
from fireyard.packs.errors import DamagedError
from fireyard.worker.storage import links
from harness.bucket import CREDENTIALS

CONTENT = random.Random(1).randbytes(2 * MIB)


@pytest.fixture(autouse=True)
def short_retries(monkeypatch):
    monkeypatch.setattr(links, "_RETRY_SECONDS", 0.05)


@asynccontextmanager
async def serving(handler, stall_seconds=60):
    """Yields a client, and a function that makes links with serial numbers."""
    made = []
    async with RawTestServer(handler) as server, aiohttp.ClientSession() as session:

        async def new_link():
            made.append(f"/pack?signature=secret&number={len(made)}")
            return Link(key="packs/one", url=str(server.make_url(made[-1])))

        with ThreadPoolExecutor() as threads:
            yield links.LinkClient(session, threads, stall_seconds), new_link


async def start_range(request):
    wanted = CONTENT[request.http_range]
    response = web.StreamResponse(status=206, headers={"Content-Length": str(len(wanted))})
    await response.prepare(request)
    return response, wanted


async def test_a_read_continues_from_where_its_connection_broke_or_its_link_expired():
    sent = []

    async def send_a_little(request):
        if request.query["number"] == "2":
            return web.Response(status=403, text="<Code>AccessDenied</Code>")
        response, wanted = await start_range(request)
        sent.append(request.http_range.start)
        await response.write(wanted[: 300 * KIB])
        await asyncio.sleep(0.05)
        request.transport.close()
        return response

    async with serving(send_a_little) as (client, new_link):
        assert await client.read(await new_link(), new_link, 1000, MIB) == CONTENT[1000:MIB]
    assert sent[0] == 1000
    assert sent == sorted(sent)
    assert len(set(sent)) >= 4


async def test_a_slow_read_may_outlast_the_limit_but_a_trickle_may_not():
    async def send_slowly(request):
        response, wanted = await start_range(request)
        for offset in range(0, len(wanted), step):
            await asyncio.sleep(0.15)
            await response.write(wanted[offset : offset + step])
        return response

    step = 256 * KIB
    async with serving(send_slowly, stall_seconds=1) as (client, new_link):
        assert await client.read(await new_link(), new_link) == CONTENT
    step = 1
    async with serving(send_slowly, stall_seconds=0.2) as (client, new_link):
        with pytest.raises(OSError, match=r"^packs/one: the transfer made no progress"):
            await client.read(await new_link(), new_link)


async def test_a_write_is_repeated_with_a_new_link():
    received = []

    async def fail_once(request):
        received.append((request.query["number"], await request.content.read()))
        return web.Response(status=503 if len(received) == 1 else 200)

    async with serving(fail_once) as (client, new_link):
        await client.write(new_link, CONTENT)

    assert received == [("0", CONTENT), ("1", CONTENT)]


@pytest.mark.parametrize(("status", "kind", "message"), [
    (403, OSError, "^packs/one: HTTP 403 AccessDenied$"),
    (404, DamagedError, "packs/one cannot be used: it is missing"),
])  # fmt: skip
async def test_an_error_names_the_pack_and_not_the_signature(status, kind, message):
    async def refuse(request):
        return web.Response(status=status, text=f"<Code>AccessDenied</Code>{request.url}")

    async with serving(refuse) as (client, new_link):
        with pytest.raises(kind, match=message):
            await client.read(await new_link(), new_link)


def test_a_link_to_aws_names_the_region_and_signs_the_content(monkeypatch):
    for name, value in (CREDENTIALS | {"AWS_DEFAULT_REGION": "eu-west-1"}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("AWS_ENDPOINT_URL", raising=False)

    link = S3Store("objects").link_to_write("packs/one", "00" * 32, 5)  # Signing sends nothing.

    assert link.url.startswith("https://objects.s3.eu-west-1.amazonaws.com/packs/one?")
    assert "SignedHeaders=content-length%3Bhost%3Bx-amz-checksum-sha256&" in link.url
    assert "Expires=300&" in link.url
