"""Revoking a key by its value, and keeping keys out of everything that is recorded."""

import json
import logging

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from fireyard.model.errors import NotFoundError
from fireyard.serving import logs, tracing


async def everything_stored(database):
    tables = "SELECT array_agg(tablename::text) FROM pg_tables WHERE schemaname = 'public'"
    query = "SELECT coalesce(string_agg(t::text, ''), '') FROM {} AS t"
    return "".join([await database.value(query.format(t)) for t in await database.value(tables)])


async def is_valid(control, key):
    async with control.http_with(key) as http:
        return (await http.get("/v1/identity")).is_success


@pytest.mark.parametrize("route", ["body", "path"])
async def test_a_key_is_revoked_by_its_id_or_value_and_only_the_id_is_kept(start_control, route):
    control = await start_control()
    for copy_of in (
        lambda key: key.id,
        lambda key: key.key,
        lambda key: f' "{key.key.upper()}" ',
        lambda key: key.key.removeprefix("e2b_"),
    ):
        key = await control.client.create_key("leaked")

        if route == "body":
            assert (await control.client.revoke_key(copy_of(key))).id == key.id
        else:
            assert (await control.http.delete(f"/v1/keys/{copy_of(key)}")).status_code == 204

        assert not await is_valid(control, key.key)
        entry = await anext(control.client.list_audit())
        assert (entry.action, entry.path) == ("revoke_key", f"/v1/keys/{key.id}")
        assert key.key[4:] not in (await everything_stored(control.database)).lower()


async def test_only_an_operator_revokes_another_organisations_key(start_control):
    control = await start_control()
    owner, other = await control.new_tenant("owner"), await control.new_tenant("other")

    with pytest.raises(NotFoundError):
        await other.revoke_key(owner.key)
    assert await is_valid(control, owner.key)

    assert (await control.client.revoke_key(owner.key)).organisation == "owner"
    assert not await is_valid(control, owner.key)


async def test_a_key_in_the_wrong_place_is_neither_recorded_nor_echoed(control):
    key, http = control.api_key, control.http
    sandbox = await control.create()

    replies = [
        await http.get(f"/v1/sandboxes/{key}"),
        await http.get(f"/sandboxes/{key}"),
        await http.get("/v1/identity", headers={"X-Request-Id": key}),
        await http.post("/v1/projects", json={key: key}),
        await http.patch(f"/v1/organisations/{key}", json={}),
        await http.delete(f"/v1/credentials/{key}"),
        await http.post("/v1/sandboxes", json={"template": key}),
    ]

    assert key not in "".join(reply.text + str(reply.headers) for reply in replies)
    assert key not in await everything_stored(control.database)
    reason = {"reason": f"Made with {key}"}
    (await http.post(f"/v1/sandboxes/{sandbox.id}/quarantine", json=reason)).raise_for_status()
    events = (await http.get(f"/v1/sandboxes/{sandbox.id}/events")).json()["items"]
    assert "Made with e2b_[removed]" in [event["detail"] for event in events]
    assert key not in (await http.get("/v1/audit")).text


def test_a_log_line_holds_no_key():
    key = "e2b_" + "ab" * 20
    error = ValueError(key)
    record = logging.makeLogRecord({"msg": "\x1e2b_abababab %s", "args": (key,)})
    record.fields, record.exc_info = {"field": key}, (ValueError, error, None)

    line = logs._JsonLines().format(record)

    assert "abab" not in line
    assert json.loads(line)["error"] == "ValueError: e2b_[removed]"


def test_a_span_holds_no_key(monkeypatch):
    key, provider, exporter = "e2b_" + "ab" * 20, TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(tracing, "_tracer", provider.get_tracer("test"))

    with pytest.raises(ValueError, match=key), tracing.span("failing"):
        raise ValueError(key)

    (span,) = exporter.get_finished_spans()
    assert key not in span.to_json()
    assert span.status.description == "ValueError: e2b_[removed]"
