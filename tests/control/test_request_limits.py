"""What a caller, with or without a key, can make control hold, and for how long."""

import asyncio
import hashlib
import json
import socket

import pytest

from fireyard.model import limits
from harness.raw_http import RawConnection
from harness.waiting import until

ALMOST_A_BODY = b" " * (limits.BODY_BYTES - 1)


@pytest.fixture
async def connect():
    opened = []

    async def open_connection(control):
        opened.append(await RawConnection.open(control.url))
        return opened[-1]

    yield open_connection
    for connection in opened:
        connection.writer.transport.abort()


async def organisation_id(control, name):
    return await control.database.value(
        "SELECT id FROM organisations WHERE name = :name", name=name
    )


async def test_a_body_is_not_awaited_from_a_caller_with_no_valid_key(start_control, connect):
    control = await start_control(request_read_seconds=3600)
    for route in (
        "POST /v1/sandboxes",
        "POST /v1/keys/revoke",
        "POST /sandboxes",
        "POST /filesystem.Filesystem/Stat",
        "PATCH /volumecontent/abc/path",
        "POST /internal/v1/heartbeat",
        "POST /internal/v1/decisions",
        f"PUT /v1/uploads/{'0' * 64}",
    ):
        for key in (None, "e2b_" + "0" * 40):
            connection = await connect(control)
            connection.send_head(route, key, limits.BODY_BYTES)

            assert await connection.read_status() == 401, route


@pytest.mark.parametrize(
    "head",
    [
        b"GET /healthz HTTP/1.1\r\nx: " + b"a" * limits.MIB,
        b"GET /healthz HTTP/1.1\r\nx: " + b"a" * limits.HTTP_HEAD_BYTES + b"\r\n\r\n",
        b"GET /" + b"a" * limits.HTTP_HEAD_BYTES + b" HTTP/1.1\r\n\r\n",
        b"GET /healthz HTTP/1.1\r\n" + b"x: a\r\n" * (limits.REQUEST_HEADERS + 1) + b"\r\n",
    ],
    ids=["endless header", "long header", "long URL", "many headers"],
)
async def test_a_large_head_is_refused(start_control, connect, head):
    connection = await connect(await start_control())

    connection.writer.write(head)

    assert await connection.read_status() == 431
    assert json.loads(connection.body)["code"] == "headers_too_large"


async def test_a_head_at_the_limits_is_served(start_control, connect):
    connection = await connect(await start_control())
    headers = (b"x: " + b"a" * 250 + b"\r\n") * limits.REQUEST_HEADERS

    connection.writer.write(b"GET /healthz HTTP/1.1\r\n" + headers + b"\r\n")

    assert await connection.read_status() == 200


async def test_nothing_that_is_unfinished_stays_open(start_control, connect):
    control = await start_control(request_read_seconds=0.2)
    silent, in_head, in_body, refused, blank, gateway = [await connect(control) for _ in range(6)]
    in_head.writer.write(b"GET /healthz HTTP/1.1\r\nx: ")
    in_body.send_head("POST /v1/sandboxes", control.api_key, 100)
    gateway.send_head("POST /internal/v1/credentials/abc", None, 100)
    refused.send_head("POST /v1/sandboxes", None, 100)
    blank.send_head("GET /healthz")
    assert await blank.read_status() == 200
    blank.writer.write(b"\r\n")

    statuses = [await it.read_status() for it in (in_head, in_body, gateway, refused)]

    assert statuses == [408, 408, 408, 401]
    for connection in (silent, in_head, in_body, refused, blank, gateway):
        assert await connection.read_until_closed() == b""
    await until(lambda: control.budgets.anonymous.total == 0)


async def test_an_idle_connection_outlasts_the_read_deadline(start_control, connect):
    control = await start_control(request_read_seconds=0.2)
    after_reply, after_refusal = await connect(control), await connect(control)
    after_reply.send_head("GET /healthz")
    after_refusal.send_head("POST /v1/sandboxes", None, 2)
    assert (await after_reply.read_status(), await after_refusal.read_status()) == (200, 401)
    after_refusal.writer.write(b"{}")

    await (await connect(control)).read_until_closed()

    for connection in (after_reply, after_refusal):
        connection.send_head("GET /v1/identity", control.api_key)
        assert await connection.read_status() == 200


async def test_pipelined_requests_are_served_up_to_a_limit(start_control, connect):
    connection = await connect(await start_control())

    connection.writer.write(b"GET /healthz HTTP/1.1\r\n\r\n" * 1000)

    assert (await connection.read_until_closed()).count(b"200 OK") == 17


async def stop_reading(control, connection):
    """Shrink the kernel's buffers too, and return control's end of the connection."""
    own = connection.writer.get_extra_info("socket")
    own.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.writer.transport.pause_reading()
    await until(lambda: control.budgets.anonymous.total)
    served = control.budgets.anonymous.oldest._transport.get_extra_info("socket")
    served.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    return served


async def test_an_anonymous_response_that_is_never_read_is_dropped(start_control, connect):
    control = await start_control(request_read_seconds=0.2)
    served = await stop_reading(control, connection := await connect(control))

    connection.send_head("GET /openapi.json")

    await until(lambda: served.fileno() == -1)
    assert control.budgets.anonymous.total == control.budgets.idle.total == 0


