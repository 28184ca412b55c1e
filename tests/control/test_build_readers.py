"""Dockerfiles and contexts that take extreme time or memory to read."""

import asyncio
import hashlib
import io
import lzma
import struct
import tarfile
import zlib
from functools import partial

import psutil
import pytest

from fireyard.control.builds.reading import pack_files
from fireyard.control.builds.stages import Copy
from fireyard.model import limits
from fireyard.model.errors import InvalidRequestError
from harness.layers import entry, tar_of
from harness.waiting import until

# BuildKit's parser takes minutes to report the error on the last line.
SLOW_DOCKERFILE = "FROM base\nENV A=" + "x y=\\\n" * 42_000 + "z\nENV a\n"


def readers():
    return [p for p in psutil.Process().children() if "reader_process" in " ".join(p.cmdline())]


async def upload(control, content):
    digest = hashlib.sha256(content).hexdigest()
    (await control.http.put(f"/v1/uploads/{digest}", content=content)).raise_for_status()
    return digest


async def failure_of(control, dockerfile, **options):
    request = {"name": "t", "dockerfile": dockerfile, **options}
    started = (await control.http.post("/v1/builds", json=request)).raise_for_status()
    await control.settle()
    build = (await control.http.get(f"/v1/builds/{started.json()['id']}")).json()
    assert build["status"] == "failed"
    return build


def xz_with_a_huge_dictionary(content):
    """Its block header asks the decompressor for 4 GiB."""
    packed = bytearray(lzma.compress(content))
    packed[16] = 40
    packed[20:24] = struct.pack("<I", zlib.crc32(packed[12:20]))
    return bytes(packed)


async def test_a_slow_dockerfile_delays_no_other_tenant(start_control, monkeypatch):
    monkeypatch.setattr(limits, "DOCKERFILE_CPU_SECONDS", 3600)
    control = await start_control()
    noisy = await control.new_tenant("noisy")
    async with control.http_with(noisy.key) as http:
        request = {"name": "t", "dockerfile": SLOW_DOCKERFILE}
        slow = [asyncio.create_task(http.post("/v1/builds", json=request)) for _ in range(8)]
        await until(readers)

        quiet = await control.http.post("/v1/builds", json={"name": "t", "dockerfile": "ENV a"})

        assert "line 1: ENV must have two arguments" in quiet.json()["detail"]
        assert len(readers()) == 2
        assert not any(request.done() for request in slow)
        for request in slow:
            request.cancel()


async def test_a_slow_dockerfile_is_refused_at_the_limit(start_control, monkeypatch):
    monkeypatch.setattr(limits, "DOCKERFILE_CPU_SECONDS", 0.1)
    control = await start_control()

    reply = await control.http.post("/v1/builds", json={"name": "t", "dockerfile": SLOW_DOCKERFILE})

    assert (reply.status_code, reply.json()["code"]) == (400, "invalid_dockerfile")
    assert "0.1 seconds of CPU time" in reply.json()["detail"]
    assert readers() == []


async def test_inputs_that_expand_fail_their_build_with_the_cause(start_control):
    control = await start_control()
    big = {"args": {"A": "a" * 100_000}}
    context = await upload(control, tar_of(entry("a")))
    bomb = await upload(control, xz_with_a_huge_dictionary(tar_of(entry("a"))))

    large = await failure_of(control, "FROM base\nARG A\n" + "WORKDIR /x$A\n" * 60, **big)
    missing = await failure_of(control, "FROM base\nCOPY a /\nCOPY b /\n", context=context)
    unknown = await failure_of(control, "FROM base\nCOPY --from=Not/An/Image a /\n")
    words = await failure_of(control, "FROM base\nARG A\nCOPY " + "x$A " * 15_000 + "/", **big)
    unpacked = await failure_of(control, "FROM base\nCOPY a /\n", context=bomb)

    assert "expands to over 4 MiB" in large["error"]
    assert (missing["failed_line"], "b is not in the context" in missing["error"]) == (3, True)
    assert (unknown["failed_line"], "no template has that name" in unknown["error"]) == (2, True)
    assert "over 384 MiB of memory" in words["error"]
    assert (unpacked["failed_line"], "over 384 MiB of memory" in unpacked["error"]) == (2, True)


async def test_a_copy_streams_whole_and_one_that_is_not_read_is_ended(start_control, monkeypatch):
    control = await start_control()
    content = hashlib.shake_128().digest(3 * limits.MIB)
    control.objects.mkdir()
    (control.objects / "context").write_bytes(tar_of(entry("a", content), entry("b")))
    job = partial(
        pack_files, str(control.objects), "context", Copy(["a"], {}, "/", None, None, False)
    )

    async with control.services.readers.read_context("owner", job) as windows:
        packed = b"".join([window async for window in windows])

    with tarfile.open(fileobj=io.BytesIO(packed)) as archive:
        assert [(m.name, archive.extractfile(m).read()) for m in archive] == [("a", content)]

    async def stall():
        async with control.services.readers.read_context("owner", job) as windows:
            await anext(windows)
            await asyncio.Future()

    monkeypatch.setattr(limits, "CONTEXT_SECONDS", 0.3)
    with pytest.raises(InvalidRequestError, match=r"takes over 0\.3 seconds"):
        await stall()
    assert readers() == []


async def test_more_projects_give_an_organisation_no_more_builds(start_control, monkeypatch):
    monkeypatch.setattr(limits, "BUILDS_PER_ORGANISATION", 1)
    control = await start_control()  # With no hosts, a build waits.
    await control.client.create_project("other")
    key = await control.client.create_key("other", project="other")
    request = {"name": "t", "parent": "base"}

    first = await control.http.post("/v1/builds", json=request)
    async with control.http_with(key.key) as http:
        second = await http.post("/v1/builds", json=request)

    assert (first.status_code, second.status_code) == (202, 429)


async def test_a_users_key_cannot_change_a_builds_sandbox(control):
    key = await control.client.create_key("user")
    async with control.http_with(key.key) as http:
        with control.workers["host-1"].blocking(), control.workers["host-2"].blocking():
            build = (await http.post("/v1/builds", json={"name": "t", "parent": "base"})).json()
            sandbox_id = await until(lambda: control.database.value("SELECT id FROM sandboxes"))
            own = f"/v1/sandboxes/{sandbox_id}"

            refused = [
                await http.post(f"{own}/commands", json={"argv": ["true"]}),
                await http.put(f"{own}/files", params={"path": "/a"}, content=b"a"),
                await http.get(f"{own}/files", params={"path": "/a"}),
                await http.patch(own, json={"metadata": {}}),
                await http.post(f"{own}/fork", json={}),
                await http.put(f"{own}/ports/80"),
                await http.post(f"/sandboxes/{sandbox_id}/connect", json={"timeout": 60}),
            ]

            assert [reply.status_code for reply in refused] == [403] * len(refused)
            assert build["id"] in refused[0].json()["detail"]
            assert (await http.get(own)).status_code == 200
