"""No sandbox reads a credential back from a host that repeats it. Control and gateway are real."""

import asyncio
import gzip
import secrets
from contextlib import AsyncExitStack

import httpx
import pytest
import websockets
from starlette.applications import Starlette
from starlette.responses import FileResponse, Response, StreamingResponse
from starlette.routing import Route, WebSocketRoute

from fireyard import AsyncClient
from fireyard.model.errors import Code, UnavailableError
from harness.gateway import HOST, guest_tls
from harness.gateway_with_control import GatewayWithControl
from harness.ranges import parts_of
from harness.web import noise

VERSIONS = ["1.1", "2", "grpc"]


class RepeatingHost:
    """Logs a header of each request to /api, and shows the log to anybody."""

    def __init__(self, folder):
        self.log, self.file = folder / "log", folder / "file"
        self.log.write_bytes(b"log\n")
        self.news = asyncio.Queue()
        self.app = Starlette(
            routes=[
                Route("/api", self._note),
                Route("/log", lambda _: FileResponse(self.log)),
                Route("/log.gz", self._compressed),
                Route("/file", lambda _: FileResponse(self.file)),
                Route("/tail", lambda _: StreamingResponse(self._tail())),
                WebSocketRoute("/socket", self._socket),
            ]
        )

    async def _note(self, request):
        line = f"{request.headers.get('x-custom') or request.headers['authorization']}\n".encode()
        self.log.write_bytes(self.log.read_bytes() + line)
        self.news.put_nowait(line)
        return Response(line)

    def _compressed(self, _):
        return Response(gzip.compress(self.log.read_bytes()), headers={"Content-Encoding": "gzip"})

    async def _tail(self):
        yield b"start\n"
        yield await self.news.get()

    async def _socket(self, websocket):
        await websocket.accept()
        await websocket.send_bytes(await self.news.get())
        await websocket.close()


class Scene(GatewayWithControl):
    async def start(self, stack, folder, database_url):
        self.host = RepeatingHost(folder)
        await super().start(stack, folder, database_url, self.host.app)

    async def credential(self, **options):
        value = f"sk/{secrets.token_hex(16)}"
        made = await self.control.client.credentials.create(
            "token", hosts=self.hosts, value=value, path_prefix="/api", **options
        )
        return made, value

    async def get(self, box, path, version="1.1", **headers):
        return await self.guests[box.id].get(path, version, **headers)

    async def sent_once(self, **options):
        """Return a sandbox, and the value that it has sent to the host."""
        _, value = await self.credential(**options)
        box = await self.sandbox()
        assert (await self.get(box, "/api")).text == f"Bearer {stars(value)}\n"
        return box, value

    def masked_log(self, *values):
        log = self.host.log.read_text()
        for value in values:
            assert value in log
            log = log.replace(value, stars(value))
        return log


def stars(value):
    return "*" * len(value)


@pytest.fixture
async def scene(tmp_path, database_url):
    async with AsyncExitStack() as stack:
        scene = Scene()
        await scene.start(stack, tmp_path, database_url)
        yield scene


async def test_ranges_of_any_size_are_masked_and_otherwise_exact(scene):
    box, value = await scene.sent_once()
    expected = scene.masked_log(value).encode()
    scene.host.file.write_bytes(data := noise(300_000))

    for version in VERSIONS:
        async with scene.guests[box.id].client(version) as client:

            async def fetch(path, ranges, client=client):
                reply = await client.get(path, headers={"Range": f"bytes={ranges}"})
                assert reply.status_code == 206
                return parts_of(reply.headers, reply.content)

            assert await fetch("/log", "0-24") == [(0, expected[:25])]
            assert await fetch("/log", "25-") == [(25, expected[25:])]
            assert await fetch("/log", "20-20") == [(20, b"*")]
            assert await fetch("/log", "-9") == [(len(expected) - 9, expected[-9:])]
            every_byte = ",".join(f"{at}-{at}" for at in range(len(expected)))
            assert b"".join(part for _, part in await fetch("/log", every_byte)) == expected
            assert await fetch("/file", "100000-250000") == [(100_000, data[100_000:250_001])]
            assert await fetch("/file", "5-9,-3") == [(5, data[5:10]), (299_997, data[-3:])]
            beyond = await client.get("/file", headers={"Range": "bytes=300000-"})
            assert (beyond.status_code, beyond.headers["content-range"]) == (416, "bytes */300000")


