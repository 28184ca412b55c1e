"""Held requests, with a real gateway and a real control plane."""

import asyncio
import hashlib
import json
from contextlib import AsyncExitStack

import httpx
import pytest
import websockets

from fireyard import (
    AsyncClient,
    AsyncSandbox,
    ConflictError,
    ForbiddenError,
    InvalidRequestError,
    NotFoundError,
)
from fireyard.control.controllers.clean_up import close_lapsed_approvals
from fireyard.gateway import approvals as gateway_approvals
from fireyard.model import limits
from fireyard.store.egress.approvals import LEASE_SECONDS
from harness.gateway import guest_tls
from harness.gateway_with_control import GatewayWithControl
from harness.waiting import until
from harness.web import noise


class Scene(GatewayWithControl):
    async def asking(self, client=None, **policy):
        (host,) = self.hosts
        network = {"allow": [f"GET {host}"], "ask": [f"POST {host}"]} | policy
        return await self.control.create(client, network=network)

    def send(self, box, path="/sink/a", version="1.1", method="POST", **options):
        async def request():
            async with self.guests[box.id].client(version) as client:
                return await client.request(method, path, **options)

        return asyncio.create_task(request())

    async def pending(self, count=1):
        async def listed():
            found = [approval async for approval in self.approvals.list()]
            return len(found) == count and found

        return await until(listed)


@pytest.fixture
async def scene(tmp_path, database_url, web, monkeypatch):
    monkeypatch.setattr(gateway_approvals, "_POLL_SECONDS", 0.02)
    async with AsyncExitStack() as stack:
        await (scene := Scene()).start(stack, tmp_path, database_url, web)
        scene.approvals = scene.control.client.approvals
        yield scene


async def kinds_of(box):
    return [event.kind async for event in box.events() if event.kind.startswith("approval")][::-1]


@pytest.mark.parametrize("version", ["1.1", "2"])
async def test_what_was_shown_is_sent_once_and_only_after_the_answer(scene, web, version):
    box, body = await scene.asking(), b"start " + noise(300_000)
    sending = scene.send(box, "/sink/a?x=1", version, content=body)
    (held,) = await scene.pending()

    assert (held.sandbox, held.method) == (box.id, "POST")
    assert held.url == f"https://{scene.hosts[0]}/sink/a?x=1"
    assert held.body.startswith("start ")
    assert (held.body_bytes, held.body_sha256) == (len(body), hashlib.sha256(body).hexdigest())
    assert web.requests == []

    for _ in range(2):  # As when the client retries.
        assert (await scene.approvals.allow(held.id)).status == "allowed"
    assert (await sending).status_code == 200
    assert (web.received["a"], len(web.requests)) == (body, 1)

    again = scene.send(box, "/sink/a?x=1", version, content=body)
    await scene.approvals.deny((await scene.pending())[0].id)
    assert "a person denied the request" in (await again).text
    assert len(web.requests) == 1
    assert await kinds_of(box) == [
        *("approval_requested", "approval_allowed", "approval_requested", "approval_denied")
    ]
    audit = [it async for it in scene.control.client.list_audit() if it.action == "answer_approval"]
    assert [(it.outcome, json.loads(it.body)["allow"]) for it in audit] == [
        *(("done", False), ("done", True), ("done", True))
    ]
    with pytest.raises(ConflictError, match="was allowed"):
        await scene.approvals.deny(held.id)


async def test_a_body_that_is_still_arriving_is_not_shown(scene):
    async def slowly():
        yield b"harmless"
        await may_finish.wait()
        yield b" and then harmful"

    box, may_finish = await scene.asking(), asyncio.Event()
    sending = scene.send(box, content=slowly(), headers={"Expect": "100-continue"})
    await asyncio.wait([sending], timeout=0.3)
    assert [approval async for approval in scene.approvals.list()] == []

    may_finish.set()

    assert (await scene.pending())[0].body == "harmless and then harmful"
    sending.cancel()


async def test_a_remembered_answer_covers_one_method_and_path_of_one_sandbox(scene, web):
    box = await scene.asking()
    first = scene.send(box)
    await scene.approvals.allow((await scene.pending())[0].id, remember=True)
    await first
    (fork,) = await box.fork()
    await box.suspend()
    await box.resume()
    await scene.restart_gateway()

    large = await scene.send(box, "/sink/a?other", content=bytes(limits.HELD_BODY_BYTES + 1))
    others = [
        scene.send(fork),
        scene.send(box, "/sink/b"),
        scene.send(box, headers={"X-HTTP-Method-Override": "DELETE"}),
    ]

    assert large.status_code == 200
    for held in await scene.pending(3):
        await scene.approvals.deny(held.id)
    assert [reply.status_code for reply in await asyncio.gather(*others)] == [403] * 3
    assert len(web.requests) == 2


async def test_credentials_are_masked_and_added_only_after_the_answer(scene, web):
    value = "sk/very+secret"
    await scene.control.client.credentials.create("token", hosts=scene.hosts, value=value)
    box, padding = await scene.asking(), "." * (limits.SHOWN_BODY_BYTES - 20)
    options = {"content": f"{value}{padding}{value}", "headers": {"X-Api-Key": "own-secret"}}
    sending = scene.send(box, "/sink/a?key=sk%2Fvery%2Bsecret", **options)

    (held,) = await scene.pending()

    assert "secret" not in held.model_dump_json()
    assert held.body == f"[$token]{padding}[$token]"
    assert (held.credentials, dict(held.headers)["X-Api-Key"]) == (["token"], "[masked, 10 bytes]")
    await scene.approvals.allow(held.id)
    await sending
    assert web.requests[0].headers["authorization"] == f"Bearer {value}"


