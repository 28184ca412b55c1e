"""`GET /v1/events`."""

import json
from contextlib import aclosing

import pytest

from fireyard import (
    AsyncClient,
    AuthenticationError,
    ConflictError,
    ForbiddenError,
    InvalidRequestError,
    RateLimitError,
)
from fireyard.control.controllers.clean_up import publish_events, purge_old_records
from fireyard.control.oversight import event_feed
from fireyard.model import limits
from fireyard.store.lifecycle import events


async def read(client, **options):
    return [event async for event in client.events(follow=False, **options)]


async def test_the_feed_has_each_timeline_in_order_and_resumes_from_any_cursor(
    control, monkeypatch
):
    monkeypatch.setattr(event_feed, "_PAGE_EVENTS", 2)
    since = control.clock.now()
    box = await control.create()
    await box.suspend()
    await box.resume()
    await box.delete()

    feed = await read(control.client, since=since)

    assert [it.kind for it in feed] == ["created", "started", "suspended", "resumed", "deleted"]
    timeline = [(it.at, it.kind) async for it in control.client.list_events(box.id)]
    assert [(it.at, it.kind) for it in reversed(feed)] == timeline
    for number, event in enumerate(feed, 1):
        assert await read(control.client, cursor=event.cursor) == feed[number:]
    lines = (await control.cli("events", "--json", "--cursor", feed[2].cursor)).splitlines()
    assert [json.loads(line)["kind"] for line in lines] == ["resumed", "deleted"]


async def test_an_event_that_commits_late_is_not_skipped(control):
    since = control.clock.now()
    slow, quick = await control.create(), await control.create()

    async with control.database.transaction() as transaction:
        await events.add(transaction, slow.id, "undone", "Began first, and committed last.")
        await quick.pause()
        seen = await read(control.client, since=since)

    assert (seen[-1].sandbox, seen[-1].kind) == (quick.id, "paused")
    assert [it.kind for it in await read(control.client, cursor=seen[-1].cursor)] == ["undone"]


async def test_a_key_gets_only_the_events_that_it_may_see(control):
    since, acme = control.clock.now(), await control.new_tenant("acme")
    await acme.create_project("lab")
    lab = AsyncClient(control.url, (await acme.create_key("lab", project="lab")).key)
    own, acmes, labs = [(await control.create(it)).id for it in (control.client, acme, lab)]

    async def seen_by(client, **options):
        return {event.sandbox for event in await read(client, since=since, **options)}

    assert await seen_by(lab) == await seen_by(control.client, sandbox=labs) == {labs}
    assert await seen_by(acme) == {acmes, labs}
    assert await seen_by(control.client) == {own}
    assert await seen_by(control.client, all_organisations=True) == {own, acmes, labs}
    with pytest.raises(ForbiddenError):
        await seen_by(acme, all_organisations=True)


async def test_a_follower_survives_a_lost_connection_and_stops_when_revoked(start_control):
    control = await start_control(stream_heartbeat_seconds=0.1)
    await control.add_worker()
    key, since = await control.client.create_key("follower"), control.clock.now()
    box = await control.create()

    async with aclosing(AsyncClient(control.url, key.key).events(since=since)) as feed:
        kinds = [(await anext(feed)).kind for _ in range(2)]
        control.drop_connections()
        await events.add(control.database, box.id, "undone", "While the follower was away.")
        kinds.append((await anext(feed)).kind)
        await AsyncClient(control.url, control.api_key).revoke_key(key.id)
        with pytest.raises(AuthenticationError):
            await anext(feed)

    assert kinds == ["created", "started", "undone"]


async def test_a_cursor_whose_events_are_gone_or_that_was_never_given_is_an_error(control):
    since = control.clock.now()
    await control.create()
    first, last = await read(control.client, since=since)
    await control.advance(control.settings.event_retention_seconds + 1)
    await control.reconcile(publish_events, purge_old_records)

    with pytest.raises(ConflictError) as expired:
        await read(control.client, cursor=first.cursor)
    assert expired.value.code == "cursor_expired"
    assert await read(control.client, cursor=last.cursor) == []
    with pytest.raises(InvalidRequestError, match="no such cursor"):
        await read(control.client, cursor=last.cursor + "0")


async def test_an_organisations_streams_are_limited(control, monkeypatch):
    monkeypatch.setattr(limits, "EVENT_STREAMS", 1)
    acme = await control.new_tenant("acme")

    async with control.http.stream("GET", "/v1/events"):
        with pytest.raises(RateLimitError):
            await read(control.client)
        assert await read(acme) == []