async def test_a_value_stays_masked_after_a_restart_a_resume_and_a_fork(scene):
    box, value = await scene.sent_once()

    await scene.restart_gateway()
    after_restart = await scene.get(box, "/log")
    await box.suspend()
    await scene.control.settle()
    await box.resume()
    (child,) = await box.fork(1)

    replies = [after_restart, await scene.get(box, "/log"), await scene.get(child, "/log.gz")]
    assert [reply.text for reply in replies] == [scene.masked_log(value)] * 3


async def test_sandboxes_that_were_not_given_a_credential_cannot_read_it(scene):
    earlier = await scene.sandbox(credentials=[])
    on_the_internet = await scene.sandbox(credentials=[], network={"mode": "internet"})
    owner = await scene.sandbox()
    _, value = await scene.credential(sandbox=owner.id)
    await scene.get(owner, "/api")
    await owner.delete()

    for box in (earlier, on_the_internet, await scene.sandbox()):
        for version in VERSIONS:
            assert (await scene.get(box, "/log", version)).text == scene.masked_log(value)


async def test_an_organisations_credential_is_masked_in_all_its_projects(scene):
    await scene.control.client.create_project("far")
    key = await scene.control.client.create_key("far", project="far")
    far = await scene.sandbox(client=AsyncClient(scene.control.url, key.key), credentials=[])

    _, value = await scene.sent_once(scope="organisation")

    assert (await scene.get(far, "/log")).text == scene.masked_log(value)


async def test_rotated_and_revoked_values_stay_masked_and_are_not_stored(scene):
    box, first = await scene.sent_once()
    credentials, second = scene.control.client.credentials, secrets.token_hex(16)
    (made,) = [found async for found in credentials.list()]
    await credentials.update(made.id, value=second)
    await scene.get(box, "/api")
    await credentials.revoke(made.id)
    await scene.control.reconcile()

    await scene.restart_gateway()

    assert (await scene.get(box, "/log")).text == scene.masked_log(first, second)
    stored = await scene.control.database.value("SELECT string_agg(encrypted, '') FROM sent_values")
    assert second[:4].encode().hex().encode() not in stored


async def test_streams_that_were_open_before_a_values_first_use_mask_it(scene):
    box, _ = await scene.sent_once()
    await scene.host.news.get()
    guest = scene.guests[(await scene.sandbox(credentials=[])).id]
    url, credentials = f"wss://{HOST}:{scene.port}/socket", scene.control.client.credentials
    (made,) = [found async for found in credentials.list()]

    async with (
        guest.client() as client,
        client.stream("GET", "/tail") as tail,
        websockets.connect(url, host=guest.address, ssl=guest_tls(), proxy=None) as link,
    ):
        await credentials.update(made.id, value=(new := secrets.token_hex(40)))
        for _ in range(2):
            await scene.get(box, "/api")

        assert await tail.aread() == f"start\nBearer {stars(new)}\n".encode()
        assert await link.recv() == f"Bearer {stars(new)}\n".encode()


async def test_an_unmasked_stream_is_cut_before_its_host_first_gets_a_credential(scene):
    guest = scene.guests[(await scene.sandbox(credentials=[])).id]

    async with guest.client() as client, client.stream("GET", "/tail") as tail:
        await scene.sent_once()

        with pytest.raises(httpx.TransportError):
            await tail.aread()


async def test_without_control_a_host_that_knows_a_value_is_refused(scene):
    box, _ = await scene.sent_once()

    await scene.restart_gateway(control_url=f"{scene.control.url}/nowhere")

    assert (await scene.get(box, "/log")).status_code == 503


async def test_a_new_value_is_withheld_until_every_gateway_masks_its_host(scene):
    box = await scene.sandbox()
    await scene.credential()
    silence = UnavailableError(Code.GATEWAY_UNREACHABLE, "The gateway is not answering.")
    scene.worker.fail_next("set_egress", silence)

    refused = await scene.get(box, "/api")

    assert (refused.status_code, scene.host.log.read_text()) == (503, "log\n")
    assert "not every gateway of the project masks it" in refused.text


async def test_a_header_rule_is_masked_whatever_its_name(scene):
    value, http = secrets.token_hex(16), scene.control.http
    owner, other = await scene.sandbox(), await scene.sandbox()
    rules = {scene.hosts[0]: [{"transform": {"headers": {"X-Custom": value}}}]}
    changed = await http.put(
        f"/sandboxes/{owner.id}/network",
        json={"rules": rules},
        headers={"X-API-Key": scene.control.api_key},
    )
    assert changed.status_code == 204, changed.text

    assert (await scene.get(owner, "/api")).text == f"{stars(value)}\n"
    assert (await scene.get(other, "/log")).text == scene.masked_log(value)