async def test_a_tenants_unread_response_waits_until_its_budget_is_exceeded(start_control, connect):
    control = await start_control(request_read_seconds=0.2)
    await control.add_worker()
    for _ in range(16):
        await control.create(metadata={"a": "b" * 16_000})
    owner = await organisation_id(control, "default")
    served = await stop_reading(control, connection := await connect(control))
    connection.send_head("GET /v1/sandboxes", control.api_key)
    await until(lambda: control.budgets.used_by(owner) > 512 * limits.KIB)

    for _ in range(2):  # Each lasts one read deadline.
        await (await connect(control)).read_until_closed()
    assert served.fileno() != -1

    control.budgets.of_tenant(owner).limit = 512 * limits.KIB
    await until(lambda: served.fileno() == -1)
    assert control.budgets.used_by(owner) == 0


async def test_callers_with_no_key_close_each_other_but_no_tenants_request(start_control, connect):
    control = await start_control(request_read_seconds=3600)
    control.budgets.anonymous.limit = 4 * limits.MIB
    slow_tenant = await connect(control)
    slow_tenant.send_head("POST /v1/projects", control.api_key, len(body := b'{"name": "slow"}'))
    operator = await organisation_id(control, "default")
    await until(lambda: control.budgets.used_by(operator))
    flood = [await connect(control) for _ in range(12)]

    for connection in flood:
        connection.send_head("POST /internal/v1/credentials/abc", None, limits.BODY_BYTES)
        connection.writer.write(ALMOST_A_BODY)

    for connection in flood[:8]:
        assert await connection.read_until_closed() == b""
    assert control.budgets.anonymous.total <= 4 * limits.MIB
    slow_tenant.writer.write(body)
    assert await slow_tenant.read_status() == 201
    assert (await control.client.create_project("prompt")).name == "prompt"


async def test_a_tenants_held_bodies_use_up_only_its_own_budget(start_control, connect):
    control = await start_control(request_read_seconds=3600)
    control.budgets.tenant_bytes = 10 * limits.MIB
    noisy, quiet = await control.new_tenant("noisy"), await control.new_tenant("quiet")
    owner = await organisation_id(control, "noisy")
    held = [await connect(control) for _ in range(4)]
    for count, connection in enumerate(held[:3], start=1):
        connection.send_head("POST /v1/projects", noisy.key, limits.BODY_BYTES)
        connection.writer.write(ALMOST_A_BODY)
        await until(lambda n=count: control.budgets.used_by(owner) > 3 * n * limits.MIB)

    held[3].send_head("POST /sandboxes", noisy.key, limits.BODY_BYTES)

    assert await held[3].read_status() == 429
    async with control.http_with(quiet.key) as http:
        body = b'{"name": "large"}'.ljust(limits.BODY_BYTES)
        headers = {"content-type": "application/json"}
        assert (await http.post("/v1/projects", content=body, headers=headers)).status_code == 201
    for connection in held:
        connection.writer.transport.abort()
    await until(lambda: control.budgets.used_by(owner) == 0)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
async def test_json_with_very_many_values_is_refused_unparsed(start_control, encoding):
    control = await start_control()
    body = json.dumps({"name": "\u2222", "x": [{}] * limits.JSON_VALUES}, ensure_ascii=False)

    reply = await control.http.post(
        "/v1/projects", content=body.encode(encoding), headers={"content-type": "application/json"}
    )

    assert (reply.status_code, reply.json()["code"]) == (413, "body_too_large")


async def test_punctuation_inside_strings_is_not_counted(control):
    value = '{["\\,' * limits.JSON_VALUES

    assert (await control.create(env={"A": value})).info.state == "running"


async def test_one_tenants_blocked_statements_leave_connections_for_others(control):
    noisy, quiet = await control.new_tenant("noisy"), await control.new_tenant("quiet")
    sandbox = await control.create(noisy)
    blocked = "SELECT count(*) FROM pg_locks WHERE NOT granted"

    async with control.http_with(noisy.key) as http, control.database.transaction() as locker:
        await locker.value("SELECT 1 FROM sandboxes WHERE id = :id FOR UPDATE", id=sandbox.id)
        path, changes = f"/v1/sandboxes/{sandbox.id}", {"metadata": {"a": "b"}}
        patches = [asyncio.create_task(http.patch(path, json=changes)) for _ in range(30)]

        async def is_blocked():
            return await locker.value(blocked) >= 7

        await until(is_blocked)
        assert (await quiet.create_project("served")).name == "served"
        assert not any(patch.done() for patch in patches)
        await locker.value("COMMIT")
        assert {reply.status_code for reply in await asyncio.gather(*patches)} == {200}


def upload_path(content):
    return f"/v1/uploads/{hashlib.sha256(content).hexdigest()}"


async def test_slow_uploads_delay_only_their_own_organisation(start_control, connect):
    control = await start_control()
    slow = []
    for name in ("first", "second", "third"):
        tenant = await control.new_tenant(name)
        for _ in range(limits.UPLOADS_PER_ORGANISATION + 1):
            slow.append(await connect(control))
            slow[-1].send_head(f"PUT {upload_path(b'ab')}", tenant.key, 2)
            slow[-1].writer.write(b"a")
    await until(lambda: len(list(control.objects.glob("uploads/v1/*.partial"))) == 9)

    assert (await control.http.put(upload_path(b"quiet"), content=b"quiet")).status_code == 200

    for connection in slow:
        connection.writer.write(b"b")
    assert {await connection.read_status() for connection in slow} == {200}


async def test_a_trickling_upload_loses_its_place(start_control, connect):
    control = await start_control(upload_stall_seconds=0.3)
    connection = await connect(control)
    connection.send_head(f"PUT {upload_path(b'')}", control.api_key, limits.MIB)

    reply = asyncio.create_task(connection.read_status())
    while not reply.done():
        connection.writer.write(b"a")
        await asyncio.wait([reply], timeout=0.02)

    assert reply.result() == 408
    assert list(control.objects.glob("uploads/v1/*")) == []