async def test_only_an_approver_who_did_not_create_the_sandbox_answers(scene):
    async def client_with(**options):
        key = await scene.control.client.create_key("key", **options)
        return AsyncClient(scene.control.url, key.key, retry_seconds=0)

    await scene.control.client.create_project("other")
    creator = await client_with(can_approve=True)
    sending = scene.send(await scene.asking(creator))
    (held,) = await scene.pending()

    for client, error in [
        (await client_with(), ForbiddenError),
        (creator, ForbiddenError),
        (await client_with(can_approve=True, project="other"), NotFoundError),
        (await scene.control.new_tenant("stranger"), NotFoundError),
    ]:
        with pytest.raises(error):
            await client.approvals.allow(held.id)
    await (await client_with(can_approve=True)).approvals.allow(held.id)

    assert (await sending).status_code == 200


async def test_no_answer_is_a_denial(scene, web):
    box = await scene.asking(ask_seconds=2)
    sending = scene.send(box)
    (held,) = await scene.pending()

    await scene.control.advance(3)

    assert "nobody answered in time" in (await sending).text
    with pytest.raises(ConflictError, match="not answered in time"):
        await scene.approvals.allow(held.id)
    assert (web.requests, await kinds_of(box)) == ([], ["approval_requested", "approval_expired"])


@pytest.mark.parametrize("event", ["restart", "suspend", "policy", "client"])
async def test_a_request_that_is_no_longer_held_cannot_be_allowed(scene, web, event):
    box = await scene.asking()
    sending = scene.send(box)
    (held,) = await scene.pending()

    if event == "client":
        sending.cancel()
        await until(lambda: scene.gateway.decisions_of(scene.guests[box.id]))
    else:
        actions = {"restart": scene.restart_gateway, "suspend": box.suspend}
        await actions.get(event, lambda: box.update(network={"allow": ["other.test"]}))()
        with pytest.raises(httpx.TransportError):
            await sending
    allowing = asyncio.create_task(scene.approvals.allow(held.id, remember=True))
    await asyncio.wait([allowing], timeout=0.2)
    await scene.control.advance(LEASE_SECONDS + 1)

    with pytest.raises(ConflictError, match="was abandoned"):
        await allowing
    await scene.control.reconcile(close_lapsed_approvals)
    assert (web.requests, await kinds_of(box)) == ([], ["approval_requested", "approval_abandoned"])


async def test_held_requests_are_bounded(scene, monkeypatch):
    monkeypatch.setattr(limits, "HELD_PER_SANDBOX", 2)
    monkeypatch.setattr(limits, "HELD_PER_ORGANISATION", 3)
    first, second = await scene.asking(), await scene.asking()
    huge = await scene.send(first, content=bytes(limits.HELD_BODY_BYTES + 1))
    held = [scene.send(first), scene.send(first)]
    await scene.pending(2)

    assert (huge.status_code, (await scene.send(first)).status_code) == (413, 429)
    held.append(scene.send(second))
    await scene.pending(3)
    assert (await scene.send(second)).status_code == 429
    for sending in held:
        sending.cancel()


async def test_the_maximum_policy_can_ask_about_a_websocket(scene):
    await scene.control.client.set_network("default", ceiling={"ask": scene.hosts})
    guest = scene.guests[(await scene.sandbox()).id]
    url = f"wss://{scene.hosts[0]}/socket"
    connecting = asyncio.ensure_future(
        websockets.connect(url, host=guest.address, ssl=guest_tls(), proxy=None)
    )

    (held,) = await scene.pending()
    await scene.approvals.allow(held.id)

    assert ("Upgrade", "websocket") in held.headers
    async with await connecting as link:
        assert "sent" in await link.recv()


async def test_an_old_gateway_gets_no_network_rather_than_a_policy_without_its_ask(scene):
    settings = scene.settings[(await scene.asking()).id]

    assert (settings.policy.mode, settings.policies[0].mode) == ("none", "allowlist")


@pytest.mark.parametrize(
    ("policy", "cause"),
    [
        ({"allow": ["127.0.0.1:8000"]}, "sandbox forward"),
        ({"allow": ["169.254.0.0/24"]}, "link-local"),
        ({"allow": ["10.1.0.0/16"]}, "only an operator can open"),
        ({"ask": ["app.localhost"]}, "belongs to the platform"),
        ({"passthrough": ["*.test:1-65535"]}, "credential `token`"),
    ],
)
async def test_an_entry_that_cannot_work_is_rejected(scene, policy, cause):
    await scene.control.client.credentials.create("token", hosts=scene.hosts, value="secret")

    with pytest.raises(InvalidRequestError, match=cause):
        await scene.control.create(network=policy)


async def test_the_command_line_shows_and_answers(scene):
    (host,) = scene.hosts
    options = ("--allow", f"GET,HEAD {host}", "--ask", f"POST {host}")
    box_id = (await scene.control.cli("sandbox", "create", *options)).strip()
    box = await AsyncSandbox.connect(box_id, client=scene.control.client)
    sending = scene.send(box, content=b"\x1b[2Jclear")
    (held,) = await scene.pending()

    assert "\\x1b[2Jclear" in await scene.control.cli("approval", "list")
    assert "\\x1b[2Jclear" in await scene.control.cli("approval", "show", held.id)
    assert await scene.control.cli("approval", "allow", held.id) == "allowed\n"
    assert (await sending).status_code == 200
